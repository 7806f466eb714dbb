"""``experts.jsonl``."""

import json
from collections import Counter, defaultdict
from contextlib import suppress

import pytest

from imoe.builder import build_runner
from imoe.layers import Gate
from tests.engine.probes import spoil
from tests.engine.task_toys import tasks_config
from tests.models.uni_perceiver import tiny
from tests.parallel.runs import lm_config, on_ranks, train_all
from tests.toys import records, train


def uses(work_dir):
    return [json.loads(line) for line in (work_dir / 'experts.jsonl').read_text().splitlines()]


def gated_config(work_dir, condition='attribute', **changes):
    moe = tiny.MOE | dict(condition=condition, noise='gaussian', share_gate=False)
    changes = dict(val_data=None, eval_iter_period=None, log_config__period=2) | changes
    return tiny.run_config(work_dir, dict(moe=moe), **changes)


def test_each_task_has_the_counts_that_its_layer_returned(tmp_path):
    runner = build_runner(tasks_config(tmp_path, log_config__period=5, custom_hooks=[spoil(7)]))
    expected = defaultdict(lambda: defaultdict(int))

    def note(model, args, batch, output):
        if model.training and runner.iter + 1 != 7:
            expected[min(12, runner.iter // 5 * 5 + 5)][batch['task']] += output.routing['moe'].counts

    runner.model.register_forward_hook(note, with_kwargs=True)
    runner.train()
    assert {line['iter']: line['tasks'] for line in uses(tmp_path)} == {
        end: {task: {'moe': counts.tolist()} for task, counts in tasks.items()}
        for end, tasks in expected.items()
    }


@pytest.mark.parametrize('condition', ['attribute', 'task', 'token'])
def test_gates_count_the_tokens_behind_their_decisions(condition, tmp_path):
    runner = build_runner(gated_config(tmp_path, condition, total_iters=2))
    names = {gate: name for name, gate in runner.model.named_modules() if isinstance(gate, Gate)}
    expected = defaultdict(Counter)

    def note(gate, args, decision):
        for index, experts in enumerate(decision.ids.tolist()):
            for expert in experts:
                expected[names[gate]][expert] += (
                    len(args[0]) * decision.lengths[index] if decision.lengths else 1
                )

    for gate in names:
        gate.register_forward_hook(note)
    runner.train()
    (line,) = uses(tmp_path)
    assert line['tasks'] == {'': {name: [counts[e] for e in range(4)] for name, counts in expected.items()}}
    assert line['gates'] == dict.fromkeys(names.values(), condition) and len(names) == 6
    assert list(records(tmp_path)[0]) == ['mode', 'iter', 'loss', 'accuracy', 'lr', 'grad_norm']


@pytest.mark.parametrize('compiled', [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_recomputed_block_counts_once(compiled, tmp_path):
    changes = dict(total_iters=1, model__moe=tiny.MOE, model__num_layers=1, model__drop_path=0.0)
    compiling = dict(compile=dict(backend='aot_eager', fullgraph=True)) if compiled else {}
    again = gated_config(tmp_path / 'again', recompute=True, **changes, **compiling)
    train_all([gated_config(tmp_path / 'plain', **changes), again])
    assert uses(tmp_path / 'again') == uses(tmp_path / 'plain')


@pytest.mark.parametrize('crash', [False, True])
def test_a_resume_inside_a_period_is_exact(crash, tmp_path, caplog):
    def config(name, *hooks):
        saving = dict(iter_period=7)
        return tasks_config(
            tmp_path / name, log_config__period=5, checkpoint_config=saving, custom_hooks=list(hooks)
        )

    train_all([config('whole')])
    with suppress(ZeroDivisionError):
        train_all([config('broken', dict(type='StopAt', iteration=11 if crash else 3, crash=crash))])
    train_all([config('broken')], resume=True)
    assert (tmp_path / 'broken/experts.jsonl').read_bytes() == (tmp_path / 'whole/experts.jsonl').read_bytes()
    assert 'state for' not in caplog.text


def test_a_run_that_recorded_none_resumes_quietly(tmp_path, monkeypatch, caplog):
    changes = dict(model=dict(type='ToyMoE'), log_config__period=5)
    with monkeypatch.context() as patch:
        patch.setattr('imoe.engine.hooks.ExpertUseHook.after_train_iter', lambda self, runner: None)
        train(tmp_path, custom_hooks=[dict(type='StopAt', iteration=7)], **changes)
    train(tmp_path, resume=True, **changes)
    assert 'state for' not in caplog.text
    assert [(line['iter'], sum(line['tasks']['']['moe'])) for line in uses(tmp_path)] == [(10, 24), (12, 16)]


@pytest.mark.slow
def test_two_ranks_count_what_one_process_does(tmp_path):
    layouts = [(gated_config, {}), (gated_config, dict(fsdp=True)), (tasks_config, {})]
    layouts += [(lm_config, {kind: 2}) for kind in ('expert', 'tensor', 'context', 'pipeline')]
    short = dict(total_iters=2, val_data=None, eval_iter_period=None)
    on_ranks(
        2,
        train_all,
        [f(tmp_path / str(i), parallel=layout, **short) for i, (f, layout) in enumerate(layouts)],
    )
    train_all(
        [config(tmp_path / config.__name__, **short) for config in (gated_config, tasks_config, lm_config)]
    )
    for index, (config, layout) in enumerate(layouts):
        assert uses(tmp_path / str(index)) == uses(tmp_path / config.__name__), layout
