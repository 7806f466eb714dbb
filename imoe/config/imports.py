"""``custom_imports``: the user's modules, whose import fills the registries."""

import importlib
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from imoe.arguments import check_arguments
from imoe.errors import ConfigError, UserError
from imoe.logs import logger

_kept: set[str] = set()  # The folders that stay on the path because a config imported from them.


def import_modules(
    imports: str | list[str], allow_failed_imports: bool = False, paths: Sequence[str] = ()
) -> None:
    """Import ``imports``, looking in the folders ``paths`` first."""
    # The folders stay on the path: spawned loader workers import the modules again.
    sys.path[:0] = [path for path in paths if path not in sys.path]
    importlib.invalidate_caches()
    for name in [imports] if isinstance(imports, str) else imports:
        if not name or name[0] == '.':
            raise ConfigError('imports', f'found {name!r}, expected a full name such as my_project.hooks.')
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
    for top in filter(None, (name.split('.')[0] for name in names)):
        holders = [
            f for f in (*paths, *folders) if (f / f'{top}.py').is_file() or any((f / top).glob('**/*.py'))
        ]
        paths += holders[:1]
    return {**section, 'paths': [*map(str, dict.fromkeys(paths))]} if paths else dict(section)


@contextmanager
def searching(folders: Sequence[Path]) -> Iterator[None]:
    """Let a config's own ``import`` lines find modules that lie beside it."""
    added = [folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path]
    sys.path += added
    known = set(sys.modules)
    try:
        yield
    finally:
        files = [getattr(sys.modules[name], '__file__', None) or '' for name in set(sys.modules) - known]
        for folder in added:
            if any(Path(file).is_relative_to(folder) for file in files):
                _kept.add(folder)
            else:
                sys.path.remove(folder)


def private_folder(module: str) -> str | None:
    """The folder of ``module``, if a config found it there and Python by itself would not."""
    file = Path(getattr(sys.modules[module], '__file__', None) or '')
    depth = module.count('.') + (file.stem == '__init__')
    folders = [str(folder) for folder in file.parents][depth : depth + 1]
    return next((folder for folder in folders if folder in _kept), None)


def _describe(name: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and f'{name}.'.startswith(f'{error.name}.'):
        return (
            f'no module named {name!r} is installed, in the current folder or beside a config. '
            'Give a module name, such as my_project.hooks, not a file name.'
        )
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = '' if isinstance(error, SyntaxError) else f' at {frame.filename}, line {frame.lineno}'
    return f'importing {name!r} failed{place}: {type(error).__name__}: {error}'
