"""The arguments by which a command takes a config, and names its output."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from imoe.errors import ConfigError, RunError, UserError
from imoe.logs import logger

if TYPE_CHECKING:
    from imoe.cli.foreign import Foreign
    from imoe.config import Config


def add_config_arguments(
    parser: argparse.ArgumentParser,
    what: str = "a Python file, a name from `imoe configs`, or another project's config",
) -> None:
    parser.add_argument('config', metavar='CONFIG', help=what)
    pairs: dict[str, Any] = dict(nargs='+', action='extend', default=[], metavar='KEY=VALUE')
    parser.add_argument(
        '--set', **pairs, help="override a YAML file's own keys or groups, before it is translated"
    )
    parser.add_argument(
        '--cfg-options',
        **pairs,
        help='override config keys, such as optimizer.lr=1e-3 or "optimizer.betas=[0.9,0.99]"',
    )


def read_config(
    args: argparse.Namespace, world_size: int | None = None, **flags: Any
) -> tuple['Config', 'Foreign | None']:
    """The config with its overrides. A misspelt top-level key is refused before torch is imported."""
    from imoe.cli.foreign import Foreign
    from imoe.compat.loading import launched_processes, load_either
    from imoe.config.overrides import parse_override
    from imoe.config.settings import Settings

    overrides: dict[str, Any] = {}
    for key, value in map(parse_override, args.cfg_options):
        overrides.pop(key, None)  # A repeated key takes its later place, after any that replaces its parent.
        overrides[key] = value
    for key, value in flags.items():
        if value is not None:
            if overrides.get(key, value) != value:
                logger.warning(f'{key} is set twice. Its flag gives {value!r}, so --cfg-options is not used.')
            overrides[key] = value
    world_size = world_size or launched_processes()
    config, translation = load_either(args.config, overrides, args.set, world_size)
    foreign = translation and Foreign(translation, args.config, args.set, args.cfg_options, world_size)
    with naming_origins(foreign):
        Settings.of(config.to_dict())
    return config, foreign


def plan_config(args: argparse.Namespace, **flags: Any) -> tuple['Config', 'Foreign | None']:
    """As ``read_config``, for ``--world-size`` processes or else the fewest that the layout takes."""
    config, foreign = read_config(args, args.world_size, **flags)
    if foreign is None or args.world_size:
        return config, foreign
    from imoe.arguments import construct
    from imoe.parallel.layout import Layout

    with naming_origins(foreign):
        fewest = construct(Layout, config.get('parallel') or {}, 'parallel').fewest_ranks
    return read_config(args, fewest, **flags) if fewest > foreign.world_size else (config, foreign)


def write_output(path: Path, text: str) -> None:
    """Write the file that ``-o`` names."""
    from imoe.storage import atomic_write

    try:
        with atomic_write(path) as partial:
            partial.write_text(text, encoding='utf-8', errors='backslashreplace')
    except RunError as error:
        raise UserError(f'{error} Choose another file with -o.') from None


@contextmanager
def naming_origins(foreign: 'Foreign | None') -> Iterator[None]:
    """Let an error about a translated config name the keys of the file as well."""
    try:
        yield
    except ConfigError as error:
        if foreign is None:
            raise
        raise foreign.explain(error) from None
