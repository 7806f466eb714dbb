"""The moving average covers buffers: in validation, in checkpoints, in exports and under each layout."""

import pytest
import torch
from safetensors.torch import load_file

from imoe.builder import build_runner, evaluate_checkpoint, load_model
from imoe.checkpoint import Checkpoint
from imoe.cli import main
from imoe.engine import Hook
from imoe.engine.hooks import EMAHook
from imoe.registry import HOOKS, MODELS
from tests.engine.probes import assert_identical, probe, weights
from tests.parallel.runs import lm_config, on_ranks
from tests.toys import ToyData, ToyModel, toy_config, train

EMA = dict(type='EMAHook', decay=0.7)
NORMED = dict(model__batch_norm=True, total_iters=4, custom_hooks=[EMA])


@HOOKS.register_module()
class PlainAverage(Hook):
    """The average of this rank's buffers, by the formula."""

    priority = 'LOW'

    def before_train(self, runner):
        self.values = {name: buffer.double() for name, buffer in runner.model.named_buffers()}

    def after_train_iter(self, runner):
        for name, buffer in runner.model.named_buffers():
            self.values[name] = 0.7 * self.values[name] + 0.3 * buffer


@MODELS.register_module()
class OddBuffers(ToyModel):
    """Its buffers are infinite, replaced in each pass, growing, tied, or left out of the state dict."""

    def __init__(self):
        super().__init__()
        self.register_buffer('mask', torch.tensor([0, -torch.inf]))
        self.register_buffer('passes', torch.zeros(1))
        self.register_buffer('history', torch.zeros(0))
        self.register_buffer('scratch', torch.zeros(1), persistent=False)
        self.register_buffer('absent', None)
        self.head.register_buffer('mask', self.mask)

    def forward(self, inputs, labels):
        if self.training:
            self.passes = self.passes + 1
            self.history = torch.cat([self.history, self.passes])
        return super().forward(inputs, labels)


def averages(work_dir):
    return Checkpoint(work_dir).state(at=('hooks', 'EMAHook', 'averages'))


def test_validation_testing_and_exports_use_torchs_average_of_weights_and_buffers(tmp_path):
    follow = probe(after_train_iter=lambda runner: average.update_parameters(runner.model))
    config = toy_config(tmp_path / 'run', **NORMED | dict(custom_hooks=[EMA, follow]))
    runner = build_runner(config)
    swa = torch.optim.swa_utils
    average = swa.AveragedModel(runner.model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.7), use_buffers=True)
    average.update_parameters(runner.model)
    runner.train()

    expected = weights(average.module) | {'norm.num_batches_tracked': torch.tensor(4)}
    assert not torch.allclose(expected['norm.running_mean'], runner.model.norm.running_mean, atol=1e-3)
    assert_identical(dict(Checkpoint(tmp_path / 'run').weights()), weights(runner.model))
    torch.testing.assert_close(weights(load_model(tmp_path / 'run', ema=True)), expected)
    assert main(['export', str(tmp_path / 'run'), str(tmp_path / 'ema.safetensors'), '--ema']) == 0
    torch.testing.assert_close(load_file(tmp_path / 'ema.safetensors'), expected)

    data = ToyData(size=10, seed=1)
    loss = pytest.approx(average.module.eval()(data.inputs, data.labels)['loss'].item())
    assert runner.val_metrics['loss'] == loss
    assert evaluate_checkpoint(config | dict(custom_hooks=[EMA]), tmp_path / 'run')['loss'] == loss


def test_odd_buffers(tmp_path):
    train(tmp_path, model=dict(type='OddBuffers'), total_iters=2, custom_hooks=[EMA])
    found = {
        name: value.tolist()
        for name, value in averages(tmp_path).items()
        if not name.endswith(('weight', 'bias'))
    }
    assert found == {
        'mask': [0, -torch.inf],
        'head.mask': [0, -torch.inf],
        'passes': [pytest.approx(0.7 * 0.3 + 0.3 * 2)],
        'history': [1, 2],
    }


def test_a_checkpoint_without_averaged_buffers_resumes_from_its_own(tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(EMAHook, '_buffers', lambda self: {})
        before = weights(train(tmp_path, **NORMED).model)
    old = averages(tmp_path)
    assert_identical(load_model(tmp_path, ema=True).norm.running_var, before['norm.running_var'])
    assert "no average of BatchNorm's statistics" in caplog.text

    after = weights(train(tmp_path, True, **NORMED | dict(total_iters=5)).model)
    starts = {name: before[name] for name in ('norm.running_mean', 'norm.running_var')} | old
    expected = {name: 0.7 * start + 0.3 * after[name] for name, start in starts.items()}
    torch.testing.assert_close(averages(tmp_path), expected)


def _plain_averages(configs):
    results = []
    for config in configs:
        runner = build_runner(config)
        runner.train()
        (hook,) = (hook for hook in runner.hooks if isinstance(hook, PlainAverage))
        results.append({name: value.tolist() for name, value in hook.values.items()})
        tested = evaluate_checkpoint(config, config['work_dir'])
        assert tested['loss'] == pytest.approx(runner.val_metrics['loss'])
    return results


@pytest.mark.slow
def test_every_layout_averages_its_buffers(tmp_path):
    common = dict(custom_hooks=[EMA, dict(type='PlainAverage')], total_iters=2)
    configs = [
        toy_config(tmp_path / f'norm{fsdp}', **NORMED | common, parallel=dict(fsdp=fsdp))
        for fsdp in (False, True)
    ]
    configs += [
        lm_config(tmp_path / name, **common, model__moe__bias_update_rate=0.05, parallel={name: 2})
        for name in ('expert', 'tensor', 'context', 'pipeline')
    ]
    for config, first, second in zip(configs, *on_ranks(2, _plain_averages, configs), strict=True):
        saved = averages(config['work_dir'])
        expected = {name: values for name, values in (second | first).items() if 'num_batches' not in name}
        assert len(expected) >= 2
        for name, values in expected.items():
            assert saved[name].tolist() == pytest.approx(values, abs=1e-6)


def test_evaluating_the_average_leaves_expanded_and_replaced_buffers_as_they_were(tmp_path):
    @MODELS.register_module(force=True)
    class CountsEveryPass(ToyModel):
        def __init__(self):
            super().__init__()
            self.register_buffer('positions', torch.arange(4.0).expand(3, -1))
            self.register_buffer('passes', torch.zeros(()))

        def forward(self, inputs, labels):
            self.passes = self.passes + 1
            return super().forward(inputs, labels)

    runner = train(tmp_path, model=dict(type='CountsEveryPass'), total_iters=3, custom_hooks=[EMA])
    passes = runner.model.passes.item()
    runner.evaluate()
    assert runner.model.passes.item() == passes
    assert runner.model.positions.tolist() == [[0, 1, 2, 3]] * 3
