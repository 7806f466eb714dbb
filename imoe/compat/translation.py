"""From a foreign file to a native config: recognise, compose, translate, and account for every key."""

import importlib
import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from imoe.compat.bases import python_literal, with_bases
from imoe.compat.groups import main_file_of, with_groups
from imoe.compat.mmengine.reading import Variables, is_mmengine, read_variables
from imoe.compat.overrides import apply_set, parse_sets
from imoe.compat.reader import Document, Repeated, read_yaml
from imoe.compat.report import Entry, Reference, Report
from imoe.compat.table import Format, Keys
from imoe.compat.tree import KeyIndex, map_leaves, overlap
from imoe.config.sources import read_source
from imoe.errors import ConfigError, UserError

_PACKAGES = ('uni_perceiver', 'mindformers', 'mlperf', 'fairseq')
_MOST_LISTED = 100  # Refused keys in one message.


class Translation(NamedTuple):
    """A native config of plain data, the report on its keys, and the name of the file's format."""

    config: dict[str, Any]
    report: Report
    format: str


class Composed(NamedTuple):
    """A file as its translator is given it.

    Attributes:
        references: What each interpolation names.
        overridden: The keys that the command line gives.
    """

    format: Format
    values: dict[str, Any]
    warnings: list[str]
    references: list[Reference]
    overridden: list[str]


def translate_file(path: str | os.PathLike, sets: Sequence[str] = (), world_size: int = 1) -> Translation:
    """Translate a config of MMEngine, Uni-Perceiver, MindFormers, MLPerf's MoE benchmark or fairseq.

    Args:
        path: The main file. Its bases and groups are found from there.
        sets: ``KEY=VALUE`` overrides of a YAML file's own keys, as ``--set`` takes them.
        world_size: The processes that will run it, for a file whose batch size depends on them.
    """
    return translate(compose(Path(path).expanduser(), sets, world_size), world_size, str(path))


def refuse_sets(path: str | os.PathLike, sets: Sequence[str]) -> None:
    if sets:
        raise UserError(f'--set is for YAML files. For a Python config such as {path}, use --cfg-options.')


def compose_variables(variables: Variables, overrides: Mapping[str, Any]) -> Composed:
    """An MMEngine config, with those of ``overrides`` that are MMEngine's keys."""
    from imoe.compat.mmengine.translation import own_overrides, prepare  # It needs torch.

    own = own_overrides(variables, overrides)
    return Composed(*prepare(variables, own), references=[], overridden=list(own))


def compose(path: Path, sets: Sequence[str], world_size: int) -> Composed:
    if path.suffix != '.py':
        return _compose_yaml(path, sets, world_size)
    refuse_sets(path, sets)
    source = read_source(path)
    if not is_mmengine(source):
        raise UserError(f"{path}: is not an MMEngine config, and imoe's own need no translation.")
    return compose_variables(read_variables(source), {})


def _compose_yaml(path: Path, sets: Sequence[str], world_size: int) -> Composed:
    overrides = parse_sets([sets] if isinstance(sets, str) else sets)
    found = _recognize(path)
    document, groups = _merge(path, found.include_key, overrides)
    if found.include_key == '_BASE_' and 'TASKS' not in document.values:
        raise UserError(f'{path}: is a base file, without TASKS. Give a config that names it in _BASE_.')
    overrides = {key: value for key, value in overrides.items() if key not in groups}
    replaced = [apply_set(document, key, value, found.table) for key, value in overrides.items()]
    values = _resolve_duplicates(document, Keys({}, found.table))
    references: list[Reference] = []
    if found.include_key == '_BASE_':
        values = map_leaves(values, lambda _, value: python_literal(value))
    elif found.include_key == 'defaults':
        from imoe.compat.interpolation import resolve  # OmegaConf takes a while to import.

        values, references = resolve(values, world_size)
        # A key of the user's own does not become a mistake because --set has replaced the reference to it.
        references += [Reference(key, by='--set') for key in re.findall(r'\$\{([\w.]+)\}', repr(replaced))]
    return Composed(found, values, document.warnings, references, [key.lstrip('+') for key in overrides])


