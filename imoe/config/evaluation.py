"""Run a config file and its bases, with MMEngine's ``{{...}}`` placeholders.

MMEngine's own reader cannot be extended. Its merge fails where a dict replaces None, it cannot parse a file
that starts with a byte-order mark, and it knows ``package::`` only for OpenMMLab's packages. It reads
only those of MMEngine's configs that have such a base, or ``read_base()``.
"""

import ast
import importlib.util
import os
import tempfile
import traceback
from types import FunctionType, ModuleType
from typing import Any

import mmengine.config.config as reader
from mmengine.config import Config, ConfigDict
from mmengine.config.lazy import LazyAttr, LazyObject
from mmengine.config.utils import MODULE2PACKAGE, RemoveAssignFromAST

from imoe.config.merging import TypeChange, merge
from imoe.config.nesting import check_nesting
from imoe.config.sources import Source
from imoe.errors import UserError


def evaluate(source: Source, changes: list[TypeChange]) -> dict[str, Any]:
    """The variables of a file, merged into those of its bases. It adds to ``changes``."""
    try:
        if any(file.mmengine_form for file in source.lineage()):
            return _read_with_mmengine(source)
        return _evaluate(source, changes)
    except UserError:
        raise
    except Exception as error:
        paths = {os.path.abspath(file.path) for file in source.lineage()}
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in paths]
        place = f'{frames[-1].filename}, line {frames[-1].lineno}' if frames else source.path
        raise UserError(f'{place}: {_describe(error, source)}') from None


def _evaluate(source: Source, changes: list[TypeChange]) -> dict[str, Any]:
    inherited = ConfigDict()
    for base in source.bases:
        values = _evaluate(base, changes)
        if repeated := inherited.keys() & values.keys():
            raise KeyError(f'Duplicate key is not allowed among bases. Duplicate keys: {repeated}')
        inherited.update(ConfigDict(values))

    path = os.path.abspath(source.path)
    text, references = _fill_placeholders(path)
    tree = RemoveAssignFromAST('_base_').visit(ast.parse(text))
    variables: dict[str, Any] = {'_base_': inherited}
    exec(compile(tree, path, 'exec'), variables)
    own = {name: value for name, value in variables.items() if _is_setting(name, value)}
    # What follows copies every list and dict, helper variables too, once for each place that it has.
    check_nesting({name: value for name, value in own.items() if isinstance(value, dict | list | tuple)})
    return merge(Config._substitute_base_vars(own, references, inherited), inherited, changes)


def _read_with_mmengine(source: Source) -> dict[str, Any]:
    # These two need pkg_resources, which setuptools no longer has, so they are replaced meanwhile.
    originals = reader.is_installed, reader.get_installed_path
    reader.is_installed = reader.get_installed_path = _package_folder
    try:
        config = Config.fromfile(os.path.abspath(source.path), import_custom_modules=False)
    finally:
        reader.is_installed, reader.get_installed_path = originals
    values = {name: config[name] for name in config.to_dict()}  # That leaves out the imported names.
    return {name: _imported(value) for name, value in values.items() if _is_setting(name, value)}


def _package_folder(name: str) -> str:
    """Where a package is installed. ``name`` may be its name for pip, such as mmsegmentation for mmseg."""
    module = {package: module for module, package in MODULE2PACKAGE.items()}.get(name, name)
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f'a base lies in the package {name}, which is not installed.')
    return os.path.dirname(spec.origin)


def _imported(value: Any) -> Any:
    """Plain dicts, with the classes themselves in the place of MMEngine's lazy imports."""
    if isinstance(value, dict):
        return {name: _imported(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_imported, value))
    return value.build() if isinstance(value, LazyObject | LazyAttr) else value


def _fill_placeholders(path: str) -> tuple[str, dict[str, str]]:
    """The file's text, and for each string that stands for a ``{{_base_.key}}`` in it, that key."""
    with tempfile.NamedTemporaryFile('r', encoding='utf-8-sig') as staged:
        Config._substitute_predefined_vars(path, staged.name)
        Config._substitute_env_variables(staged.name, staged.name)
        references = Config._pre_substitute_base_vars(staged.name, staged.name)
        return staged.read(), references


def _is_setting(name: str, value: Any) -> bool:
    return name != '_base_' and not name.startswith('__') and not isinstance(value, FunctionType | ModuleType)


def _describe(error: Exception, source: Source) -> str:
    text = error.args[0] if isinstance(error, KeyError) and ' ' in str(error) else error
    inherited = {name for file in source.lineage()[:-1] for name in file.assigned}
    if isinstance(error, NameError) and error.name in inherited:
        text = f'{error}. A value of a base file is written _base_.{error.name}.'
    return f'{type(error).__name__}: {text}'
