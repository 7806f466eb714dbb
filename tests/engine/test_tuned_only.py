"""Checkpoints that hold only what was tuned, against those that hold everything."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from imoe.builder import evaluate_checkpoint, load_model
from imoe.checkpoint import Checkpoint
from imoe.checkpoint.part import Weights
from imoe.cli import main
from imoe.engine import Hook
from imoe.errors import UserError
from tests.parallel.runs import assert_identical_run, assert_same_run, lm_config, on_ranks, train_all
from tests.toys import ToyModel, toy_config, train


class Nudge(Hook):
    def after_train_iter(self, runner):
        runner.model.encoder.bias.data += 1


@pytest.fixture
def tuning(tmp_path):
    save_file(ToyModel().half().state_dict(), tmp_path / 'base.safetensors')
    return dict(load_from=str(tmp_path / 'base.safetensors'), optimizer__trainable=['head'])


def stored(work_dir):
    return set(Weights(Checkpoint(work_dir).path))


def test_it_resumes_and_is_read_like_a_whole_one(tuning, tmp_path):
    whole, tuned = tmp_path / 'whole', tmp_path / 'tuned'
    expected = train(whole, **tuning).model.state_dict()
    tuning |= dict(checkpoint_config__tuned_only=True)
    train(tuned, custom_hooks=[dict(type='StopAt', iteration=5)], **tuning)
    moved = shutil.move(tuning['load_from'], tmp_path / 'moved.safetensors')
    with pytest.raises(UserError, match=r'needs the others from .*base\.safetensors'):
        load_model(tuned)
    tuning['load_from'] = str(moved)
    train(tuned, resume=True, **tuning)

    assert stored(tuned) == {'head.weight', 'head.bias'}
    assert_identical_run(tuned, whole)
    assert evaluate_checkpoint(toy_config(tuned), tuned) == evaluate_checkpoint(toy_config(whole), whole)
    assert main(['export', str(tuned), str(tmp_path / 'all.safetensors')]) == 0
    for found in load_model(tuned).state_dict(), load_file(tmp_path / 'all.safetensors'):
        torch.testing.assert_close(dict(found), dict(expected), atol=0, rtol=0)


def test_a_tuned_run_is_the_base_of_another(tuning, tmp_path):
    first = train(tmp_path / 'a', checkpoint_config__tuned_only=True, **tuning).model
    tuning = dict(load_from=str(tmp_path / 'a'), optimizer__trainable=['head.bias'])
    train(tmp_path / 'b', checkpoint_config__tuned_only=True, **tuning)
    second = load_model(tmp_path / 'b')
    assert stored(tmp_path / 'b') == {'head.bias'}
    assert second.head.weight.equal(first.head.weight) and second.encoder.weight.equal(first.encoder.weight)


def test_it_moves_together_with_its_base(tuning, tmp_path):
    (tmp_path / 'old').mkdir()
    tuning['load_from'] = str(shutil.move(tuning['load_from'], tmp_path / 'old'))
    model = train(tmp_path / 'old' / 'run', checkpoint_config__tuned_only=True, **tuning).model
    (tmp_path / 'old').rename(tmp_path / 'new')
    assert load_model(tmp_path / 'new' / 'run').encoder.weight.equal(model.encoder.weight)


def test_a_frozen_weight_that_changes_is_saved(tuning, tmp_path):
    changes = dict(checkpoint_config__tuned_only=True, custom_hooks=[dict(type=Nudge)])
    model = train(tmp_path / 'run', **changes, **tuning).model
    assert stored(tmp_path / 'run') == {'head.weight', 'head.bias', 'encoder.bias'}
    assert load_model(tmp_path / 'run').encoder.bias.equal(model.encoder.bias)


def test_mistakes(tuning, tmp_path):
    with pytest.raises(UserError, match='tuned_only: needs load_from'):
        train(tmp_path / 'a', checkpoint_config__tuned_only=True)
    with pytest.raises(UserError, match='tuned_only: would leave nothing out'):
        train(tmp_path / 'b', checkpoint_config__tuned_only=True, load_from=tuning['load_from'])
    train(tmp_path / 'c', checkpoint_config__tuned_only=True, **tuning)
    save_file(ToyModel().state_dict(), tuning['load_from'])
    with pytest.raises(UserError, match=r'encoder\.weight is not the one that .* or move this one away'):
        load_model(tmp_path / 'c')


@pytest.mark.slow
def test_sharded_ranks_continue_on_one(tmp_path):
    train_all([lm_config(tmp_path / 'base', total_iters=1)])
    tuning = dict(load_from=str(tmp_path / 'base'), optimizer__trainable=['norm'])
    train_all([lm_config(tmp_path / 'whole', **tuning)])
    tuning |= dict(checkpoint_config__tuned_only=True)
    hooks = [dict(type='IdleExperts'), dict(type='StopAt', iteration=2)]
    on_ranks(2, train_all, [lm_config(tmp_path / 'run', parallel__fsdp=True, custom_hooks=hooks, **tuning)])
    train_all([lm_config(tmp_path / 'run', **tuning)], resume=True)
    assert 'head.weight' in stored(tmp_path / 'whole') - stored(tmp_path / 'run')
    assert_same_run(tmp_path / 'run', tmp_path / 'whole')
