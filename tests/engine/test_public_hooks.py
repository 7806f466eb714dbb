"""The built-in hooks have no privileges: they use public names only, and a copy of one does what it does."""

import ast
import importlib
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

from imoe.builder import build_runner
from imoe.checkpoint import Checkpoint
from imoe.engine import hooks
from imoe.errors import ConfigError
from imoe.registry import HOOKS
from tests.device import runs
from tests.docs.pages import prose, quoted, read, rows
from tests.engine.probes import assert_identical, everything
from tests.engine.task_toys import tasks_config
from tests.engine.test_cannot_go_on import fail_in_forward
from tests.toys import checkpoints, toy_config, train

FOLDER = Path(hooks.__file__).parent
FILES = [path for path in sorted(FOLDER.glob('*.py')) if path.stem != '__init__']
MANUAL = ' '.join(quoted(prose(read('hooks.md') + read('built-in-hooks.md') + read('protocols.md'))))


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text(encoding='utf-8'))) if isinstance(node, kind)]


def is_exported(module, name):
    """By that module, or by a package that holds it."""
    parts = module.split('.')
    holders = [importlib.import_module('.'.join(parts[:end])) for end in range(1, len(parts) + 1)]
    return any(name in getattr(holder, '__all__', ()) for holder in holders)


@pytest.mark.parametrize('path', FILES, ids=lambda path: path.stem)
def test_a_hook_uses_only_public_names(path):
    for node in nodes(path, ast.Import):
        assert not any(alias.name.startswith('imoe') for alias in node.names)
    for node in nodes(path, ast.ImportFrom):
        if node.module.startswith('imoe'):
            for alias in node.names:
                assert is_exported(node.module, alias.name), f'{alias.name} is not public.'
                assert re.search(rf'\b{alias.name}\b', MANUAL), f'{alias.name} is not documented for hooks.'

    documented = {code.partition('(')[0] for row in rows(read('hooks.md')) for code in quoted(row[0])}
    for node in nodes(path, ast.Attribute):
        owner = ast.unparse(node.value)
        if node.attr.startswith('_') and node.attr not in ('__init__', '__name__'):
            assert owner in ('self', 'torch'), ast.unparse(node)
        if owner in ('runner', 'runner.step'):
            assert node.attr in documented, ast.unparse(node)
    for node in nodes(path, ast.Call):
        if ast.unparse(node.func) in ('getattr', 'hasattr', 'setattr'):
            private = [argument for argument in node.args if ast.unparse(argument).startswith("'_")]
            assert private == [], ast.unparse(node)


@pytest.fixture
def use_copies(tmp_path, monkeypatch):
    """A function after whose call every hook is built from a copy of its file."""

    def install():
        for path in FILES:
            copy = tmp_path / f'my_{path.name}'
            source = path.read_text(encoding='utf-8')
            copy.write_text(source.replace('@HOOKS.register_module()\n', ''), encoding='utf-8')  # Name taken.
            for name, cls in runpy.run_path(str(copy), run_name=copy.stem).items():
                # LoggerHook is the base class by which loggers are known, as Hook is for all.
                if name in hooks.__all__ and name != 'LoggerHook' and cls.__module__ == copy.stem:
                    monkeypatch.setattr(hooks, name, cls)
                    if name in HOOKS.module_dict:
                        monkeypatch.setitem(HOOKS.module_dict, name, cls)

    return install


def toy(work_dir):
    config = toy_config(work_dir, **everything(total_iters=6, log_config__period=2))
    config['custom_hooks'] += [
        dict(type='InitialEvalHook'),
        dict(type='EarlyStoppingHook', patience=5),
        dict(type='MLPerfLoggerHook'),
        dict(type='FreezeHook', params=['encoder'], begin=2, end=4),
    ]
    return config


def teacher(work_dir):
    return runs.text_encoder(work_dir, log_config=dict(period=2, tensorboard=False), custom_hooks=[])


def pictures(work_dir):
    custom = [dict(type='PictureHook', period=2, count=2), dict(type='ProfilerHook', start=0, iters=1)]
    custom.append(dict(type='SwitchPipelineHook', transforms=[dict(type='Resize', size=(32, 32))], begin=2))
    return runs.autoencoder(work_dir, log_config=dict(period=2), custom_hooks=custom)


def tasks(work_dir):
    return tasks_config(work_dir, total_iters=6, log_config__period=2)


def language_model(work_dir):
    return runs.lm(work_dir, log_config=dict(period=2, tensorboard=False), custom_hooks=[])


RUNS = {  # Each with the hooks that it is there for.
    toy: 'Timer LrUpdater Fp16Optimizer Eval TextLogger JSONLogger Health Checkpoint EMA InitialEval '
    'Freeze EarlyStopping MLPerfLogger Confusion',
    teacher: 'Optimizer Teacher ExpertBias ExpertUse',
    pictures: 'Picture Profiler SwitchPipeline TensorboardLogger',
    tasks: 'TaskMeans',
    language_model: 'MFU',
}


def test_the_runs_cover_every_hook():
    covered = {f'{name}Hook' for names in RUNS.values() for name in names.split()}
    covered |= {'MLflowLoggerHook', 'WandbLoggerHook'}  # By test_trackers.py.
    assert covered == set(hooks.__all__) - {'LoggerHook', 'LMEvalHook'}  # tests/usage runs the second.


def plain(state):
    return tree_map_only(torch.Tensor, torch.Tensor.tolist, state)


def results(work_dir):
    files = [*work_dir.glob('[me]*.jsonl'), *work_dir.glob('pictures/*')]
    traces = sorted(path.name for path in work_dir.glob('profile/*'))
    return {path.name: path.read_bytes() for path in files}, traces


@pytest.mark.parametrize(
    'make', [toy, tasks, teacher, language_model, pytest.param(pictures, marks=pytest.mark.slow)]
)
def test_copies_of_the_hooks_make_the_same_run_across_a_resume(tmp_path, use_copies, make):
    original, copied = tmp_path / 'original', tmp_path / 'copied'
    build_runner(make(original)).train()
    use_copies()
    stopped = make(copied)
    stopped['custom_hooks'].append(dict(type='StopAt', iteration=3))
    build_runner(stopped).train()
    runner = build_runner(make(copied), resume=True)
    assert runner.iter == 3
    runner.train()

    copies = {hook.name for hook in runner.hooks if type(hook).__module__.startswith('my_')}
    assert copies >= {f'{name}Hook' for name in RUNS[make].split()}
    assert results(copied) == results(original)
    ours, theirs = (Checkpoint(folder / 'checkpoints') for folder in (copied, original))
    assert_identical(dict(ours.weights()), dict(theirs.weights()))
    assert plain(ours.state(at='hooks')) == plain(theirs.state(at='hooks'))
    assert ours.state(at='run')['average'] == theirs.state(at='run')['average']


def test_copies_of_the_hooks_save_when_memory_runs_out(tmp_path, use_copies):
    expected = train(tmp_path / 'short', model__batch_norm=True, total_iters=2).model.state_dict()
    use_copies()
    with pytest.MonkeyPatch.context() as patch:
        fail_in_forward(patch, training=True, call=3)
        with pytest.raises(ConfigError, match='ran out of memory'):
            train(tmp_path / 'run', model__batch_norm=True)
    assert checkpoints(tmp_path / 'run') == {'iter_2'}
    assert_identical(dict(Checkpoint(tmp_path / 'run/checkpoints').weights()), dict(expected))
