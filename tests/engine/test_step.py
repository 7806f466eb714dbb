"""What a user's hook can do: add to the update's host sync, see why it was skipped, run last, and step."""

import numpy as np
import pytest
import torch

from imoe.builder import build_runner, check_config
from imoe.engine import Hook, defers_sync, idempotent
from imoe.engine.hooks import Fp16OptimizerHook, LoggerHook
from imoe.errors import ConfigError
from imoe.registry import HOOKS
from imoe.tensors import upload
from tests.engine.probes import assert_identical, probe, spoil
from tests.engine.task_toys import tasks_config
from tests.engine.test_cannot_go_on import fail_in_forward
from tests.parallel.runs import lm_config, on_ranks
from tests.toys import checkpoints, records, toy_config, train


@HOOKS.register_module()
class Measuring(Hook):
    """Logs the norm of all gradients once more, and the sum of the ranks' numbers."""

    priority = 'VERY_HIGH'

    @defers_sync
    def after_backward(self, runner):
        gradients = [p.grad for p in runner.model.parameters() if p.grad is not None]
        runner.step.add_norm('own_norm', gradients)
        for _ in range(2):
            runner.step.add('ranks', upload(torch.tensor([1, runner.rank]), runner.world.device))

    def after_train_iter(self, runner):
        values = runner.step.sync()
        runner.metrics.update(own_norm=values['own_norm'], ranks=values['ranks'])


def measure(config):
    build_runner(config).train()


def assert_measured(work_dir, ranks):
    for line in records(work_dir, 'train'):
        assert line['own_norm'] == line['grad_norm']
        assert line['ranks'] == ranks


def test_a_hook_adds_tensors_to_the_sync(tmp_path):
    norms = []

    def note(runner):
        norms.append(torch.cat([p.grad.flatten() for p in runner.model.parameters()]).norm().item())

    train(tmp_path, total_iters=3, custom_hooks=[dict(type='Measuring'), probe(after_backward=note)])
    assert_measured(tmp_path, [2, 0])
    assert [line['own_norm'] for line in records(tmp_path, 'train')] == pytest.approx(norms)


@pytest.mark.slow
def test_what_a_hook_adds_is_summed_over_the_ranks(tmp_path):
    own = dict(custom_imports=dict(imports=[__name__]), custom_hooks=[dict(type='Measuring')])
    on_ranks(
        2,
        measure,
        lm_config(
            tmp_path, total_iters=2, val_data=None, eval_iter_period=None, parallel=dict(fsdp=True), **own
        ),
    )
    assert_measured(tmp_path, [4, 2])


def test_a_hook_reads_expert_counts_by_task(tmp_path):
    def check(runner):
        assert set(runner.step.expert_counts) == {batch.task for batch in runner.micro_batches}
        for task, layers in runner.step.expert_counts.items():
            rows = sum(batch.rows for batch in runner.micro_batches if batch.task == task)
            assert [counts.sum() for counts in layers.values()] == [rows * runner.model.moe.top_k]
        total = sum(layers['moe'] for layers in runner.step.expert_counts.values())
        assert np.array_equal(total, runner.routing['moe'].counts)

    build_runner(tasks_config(tmp_path, total_iters=3, custom_hooks=[probe(after_train_iter=check)])).train()


def test_a_hook_tells_an_overflow_from_a_failure(tmp_path):
    seen = []
    note = probe(after_train_iter=lambda r: seen.append((r.skipped, r.step.failed, r.failing)))
    train(tmp_path, total_iters=3, fp16=dict(init_scale=2.0), custom_hooks=[spoil(1, 2), note])
    assert seen == [(True, False, False), (True, True, True), (False, False, False)]


def test_a_hook_runs_last(tmp_path):
    last = type('Last', (Hook,), dict(runs_last=True, priority='HIGHEST'))
    HOOKS.register_module(module=last, force=True)
    runner = train(tmp_path, total_iters=1, custom_hooks=[dict(type='Last'), probe('LOWEST')])
    assert [hook.name for hook in runner.hooks[-2:]] == ['Last', 'CheckpointHook']


@pytest.mark.parametrize(('mark', 'saved'), [(idempotent, {'iter_2'}), (lambda method: method, set())])
def test_running_out_of_memory_saves_only_if_the_update_can_be_repeated(tmp_path, monkeypatch, mark, saved):
    hook = type('Opening', (Hook,), dict(before_train_iter=mark(lambda self, runner: None)))
    HOOKS.register_module(module=hook, force=True)
    fail_in_forward(monkeypatch, training=True, call=3)
    with pytest.raises(ConfigError, match='ran out of memory'):
        train(tmp_path, custom_hooks=[dict(type='Opening')])
    assert checkpoints(tmp_path) == saved


def test_a_logger_with_its_own_prepare_has_the_runs_period(tmp_path):
    written = []

    @HOOKS.register_module()
    class Prepared(LoggerHook):
        def prepare(self, runner):
            pass

        def write(self, runner, mode, values):
            written.append((values['iter'], self.period))

    train(tmp_path, val_data=None, log_config__period=5, custom_hooks=[dict(type='Prepared')])
    assert written == [(5, 5), (10, 5), (12, 5)]


@HOOKS.register_module()
class PlainStep(Hook):
    priority = 'HIGH'

    def __init__(self, factor: float = 1.0):
        self.factor = factor

    def before_train_iter(self, runner):
        runner.optimizer.zero_grad()

    def after_backward(self, runner):
        for parameter in runner.model.parameters():
            parameter.grad *= self.factor
        runner.optimizer.step()


@HOOKS.register_module()
class OwnFp16Step(Fp16OptimizerHook):
    pass


def test_a_hook_replaces_the_optimizer_hook(tmp_path):
    expected = train(tmp_path / 'built_in', optimizer=dict(type='SGD', lr=0.5))
    own = dict(optimizer=dict(type='SGD', lr=0.25), optimizer_config=dict(type='PlainStep', factor=2))
    runner = train(tmp_path / 'own', **own)
    assert 'OptimizerHook' not in [hook.name for hook in runner.hooks]
    assert_identical(runner.model.state_dict(), expected.model.state_dict())


def test_a_replacement_is_given_the_fp16_settings(tmp_path):
    runner = train(
        tmp_path, total_iters=1, fp16=dict(loss_scale=8), optimizer_config=dict(type='OwnFp16Step')
    )
    assert runner.metrics['loss_scale'] == 8


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        (dict(optimizer_config=dict(type='PlainSte')), "type: no hook is registered.*'PlainStep'"),
        (dict(optimizer_config=dict(type='PlainStep', facter=1)), 'facter: unknown key'),
        (dict(optimizer_config=dict(type='PlainStep'), fp16={}), 'type: PlainStep takes no fp16'),
        (dict(optimizer_config=dict(type='EMAHook')), 'type: EMAHook needs the priority HIGH'),
    ],
)
def test_a_replacement_that_cannot_work_is_refused(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=rf'^optimizer_config\.{message}'):
        check_config(toy_config(tmp_path, **changes))


@HOOKS.register_module()
class HoldingMetrics(Hook):
    priority = 'VERY_HIGH'

    @defers_sync
    def after_backward(self, runner):
        metrics = runner.metrics
        runner.step.sync()
        metrics['doubled'] = 2 * metrics['loss']


def test_the_metrics_stay_one_object_through_a_sync(tmp_path):
    train(tmp_path, total_iters=2, custom_hooks=[dict(type='HoldingMetrics')])
    lines = records(tmp_path, 'train')
    assert lines and [line['doubled'] for line in lines] == [2 * line['loss'] for line in lines]
