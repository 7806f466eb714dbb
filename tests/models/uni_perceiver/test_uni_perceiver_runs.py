"""Whole runs: resuming, several ranks, and what a checkpoint keeps."""

import shutil

import pytest
import torch

from imoe.builder import build_runner, evaluate_checkpoint, load_model
from imoe.config import load_config
from imoe.errors import UserError
from tests.models.uni_perceiver.tiny import MOE, NAMES, RECIPES, logits, run_config
from tests.parallel.runs import assert_identical_run, assert_same_run, on_ranks, train_all
from tests.toys import records


@pytest.fixture(scope='module')
def alone(tmp_path_factory):
    work_dir = tmp_path_factory.mktemp('alone')
    train_all([run_config(work_dir)])
    return work_dir


def train_and_resume(configs):
    """Each run, and then its second half again in a folder beside it."""
    for config in configs:
        train_all([config])
        again = config | dict(work_dir=config['work_dir'] + '-again')
        train_all([again], resume=config['work_dir'] + '/checkpoints/iter_2')


def test_resume_is_exact(alone, tmp_path):
    shutil.copytree(alone, tmp_path, dirs_exist_ok=True, symlinks=True)
    train_all([run_config(tmp_path)], resume=tmp_path / 'checkpoints/iter_2')
    assert_identical_run(tmp_path, alone)


def test_recomputation_changes_nothing(alone, tmp_path):
    train_all([run_config(tmp_path, recompute=True)])
    assert_same_run(tmp_path, alone)


def test_two_ranks_equal_one(alone, tmp_path):
    """Evaluation and the last update of an epoch of 17 leave the second rank a filler."""
    quiet = dict(moe=MOE, drop_path=0.0)  # Split names would get other random draws.
    split = quiet | dict(tasks=dict(clips=dict(type='Classification', split_targets=True)))
    epoch = dict(total_epochs=1, train_data__dataset__size=17)
    train_all([run_config(tmp_path / 'quiet', quiet, **epoch)])
    configs = []
    for name, fsdp in (('ddp', False), ('fsdp', True)):
        configs.append(run_config(tmp_path / name, parallel=dict(fsdp=fsdp)))
        configs.append(run_config(tmp_path / f'{name}-split', split, parallel=dict(fsdp=fsdp), **epoch))
    on_ranks(2, train_and_resume, configs)
    for name in ('ddp', 'fsdp'):
        assert_same_run(tmp_path / name, alone)
        assert_same_run(tmp_path / f'{name}-split', tmp_path / 'quiet')
        whole, resumed = (load_model(tmp_path / folder) for folder in (name, f'{name}-again'))
        assert records(tmp_path / f'{name}-again') == records(tmp_path / name)[3:]
        assert torch.equal(logits(whole), logits(resumed)) and whole.task().classes.names == NAMES


@pytest.mark.slow
def test_fsdp_upcycles_and_routes_by_token(tmp_path):
    train_all([run_config(tmp_path / 'dense', dict(moe=None))])
    model, start = dict(moe=MOE | dict(condition='context')), dict(load_from=str(tmp_path / 'dense'))
    train_all([run_config(tmp_path / 'one', model, **start)])
    on_ranks(2, train_all, [run_config(tmp_path / 'two', model, parallel=dict(fsdp=True), **start)])
    assert_same_run(tmp_path / 'two', tmp_path / 'one')


def test_evaluation_uses_the_present_average(alone):
    assert evaluate_checkpoint(run_config(alone), alone)['loss'] == records(alone, 'val')[-1]['loss']


def test_load_from_takes_the_weights_and_leaves_the_classes(alone, tmp_path):
    runner = build_runner(
        run_config(
            tmp_path,
            load_from=dict(path=str(alone), strict=True),
            train_data__dataset__class_names=['dog', 'cat'],
            val_data__dataset__class_names=['cat', 'ant', 'dog'],
        )
    )
    torch.testing.assert_close(logits(runner.model.eval()), logits(load_model(alone))[:, [2, 0, 3]])
    runner.model.train()
    runner.train()
    assert load_model(tmp_path).task().classes.names == ['dog', 'cat']


@pytest.mark.parametrize('split', ['train', 'val'])
def test_data_of_one_class_is_refused(tmp_path, split):
    with pytest.raises(UserError, match="only the class 'cat'"):
        build_runner(run_config(tmp_path, **{f'{split}_data__dataset__class_names': ['cat']}))


def test_a_run_keeps_its_scale_under_the_cap(tmp_path):
    runner = build_runner(run_config(tmp_path, total_iters=1))
    runner.model.head.log_scales['clips'].data.fill_(6)
    runner.train()
    assert runner.model.head.log_scales['clips'].exp().item() == pytest.approx(100)


def test_half_precision_trains(tmp_path):
    train_all([run_config(tmp_path / name, total_iters=1, bf16=name == 'half') for name in ('half', 'full')])
    half, full = (records(tmp_path / name)[0]['loss'] for name in ('half', 'full'))
    assert half != full and half == pytest.approx(full, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize('shuffled', [False, True])
def test_the_quickstart_learns_motion_from_the_order_of_frames(tmp_path, shuffled):
    changes = {f'{split}_data.dataset.shuffle_frames': shuffled for split in ('train', 'val')}
    train_all([load_config(RECIPES / 'quickstart.py', changes | dict(work_dir=str(tmp_path)))])
    last = records(tmp_path, 'val')[-1]
    assert 0.35 < last['accuracy'] < 0.65 if shuffled else last['accuracy_class_min'] >= 0.8
