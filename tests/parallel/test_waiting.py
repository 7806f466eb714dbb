"""Before its first update, a rank may take far longer than ``dist_params.timeout``."""

import time
from unittest import mock

import pytest
import torch.distributed as dist

from imoe.builder import evaluate_checkpoint
from imoe.builder.remote import Mirror
from imoe.parallel.meshes import set_timeout
from imoe.registry import DATASETS
from tests.parallel.runs import RaggedText, lm_config, on_ranks, train_all
from tests.toys import records

TIMEOUT = 4


def slowly(function):
    def call(*arguments):
        if dist.get_rank() == 0:
            time.sleep(TIMEOUT + 1)
        return function(*arguments)

    return call


@DATASETS.register_module(force=True)
class SlowToOpen(RaggedText):
    def __init__(self):
        slowly(super().__init__)()


def resume_and_test(config):
    """The default group stands for NCCL's. No plain value may go through it."""
    train_all(
        [config | dict(work_dir=f'{config["work_dir"]}_warm', checkpoint_config=None, dist_params=None)]
    )
    config = config | dict(val_data=dict(dataset=dict(type='SlowToOpen'), batch_size=8))
    set_timeout(dist.group.WORLD, TIMEOUT)
    with (
        mock.patch.object(Mirror, 'pull', slowly(Mirror.pull)),
        mock.patch.object(dist, 'all_gather_object', wraps=dist.all_gather_object) as gather,
    ):
        train_all([config], resume=True)
        loss = evaluate_checkpoint(config, config['work_dir'])['loss']
    assert gather.call_args_list and all(call.kwargs['group'] for call in gather.call_args_list)
    return loss


@pytest.mark.slow
def test_the_others_wait_for_a_rank_that_downloads_a_mirror_or_prepares_data(tmp_path):
    mirrored = dict(checkpoint_config=dict(mirror=f'file://{tmp_path}/mirror'))
    train_all([lm_config(tmp_path / 'first', total_iters=1, **mirrored)])
    config = lm_config(tmp_path / 'second', total_iters=2, dist_params=dict(timeout=TIMEOUT), **mirrored)
    losses = on_ranks(2, resume_and_test, config)
    assert [line['iter'] for line in records(tmp_path / 'second', 'train')] == [1, 2]
    assert losses == [records(tmp_path / 'second', 'val')[-1]['loss']] * 2
