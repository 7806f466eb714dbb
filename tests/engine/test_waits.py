"""When an update's values are read. ``tests/device`` counts the host syncs that this takes."""

from imoe.engine.hooks import OptimizerHook
from tests.parallel.runs import lm_config, train_all
from tests.toys import records, toy_config


def test_a_subclass_of_the_optimizer_hook_has_the_values_before_its_step(tmp_path, monkeypatch):
    losses = []

    class Peeking(OptimizerHook):
        def after_backward(self, runner):
            losses.append(runner.metrics['loss'])
            super().after_backward(runner)

    monkeypatch.setattr('imoe.engine.hooks.OptimizerHook', Peeking)
    train_all([toy_config(tmp_path)])
    assert losses == [line['loss'] for line in records(tmp_path, 'train')]


def test_the_figures_of_routing_are_worked_out_only_for_a_reader(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr('imoe.engine.runner.routing_metrics', lambda loads: calls.append(loads) or {})
    changes = dict(total_iters=3, val_data=None, eval_iter_period=None, log_config__period=50)
    train_all([lm_config(tmp_path, **changes)])
    assert len(calls) == 1
