"""Before its first update, a rank may take far longer than ``dist_params.timeout``."""

import os
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch.distributed as dist

from imoe.builder import evaluate_checkpoint
from imoe.builder.remote import Mirror
from imoe.parallel.meshes import set_timeout
from imoe.registry import DATASETS
from tests.parallel.runs import RaggedText, free_port, lm_config, on_ranks, train_all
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


LEAVING = """
import os, torch
from imoe.parallel.joining import joining
from imoe.parallel.layout import Layout
with joining(Layout(), torch.device('cpu'), 'gloo', 60) as world:
    world.gather(0)
    if world.rank:
        torch.distributed.recv(torch.zeros(1), 0)
        os._exit(0)
    torch.distributed.send(torch.zeros(1), 1)
"""


@pytest.mark.slow
def test_a_rank_that_leaves_after_the_work_is_no_error_for_the_others():
    world = os.environ | dict(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(free_port()), WORLD_SIZE='2')
    ranks = [subprocess.Popen([sys.executable, '-c', LEAVING], env=world | {'RANK': rank}) for rank in '01']
    assert [rank.wait(100) for rank in ranks] == [0, 0]
