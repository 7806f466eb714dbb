"""``custom_imports``: the user's modules, whose import fills the registries."""

import importlib
import logging
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from imoe.arguments import check_arguments
from imoe.errors import ConfigError, UserError

logger = logging.getLogger('imoe')


def import_modules(
    imports: str | list[str], allow_failed_imports: bool = False, paths: Sequence[str] = ()
) -> None:
    """Import ``imports``, looking in the folders ``paths`` first."""
    # The folders stay on the path: spawned loader workers import the modules again.
    sys.path[:0] = [path for path in paths if path not in sys.path]
    importlib.invalidate_caches()
    for name in [imports] if isinstance(imports, str) else imports:
        try:
            importlib.import_module(name)
        except UserError:
            raise
        except Exception as error:
            if not (allow_failed_imports and isinstance(error, ImportError)):
                raise ConfigError('imports', _describe(name, error)) from None
            logger.warning(f'custom_imports: {_describe(name, error)}')


def locate_imports(section: Mapping[str, Any], folders: Sequence[Path]) -> dict[str, Any]:
    """``section`` with those ``folders`` that hold its modules added to ``paths``.

    The config that a run saves lies in another folder, and finds the modules this way.
    """
    check_arguments(import_modules, section, 'custom_imports')
    names = [section['imports']] if isinstance(section['imports'], str) else section['imports']
    paths = [Path(path).resolve() for path in section.get('paths', ())]
    for top in (name.split('.')[0] for name in names):
        holders = [
            f for f in (*paths, *folders) if (f / f'{top}.py').is_file() or any((f / top).glob('**/*.py'))
        ]
        paths += holders[:1]
    return {**section, 'paths': [*map(str, dict.fromkeys(paths))]} if paths else dict(section)


@contextmanager
def searching(folders: Sequence[Path]) -> Iterator[None]:
    """Let a config's own ``import`` lines find modules that lie beside it."""
    added = [str(folder) for folder in folders if str(folder) not in sys.path]
    sys.path += added
    known = set(sys.modules)
    try:
        yield
    finally:
        files = [getattr(sys.modules[name], '__file__', None) or '' for name in set(sys.modules) - known]
        for folder in added:
            if not any(file.startswith(folder) for file in files):
                sys.path.remove(folder)


def _describe(name: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and f'{name}.'.startswith(f'{error.name}.'):
        return (
            f'no module named {name!r} lies beside the config, in the current folder or on PYTHONPATH. '
            'Give a module name, such as my_project.hooks, not a file name.'
        )
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = '' if isinstance(error, SyntaxError) else f' at {frame.filename}, line {frame.lineno}'
    return f'importing {name!r} failed{place}: {type(error).__name__}: {error}'
