"""When an update's values are read. ``tests/device`` counts the host syncs that this takes."""

from imoe.engine.hooks import OptimizerHook
from tests.engine.probes import probe
from tests.parallel.runs import train_all
from tests.toys import records, toy_config, train


def test_a_subclass_of_the_optimizer_hook_has_the_values_before_its_step(tmp_path, monkeypatch):
    losses = []

    class Peeking(OptimizerHook):
        def after_backward(self, runner):
            losses.append(runner.metrics['loss'])
            super().after_backward(runner)

    monkeypatch.setattr('imoe.engine.hooks.OptimizerHook', Peeking)
    train_all([toy_config(tmp_path)])
    assert losses == [line['loss'] for line in records(tmp_path, 'train')]


def test_the_metrics_are_a_plain_dict_that_holds_the_figures_of_routing(tmp_path):
    seen = []
    reader = probe(after_train_iter=lambda runner: seen.append(runner.step.metrics))
    runner = train(tmp_path, model=dict(type='ToyMoE'), log_config__period=50, custom_hooks=[reader])
    assert type(runner.metrics) is dict and runner.metrics is seen[-1]
    assert all(metrics['max_load'] >= 1 for metrics in seen)
