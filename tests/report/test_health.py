"""The rules, on records made by hand."""

import numpy as np
import pytest

from imoe.report.health import Monitor
from imoe.report.records import Record
from imoe.report.run import Run
from tests.report.runs import write_run


def findings(counts=None, values=None, timing=None, gates=None, last=300, period=50):
    """All that a run of equal records is warned of, in order."""
    monitor, tasks = Monitor(), {'': {'moe': np.array(counts, dtype=float)}} if counts else {}
    records = [
        Record('train', i, values or {}, timing or {}, tasks, gates or {})
        for i in range(period, last + 1, period)
    ]
    return [finding for record in records for finding in monitor.add(record)] + monitor.close()


@pytest.mark.parametrize(
    ('record', 'titles', 'words'),
    [
        (dict(counts=[900, 1100, 400, 1600]), [], ''),
        (dict(counts=[900, 0, 1100, 2]), ['Dead experts'], 'In moe: experts 1, 3.'),
        (dict(counts=[100, 100, 1700, 100]), ['Overloaded experts'], 'Expert 2 of moe got 3.4 times'),
        (dict(counts=[0, 1, 0, 9]), [], ''),
        (dict(counts=[900, 0, 0, 0], gates={'moe': 'attribute'}), [], ''),
        (dict(counts=[900, 900, 900, 0], gates={'moe': 'token'}), ['Dead experts'], 'model.moe.noise'),
        (dict(counts=[900, 0, 0, 900], last=5, period=1), [], ''),
        (dict(counts=[900, 0, 0, 900], last=20, period=1), ['Dead experts'], '2 of 4 experts'),
        (dict(values=dict(dropped_share=0.002)), [], ''),
        (dict(values=dict(dropped_share=0.125)), ['Dropped tokens'], '12.5%'),
        (dict(values=dict(skipped=3)), ['Skipped updates'], '3 updates'),
        (dict(values=dict(skipped=3, loss_scale=8192, loss=1, grad_norm=np.nan)), [], ''),
        (dict(values=dict(skipped=3, loss_scale=8192, loss=np.nan)), ['Skipped updates'], '50, 100'),
        (
            dict(timing=dict(iter_time=0.5, data_time=0.4)),
            ['Starved data loader'],
            '80% of the time, or 400 ms',
        ),
        (dict(timing=dict(iter_time=0.5, data_time=0.3)), [], ''),
        (dict(timing=dict(iter_time=0.002, data_time=0.0019)), [], ''),
        (dict(timing=dict(iter_time=0, data_time=np.nan), values=dict(dropped_share=np.nan)), [], ''),
    ],
)
def test_each_fault_is_named_once_and_nothing_else_is(record, titles, words):
    found = findings(**record)
    assert [finding.title for finding in found] == titles
    assert words in ' '.join(map(str, found))


@pytest.mark.parametrize('experts', [4, 32, 256])
@pytest.mark.parametrize('assignments', [2, 16, 128, 4096])
def test_chance_alone_raises_no_alarm(experts, assignments):
    draw, monitor = np.random.default_rng(0), Monitor()
    for iteration in range(1, 300):
        counts = draw.multinomial(assignments, [1 / experts] * experts).astype(float)
        assert not monitor.add(Record('train', iteration, {}, {}, {'': {'moe': counts}}))
    assert not monitor.close()


def test_slow_starting_workers_raise_no_alarm():
    monitor = Monitor()
    monitor.add(Record('train', 50, {}, dict(iter_time=1.1, data_time=1.0)))
    assert not monitor.add(Record('train', 100, {}, dict(iter_time=0.1, data_time=0.001)))


def test_a_run_without_counts_is_judged_by_its_shares(tmp_path):
    metrics = [dict(iter=i, loss=1, expert_load=dict(moe=[0.5, 0, 0.5, 0])) for i in (50, 100)]
    for tokens, titles in ((2, set()), (512, {'Dead experts'})):
        timing = [dict(iter=i, iter_time=0.5, tokens_per_second=2 * tokens) for i in (50, 100)]
        assert Run(write_run(tmp_path, metrics, timing), '', '').monitor.current == titles


def test_skips_that_a_resume_undid_are_forgotten(tmp_path):
    log = """WARNING Iteration 3 skipped: non-finite values (loss nan, gradient norm nan).
WARNING Iteration 12 skipped: non-finite values (loss nan, gradient norm nan).
ERROR Something broke.
INFO Resuming from run/checkpoints/iter_10, after iteration 10.
INFO Hooks, in order: TimerHook (30)"""
    run = Run(write_run(tmp_path, [dict(iter=20, loss=1)], log=log), '', '')
    assert (run.monitor.failed, run.state) == ({3}, 'running or killed')
