"""Further passes, closures and several steps in an update, against plain PyTorch loops."""

import math
import shutil

import pytest
import torch

from imoe.builder import build_runner, check_config
from imoe.checkpoint import Checkpoint
from imoe.errors import ConfigError, RunError, UserError
from imoe.parallel.divergence import DivergenceCheck
from imoe.registry import OPTIMIZERS
from tests.engine.own_steps import CASES, UPDATES, PlainLoop, own_backward, step_config
from tests.engine.probes import assert_identical, probe, spoil
from tests.parallel.runs import assert_identical_run, assert_same_run, lm_config, on_ranks, train_all
from tests.toys import checkpoints, records, train


def run_and_resume(configs):
    """Train, and repeat the second half in a copy of the work directory."""
    for config in configs:
        runner = build_runner(config)
        runner.train()
        again = f'{config["work_dir"]}_again'
        runner.world.first(lambda: shutil.copytree(config['work_dir'], again))  # noqa: B023
        build_runner(config | dict(work_dir=again), f'{again}/checkpoints/iter_2').train()


def assert_equals_plain_loop(work_dir, case, tolerance=1e-5):
    write_loop, changes = CASES[case]
    loop = PlainLoop(step_config(f'{work_dir}_plain', **changes))
    for record, expected in zip(records(work_dir, 'train'), write_loop(loop), strict=True):
        assert {name: record[name] for name in expected} == pytest.approx(expected, abs=tolerance)
    weights = dict(Checkpoint(work_dir).weights())
    torch.testing.assert_close(weights, dict(loop.model.state_dict()), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize('case', CASES)
def test_one_process_equals_a_plain_loop_and_resumes_exactly(tmp_path, case):
    run_and_resume([step_config(tmp_path / 'run', **CASES[case][1])])
    assert_equals_plain_loop(tmp_path / 'run', case)
    assert_identical_run(tmp_path / 'run_again', tmp_path / 'run')


@pytest.mark.slow
@pytest.mark.parametrize('fsdp', [False, True])
def test_two_ranks_equal_a_plain_loop_and_resume_exactly(tmp_path, fsdp):
    cases = [case for case in CASES if not (fsdp and case in ('lbfgs', 'sam_optimizer'))]
    configs = [step_config(tmp_path / case, parallel=dict(fsdp=fsdp), **CASES[case][1]) for case in cases]
    on_ranks(2, run_and_resume, configs)
    for case in cases:
        print(case)
        assert_equals_plain_loop(tmp_path / case, case)
        assert_identical_run(tmp_path / f'{case}_again', tmp_path / case)
    resharded = step_config(tmp_path / 'gan_again', **CASES['gan'][1])
    build_runner(resharded, tmp_path / 'gan_again/checkpoints/iter_2').train()
    assert_equals_plain_loop(tmp_path / 'gan_again', 'gan')


def sam_on_experts(work_dir, **changes):
    imports = dict(imports=['tests.parallel.runs', 'tests.engine.own_steps'])
    small = dict(model__num_layers=2, total_iters=2, val_data=None, eval_iter_period=None)
    return lm_config(work_dir, custom_imports=imports, optimizer_config__type='SAMHook', **small | changes)


@pytest.mark.slow
def test_sam_gives_the_same_run_in_every_layout(tmp_path):
    kinds = ['expert', 'tensor', 'context', 'pipeline']
    train_all([sam_on_experts(tmp_path / 'one')])
    on_ranks(2, train_all, [sam_on_experts(tmp_path / kind, parallel={kind: 2}) for kind in kinds])
    for kind in kinds:
        assert_same_run(tmp_path / kind, tmp_path / 'one')


def errors_of(configs):
    errors = []
    for config in configs:
        with pytest.raises(UserError) as caught:
            build_runner(config).train()
        errors.append(str(caught.value))
    return errors


@pytest.mark.slow
def test_what_cannot_work_on_two_ranks_is_an_error_before_any_save(tmp_path):
    fsdp, pipeline = dict(parallel=dict(fsdp=True)), dict(parallel=dict(pipeline=2))
    late, early = own_backward('after_backward'), own_backward('before_train_iter', priority='NORMAL')
    by_hand = dict(custom_hooks=[dict(type='SAMByHand')])
    own = [
        by_hand,
        by_hand | fsdp,
        late,
        early,
        late | fsdp,
        early | fsdp,
        late | fsdp | dict(model__bias=False),
    ]
    configs = [
        step_config(tmp_path / str(i), checkpoint_config__iter_period=1, **c) for i, c in enumerate(own)
    ]
    configs += [
        step_config(tmp_path / 'lbfgs', **CASES['lbfgs'][1], **fsdp),
        sam_on_experts(tmp_path / 'arguments', custom_hooks=[dict(type='ShiftedPass')], **pipeline),
        sam_on_experts(tmp_path / 'closure', **CASES['sam_optimizer'][1], **pipeline),
    ]
    for *diverged, lbfgs, arguments, closure in on_ranks(2, errors_of, configs):
        assert all('call runner.forward_backward() in the place of' in error for error in diverged)
        assert lbfgs.startswith("optimizer.type: torch's LBFGS cannot update sharded")
        assert 'takes no function and no arguments' in arguments
        assert 'one pipeline stage only' in closure
    assert not any(checkpoints(config['work_dir']) for config in configs)


def count_comparisons(configs):
    compared = []
    compare = DivergenceCheck.compare
    DivergenceCheck.compare = lambda self: (compared.append(self), compare(self))
    train_all(configs)
    return len(compared)


@pytest.mark.slow
def test_ordinary_runs_never_compare_their_weights(tmp_path):
    layouts = [{}, dict(fsdp=True), dict(expert=2), dict(pipeline=2)]
    changes = dict(total_iters=3, model__num_layers=2, custom_hooks=[dict(type='EMAHook')])
    configs = [lm_config(tmp_path / str(i), parallel=layout, **changes) for i, layout in enumerate(layouts)]
    assert on_ranks(2, count_comparisons, configs) == [0, 0]


@pytest.mark.parametrize('case', ['sam', 'gan', 'sam_optimizer', 'added_pass', 'two_steps'])
def test_further_passes_carry_the_loss_scale(tmp_path, case):
    runner = build_runner(step_config(tmp_path / 'run', fp16=dict(init_scale=1024), **CASES[case][1]))
    runner.executor.dtype = None  # The scale alone, which is a power of two and so changes no result.
    runner.train()
    assert runner.metrics['loss_scale'] == 1024
    assert_equals_plain_loop(tmp_path / 'run', case)


def spoil_backward(runner, *passes):
    """Make a gradient infinite in these passes, counted from 1. Each has four micro-batches."""
    calls = iter(range(4, 1000))
    weight = next(runner.model.parameters())
    weight.register_hook(lambda gradient: gradient * math.inf if next(calls) // 4 in passes else gradient)


@pytest.mark.parametrize('spoilt', [1, 2])
def test_an_overflow_in_either_pass_of_sam_skips_the_update(tmp_path, spoilt):
    runner = build_runner(step_config(tmp_path, total_iters=1, fp16=dict(init_scale=8), **CASES['sam'][1]))
    before = {name: weight.clone() for name, weight in runner.model.state_dict().items()}
    spoil_backward(runner, spoilt)
    runner.train()
    assert runner.skipped and not runner.failing
    assert_identical(dict(runner.model.state_dict()), before)
    assert Checkpoint(tmp_path).state(at='hooks')['SAMHook']['scale'] == 4


def test_a_closure_repeats_an_overflow_at_a_lower_scale(tmp_path):
    runner = build_runner(step_config(tmp_path / 'run', fp16=dict(init_scale=8), **CASES['sam_optimizer'][1]))
    runner.executor.dtype = None
    spoil_backward(runner, 2)
    runner.train()
    assert runner.metrics['loss_scale'] == 4
    assert_equals_plain_loop(tmp_path / 'run', 'sam_optimizer')


def test_a_closure_that_is_not_finite_ends_the_run_without_a_save(tmp_path):
    runner = build_runner(step_config(tmp_path, **CASES['sam_optimizer'][1]))
    spoil_backward(runner, 2)
    with pytest.raises(RunError, match='Iteration 1: the optimizer has moved the weights'):
        runner.train()
    assert not checkpoints(tmp_path)


def test_after_a_skipped_step_the_update_makes_no_other(tmp_path):
    def overflow(runner):
        runner.model.discriminator[0].weight.grad[0, 0] = math.inf

    hooks = [probe('VERY_HIGH', after_backward=overflow)]
    runner = build_runner(step_config(tmp_path, total_iters=1, custom_hooks=hooks, **CASES['gan'][1]))
    before = {name: weight.clone() for name, weight in runner.model.state_dict().items()}
    runner.train()
    assert runner.metrics['skipped'] == 1
    assert_identical(dict(runner.model.state_dict()), before)


@OPTIMIZERS.register_module()
class ClosureFirst(torch.optim.SGD):
    """Calls the closure as torch's template does. With ``clears``, it drops the gradients before."""

    def __init__(self, params, lr, clears=False):
        super().__init__(params, lr)
        self.clears, self.losses = clears, []

    def step(self, closure=None):
        if self.clears:
            self.zero_grad()
        self.losses.append(closure().item())
        super().step()


@pytest.mark.parametrize(('clears', 'passes'), [(False, 1), (True, 2)])
def test_a_closure_runs_a_pass_only_if_something_has_changed(tmp_path, clears, passes):
    runner = build_runner(
        step_config(tmp_path / 'run', optimizer=dict(type='ClosureFirst', lr=0.1, clears=clears))
    )
    calls = []
    runner.model.register_forward_hook(lambda *_: calls.append(None))
    runner.train()
    assert len(calls) == passes * 4 * UPDATES
    assert runner.optimizer.losses == [record['loss'] for record in records(tmp_path / 'run')]
    train_all([step_config(tmp_path / 'sgd', optimizer=dict(type='SGD', lr=0.1))])
    assert_same_run(tmp_path / 'run', tmp_path / 'sgd')


class PassingOn(torch.optim.LBFGS):
    def step(self, *args, **kwargs):
        return super().step(*args, **kwargs)


def test_a_step_that_passes_its_arguments_on_gets_a_closure(tmp_path):
    train_all([step_config(tmp_path / 'run', **CASES['lbfgs'][1], optimizer__type=PassingOn)])
    assert_equals_plain_loop(tmp_path / 'run', 'lbfgs')


def test_a_further_pass_leaves_the_log_and_the_hooks_random_state_alone(tmp_path):
    def run(name, further):
        def draw(runner):
            if further:
                assert math.isfinite(runner.forward_backward()['loss'])
            runner.metrics['drawn'] = torch.rand(()).item()

        model = dict(type='ToyMoE', dropout=0.5)
        train(tmp_path / name, model=model, total_iters=3, custom_hooks=[probe(after_backward=draw)])
        return (tmp_path / name / 'experts.jsonl').read_text()

    assert run('with', True) == run('without', False)
    assert_identical_run(tmp_path / 'with', tmp_path / 'without')


def test_every_pass_updates_buffers_and_a_skip_undoes_all(tmp_path):
    hooks = [probe('HIGHEST', after_backward=lambda runner: runner.forward_backward()), spoil(2)]
    runner = train(tmp_path, model__batch_norm=True, total_iters=3, custom_hooks=hooks)
    assert runner.model.norm.num_batches_tracked == 4


def test_a_mean_from_a_function_is_weighted_by_rows_whatever_the_model_counts(tmp_path):
    def constant(runner):
        def function(**batch):
            return runner.model.head.weight.sum() * 0 + 3

        runner.metrics['further'] = runner.forward_backward(function)['loss']

    config = sam_on_experts(tmp_path, total_iters=1, custom_hooks=[probe(after_train_iter=constant)])
    train_all([config])
    assert records(tmp_path)[0]['further'] == 3


def test_a_pass_before_the_first_update_is_refused(tmp_path):
    with pytest.raises(UserError, match='needs an update'):
        train(tmp_path, custom_hooks=[probe(before_train=lambda runner: runner.forward_backward())])


@pytest.mark.parametrize(
    ('name', 'fp16'), [('OptimizerHook', None), ('OptimizerHook', {}), ('Fp16OptimizerHook', {})]
)
def test_the_built_in_hook_can_be_named(tmp_path, name, fp16):
    common = dict(total_iters=2, fp16=fp16, optimizer_config__grad_clip=dict(max_norm=0.1))
    train(tmp_path / 'named', optimizer_config__type=name, **common | dict(total_iters=1))
    train(tmp_path / 'named', resume=True, optimizer_config__type=name, **common)
    expected = train(tmp_path / 'unnamed', **common).model.state_dict()
    assert_identical(dict(Checkpoint(tmp_path / 'named').weights()), dict(expected))


@pytest.mark.parametrize(
    ('section', 'message'),
    [
        (dict(type='Fp16OptimizerHook'), 'type: .* needs the top-level key fp16'),
        (dict(fp16={}), 'fp16: belongs'),
    ],
)
def test_fp16_is_not_set_in_optimizer_config(tmp_path, section, message):
    with pytest.raises(ConfigError, match=f'^optimizer_config.{message}'):
        check_config(step_config(tmp_path, optimizer_config=section))


def test_an_optimizer_hook_among_custom_hooks_is_refused(tmp_path):
    with pytest.raises(
        ConfigError, match=r'custom_hooks\[0\]: SAMHook would step after.*optimizer_config.type'
    ):
        build_runner(step_config(tmp_path, custom_hooks=[dict(type='SAMHook')]))


@pytest.mark.parametrize(
    ('hook', 'clip', 'warnings'), [('StepsDirectly', 1, 1), ('StepsDirectly', 0, 0), ('TwoSteps', 1, 0)]
)
def test_a_step_that_bypasses_clipping_gets_one_warning(tmp_path, caplog, hook, clip, warnings):
    section = dict(type=hook, grad_clip=dict(max_norm=clip) if clip else None)
    build_runner(step_config(tmp_path, optimizer_config=section, total_iters=2, log_level='WARNING')).train()
    assert caplog.text.count('steps an optimizer itself') == warnings