def translate(composed: Composed, world_size: int, name: str) -> Translation:
    keys = Keys(composed.values, composed.format.table)
    keys.report.warnings += dict.fromkeys(composed.warnings)
    try:
        config = composed.format.translate(keys, world_size)
    except ConfigError as error:
        # A key may be missing, or have its default, only because it is misspelt.
        unknown = _account(keys, composed).having('unknown')
        section, dot, _ = error.key.partition('.')
        if error.problem == 'is required.' and dot and section not in keys and not unknown:
            problem = f'is required, but {name} has no {section}. If it is a base file, give the main one.'
            raise ConfigError(error.key, problem) from None
        if error.key in keys or not unknown:
            raise
        raise ConfigError(error.key, '\n'.join([f'{error.problem} Also:', *_lines(unknown)])) from None
    report = _account(keys, composed)
    if refused := report.having('unknown', 'unsupported'):
        lines = [f'imoe cannot run this {composed.format.name} config:', *_lines(refused)]
        raise ConfigError(name, '\n'.join(lines))
    for key in composed.overridden:
        entries = [entry for entry in report.entries if overlap(entry.key, key)]
        if [entry.value for entry in entries] in ([None], [[]]) and not keys.never_matters(key):
            continue  # It has switched a section off.
        if entries and all(entry.status == 'without effect' for entry in entries):
            reason = entries[0].detail.rstrip('.')
            report.warnings.append(f'{composed.format.option} {key} has no effect: {reason}.')
    return Translation(config, report, composed.format.name)


def _formats() -> list[Format]:
    """Imported late: they need torch, and a native config or a broken file is dealt with sooner."""
    return [importlib.import_module(f'imoe.compat.{name}.translation').FORMAT for name in _PACKAGES]


def _recognize(path: Path) -> Format:
    raw = read_yaml(path).values
    for known in _formats():
        if known.recognizes(_last_values(raw)):
            return known
    for known in _formats():  # A short file may show its format only in its bases.
        key = known.include_key
        if key in raw and known.recognizes(_last_values(_merge(path, key, {})[0].values)):
            return known
    _resolve_duplicates(Document(raw), Keys({}, {}))
    if main := main_file_of(path):
        choice = f'{path.resolve().parent.name}={path.stem}'
        raise UserError(f'{path}: is a group file, not a whole config. Give {main} with --set {choice}.')
    found = f'Its keys are {", ".join(raw):.100}.' if raw else 'It is empty.'
    raise UserError(
        f'{path}: is not a whole config in a format that imoe knows '
        f'({", ".join(known.name for known in _formats())}). {found} If it is a base or group '
        "file, give the config that names it. imoe's own configs are Python files."
    )


def _merge(path: Path, key: str, overrides: Mapping[str, Any]) -> tuple[Document, set[str]]:
    return with_groups(path, overrides) if key == 'defaults' else (with_bases(path, key), set())


def _last_values(values: dict[str, Any]) -> dict[str, Any]:
    return map_leaves(values, lambda _, value: value.value if isinstance(value, Repeated) else value)


def _resolve_duplicates(document: Document, keys: Keys) -> dict[str, Any]:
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
    entries = report.entries
    positions = KeyIndex((entry.key, index) for index, entry in enumerate(entries))
    for reference in composed.references:
        for index in positions.overlapping(reference.key):
            if entries[index].status == 'unknown':
                detail = 'no key with an effect mentions it'
                entries[index] = entries[index]._replace(status='without effect', detail=detail)
    # Follow the references breadth-first from the mapped keys, so that the most direct use is reported.
    made_by = KeyIndex((reference.by, reference) for reference in composed.references)
    queue = deque((entry.key, f'{entry.detail}, through {entry.key}') for entry in report.having('mapped'))
    unvisited = set(composed.references)
    while queue:
        key, detail = queue.popleft()
        for reference in made_by.overlapping(key):
            if reference not in unvisited:
                continue
            unvisited.remove(reference)
            queue.append((reference.key, detail))
            for index in positions.overlapping(reference.key):
                if entries[index].status == 'without effect':
                    entries[index] = entries[index]._replace(status='mapped', detail=detail)
    return report


def _lines(entries: Sequence[Entry]) -> list[str]:
    lines = []
    for entry in entries[:_MOST_LISTED]:
        if entry.status == 'unknown':
            lines.append(f'  {entry.key}: unknown key. {entry.detail}')
        else:
            lines.append(f'  {entry.key}: {entry.value!r:.80} is not supported: {entry.detail.rstrip(".")}.')
    if len(entries) > _MOST_LISTED:
        lines.append(f'  and {len(entries) - _MOST_LISTED:,} more.')
    return lines
