"""The reference names all that the code accepts, with its defaults, and nothing else."""

import argparse
import ast
import inspect
import re

import pytest

from imoe import registry
from imoe.arguments import parameters_of
from imoe.builder.settings import SECTIONS
from imoe.cli import main
from imoe.config.settings import DistSettings, LogSettings, Settings
from imoe.engine import Hook, hooks
from imoe.engine.hook import STAGES
from imoe.engine.hooks.optimizer import GradClip, LossScaler
from imoe.parallel.layout import Layout
from tests.docs.pages import DOCS, ROOT, prose, quoted, read, rows, section


def defaults_of(target):
    return {name: parameter.default for name, parameter in parameters_of(target)[0].items()}


def documented(table):
    """Each name of the first column, with the text of its default. A row may have several of both."""
    found = {}
    for row in table:
        names, text = quoted(row[0]), row['Default'].replace('`', '')
        texts = text.split(', ')
        found |= dict(zip(names, texts if len(texts) == len(names) else [text] * len(names), strict=True))
    return found


def assert_same(texts, defaults):
    """Where the code has no plain default, the run works one out, and the page says how in words."""
    assert sorted(texts) == sorted(defaults)
    for name, default in defaults.items():
        if isinstance(default, bool | int | float | str):
            assert ast.literal_eval(texts[name]) == default, name
        elif default is inspect.Parameter.empty:
            assert texts[name] == 'required', name


def built_in(table):
    """Without torch's classes, and those of other tests."""
    table.import_from_location()
    return {name: cls for name, cls in table.module_dict.items() if cls.__module__.startswith('imoe.')}


def first_column(text):
    return [name for row in rows(text) for name in quoted(row[0])]


@pytest.mark.parametrize(
    ('page', 'heading', 'schema'),
    [
        ('config.md', 'Top-level keys', Settings),
        ('built-in-hooks.md', '`optimizer_config`', hooks.OptimizerHook),
        ('built-in-hooks.md', '`grad_clip`', GradClip),
        ('mixed-precision.md', '`fp16` and `bf16`', LossScaler),
        ('built-in-hooks.md', '`log_config`', LogSettings),
        ('built-in-hooks.md', '`checkpoint_config`', hooks.CheckpointHook),
        ('cluster.md', '`dist_params`', DistSettings),
        ('parallelism.md', 'Layouts', Layout),
    ],
)
def test_config_keys(page, heading, schema):
    assert_same(documented(rows(section(page, heading))), defaults_of(schema))


@pytest.mark.parametrize('key', SECTIONS)
def test_data_sections(key):
    table = [
        row for row in rows(section('config.md', 'Data sections')) if row['In'] == 'all' or key in row['In']
    ]
    assert_same(documented(table), defaults_of(SECTIONS[key][0]))


@pytest.mark.parametrize('key', SECTIONS)
def test_data_sections_with_tasks(key):
    _, whole, task = SECTIONS[key]
    table = [row for row in rows(section('multi-task.md', 'Keys')) if row['In'] == 'all' or key in row['In']]
    assert_same(documented(row for row in table if 'Key of a section' in row), defaults_of(whole))
    assert_same(documented(row for row in table if 'Key of a task' in row), defaults_of(task))


def test_hooks_for_custom_hooks():
    table = rows(section('built-in-hooks.md', 'Hooks for `custom_hooks`'))
    shown = {quoted(row[0])[0]: [text.partition('=') for text in quoted(row['Arguments'])] for row in table}
    assert {
        hook: {
            name: ast.literal_eval(value) if value else inspect.Parameter.empty for name, _, value in texts
        }
        for hook, texts in shown.items()
    } == {name: defaults_of(cls) for name, cls in built_in(registry.HOOKS).items()}


def test_hooks_that_keys_switch_on():
    classes = {
        name for name, value in vars(hooks).items() if inspect.isclass(value) and issubclass(value, Hook)
    }
    others = classes - built_in(registry.HOOKS).keys() - {'LoggerHook'}  # That one is a base class.
    assert set(first_column(section('built-in-hooks.md', 'Hooks that config keys switch on'))) == others


def test_stages():
    assert set(first_column(section('hooks.md', 'Stages'))) == {'prepare', *STAGES}


def test_registered_types():
    table = {quoted(row[0])[0]: set(quoted(row['Built in'])) for row in rows(section('config.md', 'Types'))}
    assert sorted(table) == sorted(registry.__all__)
    for name in table.keys() - {'HOOKS', 'OPTIMIZERS', 'LR_SCHEDULERS'}:  # Those have pages of their own.
        assert table[name] == built_in(getattr(registry, name)).keys(), name


@pytest.mark.parametrize(
    ('table', 'heading', 'apart'),
    [
        (registry.OPTIMIZERS, 'Others', {'Muon'}),
        (registry.LR_SCHEDULERS, 'LR schedulers', {'LinearLR', 'ParamSchedulers', 'ReduceOnPlateauSchedule'}),
    ],
    ids=['optimizers', 'policies'],
)
def test_optimizers_and_policies(table, heading, apart):
    assert all(map(table.get, apart))  # One is registered only when it is looked up.
    assert {*first_column(section('solver.md', heading)), *apart} == built_in(table).keys()
    assert all(name in read('solver.md') for name in apart)


@pytest.fixture
def commands(monkeypatch):
    """The parser of each command, caught as ``main`` is about to parse."""

    def stop(parser, *args, **kwargs):
        raise SystemExit(parser)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as caught:
        patch.setattr(argparse.ArgumentParser, 'parse_known_args', stop)
        main([])
    return next(a.choices for a in caught.value.code._actions if isinstance(a, argparse._SubParsersAction))


def test_commands_and_flags(commands):
    headings = {
        name: heading for heading, name in re.findall(r'## (`imoe (\S+?)[ `].*)', read('commands.md'))
    }
    assert sorted(headings) == sorted(commands)
    for name, parser in commands.items():
        text = section('commands.md', headings[name])
        defaults = {flag: a.default for a in parser._actions if a.dest != 'help' for flag in a.option_strings}
        assert {code.split()[0] for code in quoted(text) if code.startswith('-')} == defaults.keys(), name
        for row in rows(text):
            default = defaults.get(''.join(quoted(row[0])[:1]).partition(' ')[0])
            if default and str(default).strip():
                assert row['Default'].strip('`') == str(default), row


def test_no_page_shows_a_command_or_flag_that_does_not_exist(commands):
    for page in (ROOT / 'README.md', *DOCS.rglob('*.md')):
        text = read(page).replace('\\\n', '')
        code = [*quoted(prose(text)), *re.findall(r'^```(?:bash|console)\n(.*?)^```', text, re.S | re.M)]
        for name, rest in re.findall(r'^(?:\$ )?imoe ([a-z][\w-]*)([^#|\n]*)', '\n'.join(code), re.MULTILINE):
            assert name in commands, f'{page}: imoe {name}'
            parsers = [commands[each] for each in ((name, 'train', 'test') if name == 'launch' else (name,))]
            flags = {flag for parser in parsers for flag in parser._option_string_actions}
            assert set(re.findall(r' (--[\w-]+)', rest)) <= flags, f'{page}: imoe {name}{rest}'


def test_design_names_every_part_of_the_package():
    parts = {
        path.stem for path in (ROOT / 'imoe').iterdir() if path.suffix == '.py' or any(path.glob('*.py'))
    }
    assert set(first_column(section('design.md', 'Layers'))) == {p for p in parts if not p.startswith('_')}
