"""From a foreign file to a native config: recognise, compose, translate, and account for every key."""

import importlib
import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from imoe.compat.bases import python_literal, with_bases
from imoe.compat.context import Context
from imoe.compat.groups import main_file_of, with_groups
from imoe.compat.overrides import apply_set, parse_sets
from imoe.compat.reader import Document, Repeated, read_yaml
from imoe.compat.report import Entry, Mention, Report
from imoe.compat.table import Keys
from imoe.compat.tree import KeyIndex, map_leaves, overlap
from imoe.errors import ConfigError, UserError

# Each translator's package, and the key by which its files name other files.
_FORMATS = {
    'uni_perceiver': '_BASE_',
    'mindformers': 'base_config',
    'mlperf': 'defaults',
    'fairseq': 'defaults',
}
_MOST_LISTED = 100  # Refused keys in one message.


class Translation(NamedTuple):
    """A native config of plain data, the account of how it came about, and the name of the file's format."""

    config: dict[str, Any]
    report: Report
    format: str


class Composed(NamedTuple):
    """A file as its translator is given it.

    Attributes:
        mentions: What each interpolation names.
        overridden: The keys that ``--set`` gives.
    """

    translator: ModuleType
    values: dict[str, Any]
    warnings: list[str]
    mentions: list[Mention]
    overridden: list[str]


def translate_file(path: str | os.PathLike, sets: Sequence[str] = (), world_size: int = 1) -> Translation:
    """Translate a YAML config of Uni-Perceiver, MindFormers, MLPerf's MoE benchmark or fairseq.

    Args:
        path: The main file. Its bases and groups are found from there.
        sets: ``KEY=VALUE`` overrides in the file's own words, as ``--set`` takes them.
        world_size: The processes that will run it, for a file whose batch size depends on them.
    """
    context = Context(world_size, dict(os.environ))
    return translate(compose(Path(path).expanduser(), sets, context), context, str(path))


def compose(path: Path, sets: Sequence[str], context: Context) -> Composed:
    overrides = parse_sets([sets] if isinstance(sets, str) else sets)
    translator, through = _recognize(path)
    document, groups = _merge(path, through, overrides)
    if through == '_BASE_' and 'TASKS' not in document.values:
        raise UserError(f'{path}: is a base file, without TASKS. Give a config that names it in _BASE_.')
    overrides = {key: value for key, value in overrides.items() if key not in groups}
    replaced = [apply_set(document, key, value, translator.TABLE) for key, value in overrides.items()]
    values = _settle_repeats(document, Keys({}, translator.TABLE))
    mentions: list[Mention] = []
    if through == '_BASE_':
        values = map_leaves(values, lambda _, value: python_literal(value))
    elif through == 'defaults':
        from imoe.compat.interpolation import resolve  # OmegaConf takes a while to import.

        values, mentions = resolve(values, context)
        # A key of the user's own does not become a mistake because --set has replaced its mention.
        mentions += [Mention(key, by='--set') for key in re.findall(r'\$\{([\w.]+)\}', repr(replaced))]
    return Composed(translator, values, document.warnings, mentions, [key.lstrip('+') for key in overrides])


def translate(composed: Composed, context: Context, name: str) -> Translation:
    translator = composed.translator
    keys = Keys(composed.values, translator.TABLE)
    keys.report.warnings += dict.fromkeys(composed.warnings)
    try:
        config = translator.translate(keys, context)
    except ConfigError as error:
        # A key may be missing, or have its default, only because it is misspelt.
        strays = _account(keys, composed).having('unknown')
        section, dot, _ = error.key.partition('.')
        if error.problem == 'is required.' and dot and section not in keys and not strays:
            problem = f'is required, but {name} has no {section}. If it is a base file, give the main one.'
            raise ConfigError(error.key, problem) from None
        if error.key in keys or not strays:
            raise
        raise ConfigError(error.key, '\n'.join([f'{error.problem} Also:', *_lines(strays)])) from None
    report = _account(keys, composed)
    if refused := report.having('unknown', 'unsupported'):
        lines = [f'imoe cannot run this {translator.NAME} config:', *_lines(refused)]
        raise ConfigError(name, '\n'.join(lines))
    for key in composed.overridden:
        entries = [entry for entry in report.entries if overlap(entry.key, key)]
        if entries and all(entry.status == 'without effect' for entry in entries):
            report.warnings.append(f'--set {key} has no effect: {entries[0].detail.rstrip(".")}.')
    return Translation(config, report, translator.NAME)


