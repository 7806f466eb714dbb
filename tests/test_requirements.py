"""pip must not be able to give a user a major version of a dependency that imoe has never run with."""

import ast
import re
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.test_imports import imported_names

ROOT = Path(__file__).parents[1]
# tools/check_install.sh tests tokenizers 1.x. gcsfs is numbered by year, as fsspec is.
NOT_IN_CONSTRAINTS = {'tokenizers': 1, 'gcsfs': 2026}


def requirements():
    nodes = ast.walk(ast.parse((ROOT / 'setup.py').read_text()))
    values = {node.arg: node.value for node in nodes if isinstance(node, ast.keyword)}
    lines = ast.literal_eval(values['install_requires'])
    for extra in ast.literal_eval(values['extras_require']).values():
        lines += extra
    lines += ast.literal_eval(re.findall(r'^requires = (.*)', (ROOT / 'pyproject.toml').read_text(), re.M)[0])
    return [(canonicalize_name(found.name), found.specifier) for found in map(Requirement, lines)]


def test_every_range_but_that_of_torch_ends_at_the_tested_major_version():
    pins = re.findall(r'^([\w.-]+)==([\w.]+)', (ROOT / 'constraints.txt').read_text(), re.M)
    tested = {canonicalize_name(name): Version(version).major for name, version in pins} | NOT_IN_CONSTRAINTS
    for name, accepted in requirements():
        assert accepted.contains(f'{tested[name] + 1}.0') == (name == 'torch'), name


def test_every_package_that_imoe_imports_is_a_requirement():
    required = {name for name, _ in requirements()}
    trees = (ast.parse(path.read_text()) for path in (ROOT / 'imoe').rglob('*.py'))
    imported = {name.split('.')[0] for tree in trees for name in imported_names(tree)}
    installed = packages_distributions()
    for module in imported & installed.keys() - {'imoe', *sys.stdlib_module_names}:
        assert required & set(map(canonicalize_name, installed[module])), module
