"""MMEngine's classes in native configs, against MMEngine's own Runner."""

import copy
import math

import pytest
import torch

import imoe
from imoe.builder import build_runner, evaluate_checkpoint
from tests.toys import records

mm = pytest.importorskip('tests.compat.mm_classes', reason="MMEngine's hooks need OpenCV")


def run(config, resume=False):
    runner = build_runner(copy.deepcopy(config), resume=resume)
    runner.train()
    return runner


def witness(hooks):
    return next(
        hook for hook in (getattr(each, 'wrapped', each) for each in hooks) if type(hook) is mm.Witness
    )


def run_mmengine(config, monkeypatch):
    from mmengine.runner import Runner

    monkeypatch.setattr(Runner, '_log_env', lambda *_: None)  # It starts compilers to ask for their versions.
    runner = Runner.from_cfg(copy.deepcopy(config))
    runner.train()
    return runner


def assert_same_calls(ours, theirs):
    assert [call[:3] for call in ours] == [call[:3] for call in theirs]
    for own, other in zip(ours, theirs, strict=True):
        assert own == pytest.approx(other, abs=1e-5)


@pytest.mark.parametrize('by_iter', [False, True])
def test_a_hook_sees_all_that_it_would_in_mmengine(tmp_path, monkeypatch, by_iter):
    ours, theirs = mm.native_config(tmp_path / 'a'), mm.mmengine_config(tmp_path / 'b')
    if by_iter:
        ours.update(by_iter=True, total_iters=5, total_epochs=None, eval_iter_period=2)
        ours['train_data']['dataset'] = mm.blots(24)
        theirs = mm.mmengine_config(
            tmp_path / 'b', size=24, train_cfg=dict(by_epoch=False, max_iters=5, val_interval=2)
        )
    own, other = run(ours), run_mmengine(theirs, monkeypatch)
    assert_same_calls(witness(own.hooks).calls, witness(other.hooks).calls)
    torch.testing.assert_close(own.model.state_dict(), other.model.state_dict())


def test_the_data_preprocessor_and_init_cfg_take_effect(tmp_path):
    run(mm.native_config(tmp_path))
    first = records(tmp_path, 'train')[0]
    assert first['loss'] == pytest.approx(math.log(3))


def test_resume(tmp_path):
    whole = run(mm.native_config(tmp_path / 'a', checkpoint_config=dict(iter_period=1)))
    print(evaluate_checkpoint(mm.native_config(tmp_path / 'a'), tmp_path / 'a'), whole.val_metrics)
    for k in (3, 4):
        part = run(mm.native_config(tmp_path / f'b{k}'), resume=tmp_path / f'a/checkpoints/iter_{k}')
        assert part.val_metrics == whole.val_metrics
        assert (
            records(tmp_path / f'b{k}', 'train')[-1]['recent']
            == records(tmp_path / 'a', 'train')[-1]['recent']
        )
    imoe.load_model(tmp_path / 'a', ema=True)
