"""What each part of the package may import."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ORDER = [  # As in docs/design.md.
    {'errors', 'limits', 'protocols'},
    {'arguments', 'logs', 'memory', 'pickles', 'seeding', 'signals', 'storage', 'tensors'},
    {'registry', 'config'},
    {'ops'},
    {'layers'},
    {'data', 'solver', 'evaluation'},
    {'pretrained'},
    {'models'},
    {'parallel'},
    {'checkpoint', 'report'},
    {'engine'},
    {'builder', 'compat'},
    {'api'},
    {'cli', '__init__'},
]
LEVEL = {name: level for level, names in enumerate(ORDER) for name in names}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding='utf-8'))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f'{path} has a relative import'
            yield from (f'{node.module}.{alias.name}' for alias in node.names)


def python(code, *arguments):
    return subprocess.run([sys.executable, '-c', code, *arguments], cwd=ROOT, capture_output=True, text=True)


def test_each_package_imports_only_those_above_it():
    wrong = []
    for path in (ROOT / 'imoe').rglob('*.py'):
        own = path.relative_to(ROOT).with_suffix('').parts[1]
        for name in imported_names(path):
            top, other = [*name.split('.'), ''][:2]
            if top != 'imoe' or other in (own, '__version__'):
                continue
            if LEVEL[other] >= LEVEL[own] or (own, other) == ('parallel', 'models'):
                wrong.append(f'{path}: {name}')
    assert wrong == []


@pytest.mark.parametrize(
    ('command', 'status', 'output'),
    [
        ('--help', 0, 'generate'),
        ('train --help', 0, '--cfg-options'),
        ('train configs/moe_lm/quickstart.py --cfg-options resum=True', 2, "Did you mean 'resume_from'?"),
    ],
)
def test_help_and_a_top_level_typo_do_not_import_torch(command, status, output):
    code = """
import sys
from imoe.cli import main
try:
    sys.exit(main(sys.argv[1:]))
finally:
    assert 'torch' not in sys.modules
"""
    result = python(code, *command.split())
    assert result.returncode == status, result.stderr
    assert output in result.stdout + result.stderr


def test_the_core_needs_neither_opencv_nor_transformers():
    code = """
import sys
sys.modules.update(cv2=None, mmcv=None, transformers=None)
import imoe.builder, imoe.engine, imoe.layers
from imoe.cli import main
sys.exit(main(['train', 'configs/moe_lm/quickstart.py', '--dry-run']))
"""
    result = python(code)
    assert result.returncode == 0, result.stderr