def _translators() -> dict[ModuleType, str]:
    """Imported late: they need torch, and a native config or a broken file is dealt with sooner."""
    return {importlib.import_module(f'imoe.compat.{name}'): through for name, through in _FORMATS.items()}


def _recognize(path: Path) -> tuple[ModuleType, str]:
    raw, translators = read_yaml(path).values, _translators()
    for translator, through in translators.items():
        if translator.recognizes(_last_values(raw)):
            return translator, through
    for translator, through in translators.items():  # A short file may show its format only in its bases.
        if through in raw and translator.recognizes(_last_values(_merge(path, through, {})[0].values)):
            return translator, through
    _settle_repeats(Document(raw), Keys({}, {}))
    if main := main_file_of(path):
        choice = f'{path.resolve().parent.name}={path.stem}'
        raise UserError(f'{path}: is a group file, not a whole config. Give {main} with --set {choice}.')
    if 'MODEL' in raw:
        raise UserError(f'{path}: is a base file, without TASKS. Give a config that names it in _BASE_.')
    found = f'Its keys are {", ".join(raw):.100}.' if raw else 'It is empty.'
    raise UserError(
        f'{path}: is not a whole config in a format that imoe knows '
        f'({", ".join(translator.NAME for translator in translators)}). {found} If it is a base or group '
        "file, give the config that names it. imoe's own configs are Python files."
    )


def _merge(path: Path, through: str, overrides: Mapping[str, Any]) -> tuple[Document, set[str]]:
    return with_groups(path, overrides) if through == 'defaults' else (with_bases(path, through), set())


def _last_values(values: dict[str, Any]) -> dict[str, Any]:
    return map_leaves(values, lambda _, value: value.value if isinstance(value, Repeated) else value)


def _settle_repeats(document: Document, keys: Keys) -> dict[str, Any]:
    """Published files repeat keys. That is harmless only where no value of the key can have an effect."""

    def settle(key: str, value: Any) -> Any:
        if not isinstance(value, Repeated):
            return value
        if not keys.never_matters(key):
            raise UserError(f'{value.problem}. Keep one.')
        document.warnings.append(f'{value.problem}. Neither value has an effect.')
        return value.value

    return map_leaves(document.values, settle)


def _account(keys: Keys, composed: Composed) -> Report:
    """A key that an interpolation names has the effect of the key that names it, and is never unknown."""
    report = keys.account()
    mentioned = KeyIndex((mention.key, mention) for mention in composed.mentions)
    readers = _readers(composed.mentions, report.having('mapped'))
    read = KeyIndex((mention.key, (rank, entry)) for rank, (mention, entry) in enumerate(readers.items()))
    for index, entry in enumerate(report.entries):
        if entry.status not in ('unknown', 'without effect'):
            continue
        if found := read.overlapping(entry.key):
            _, reader = min(found)
            detail = f'{reader.detail}, through {reader.key}'
            report.entries[index] = entry._replace(status='mapped', detail=detail)
        elif entry.status == 'unknown' and mentioned.overlapping(entry.key):
            detail = 'no key with an effect mentions it'
            report.entries[index] = entry._replace(status='without effect', detail=detail)
    return report


def _readers(mentions: Sequence[Mention], mapped: Sequence[Entry]) -> dict[Mention, Entry]:
    """The mapped key that each mention feeds, directly or by way of others. The direct ones come first."""
    made_by = KeyIndex((mention.by, mention) for mention in mentions)
    readers: dict[Mention, Entry] = {}
    waiting = deque((entry.key, entry) for entry in mapped)
    while waiting:
        key, reader = waiting.popleft()
        for mention in made_by.overlapping(key):
            if mention not in readers:
                readers[mention] = reader
                waiting.append((mention.key, reader))
    return readers


def _lines(entries: Sequence[Entry]) -> list[str]:
    rest = [f'  and {len(entries) - _MOST_LISTED:,} more.'] if len(entries) > _MOST_LISTED else []
    return [*map(_line, entries[:_MOST_LISTED]), *rest]


def _line(entry: Entry) -> str:
    if entry.status == 'unknown':
        return f'  {entry.key}: unknown key. {entry.detail}'
    return f'  {entry.key}: {entry.value!r:.80} is not supported: {entry.detail.rstrip(".")}.'
