"""Ranks that work on different tasks at once."""

import pytest
import torch

from imoe.builder import build_runner
from imoe.checkpoint import Checkpoint
from tests.engine.task_toys import assert_ranks_differed, tasks_config, tasks_of_runs
from tests.parallel.runs import assert_identical_run, assert_same_run, on_ranks

pytestmark = pytest.mark.slow

LAYOUTS = dict(ddp={}, fsdp=dict(fsdp=True), expert=dict(expert=2))


@pytest.fixture(scope='module')
def toy_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp('tasks')

    def config(name, layout='ddp', **changes):
        return tasks_config(folder / name, parallel=LAYOUTS[layout], total_iters=6, **changes)

    stop = dict(custom_hooks=[dict(type='NoteTasks'), dict(type='StopAt', iteration=3)])
    tasks_of_runs({name: config(name, **changes) for name, changes in dict(one={}, grown=stop).items()})
    tasks_of_runs(dict(odd=config('odd', model__odd='twice', train_data__together=True)))
    configs = {layout: config(layout, layout) for layout in LAYOUTS}
    configs |= dict(
        grown=config('grown', 'fsdp'),
        stopped=config('broken', 'fsdp', **stop),
        broken=config('broken', 'fsdp'),
        recomputed=config('recomputed', 'fsdp', recompute=True),
        together=config('together', 'fsdp', model__odd='twice', train_data__together=True),
        odd_ddp=config('odd_ddp', model__odd='twice'),
        twice=config('twice', 'fsdp', model__odd='twice'),
        unused=config('unused', 'fsdp', model__odd='unused'),
    )
    return folder, on_ranks(2, tasks_of_runs, configs)


@pytest.mark.parametrize('name', [*LAYOUTS, 'grown', 'recomputed'])
def test_two_ranks_on_different_tasks_match_one_process(toy_runs, name, tmp_path):
    folder, seen = toy_runs
    assert_ranks_differed(seen, name)
    assert_same_run(folder / name, folder / 'one')
    runner = build_runner(tasks_config(tmp_path))
    runner.resources.close()
    trained = Checkpoint(folder / name).weights()
    for key, first in runner.model.named_parameters():
        assert torch.equal(trained[key], first) == key.startswith('tasks.idle'), key


def test_a_sharded_run_resumes_exactly(toy_runs):
    assert_identical_run(toy_runs[0] / 'broken', toy_runs[0] / 'fsdp')


@pytest.mark.parametrize(('name', 'step'), [('twice', "'b' calls layers.0"), ('unused', "'b' ends its back")])
def test_tasks_with_other_passes_are_refused_under_fsdp_on_every_rank(toy_runs, name, step):
    for rank in toy_runs[1]:
        assert rank[name].startswith('train_data.together: must be True') and step in rank[name]


def test_tasks_with_other_passes_run_together_or_under_ddp(toy_runs):
    folder, seen = toy_runs
    assert_same_run(folder / 'together', folder / 'odd')
    assert_ranks_differed(seen, 'odd_ddp')
