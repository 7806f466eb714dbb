"""The page of limits gives the values that the code enforces, and leaves none out."""

import pkgutil
import re

from tests.docs.pages import ROOT, read

UNITS = {'KiB': 2**10, 'MiB': 2**20, 'GiB': 2**30}
DEFINITION = re.compile(r'^(_?(?:MOST|MAX|DEEPEST|LONGEST|LARGEST)(?:_\w+)?) = ', re.MULTILINE)
REFUSING_NOTHING = {
    'builder.memory._MOST_COPIES',
    'compat.translation._MOST_LISTED',
    'data.text.cache._MAX_THREADS',
    'engine.prefetch._MOST_BYTES',
    'models.uni_perceiver.head.MAX_LOG_SCALE',
    'report.page._MOST_CHARTS',
    'report.run._MOST_COLUMNS',
}


def stated_limits():
    limits = {}
    for text, constant in re.findall(r'\| ([^|]+) \| `([\w.]+)` \|$', read('limits.md'), re.MULTILINE):
        number, _, unit = text.replace(',', '').partition(' ')
        limits[constant] = float(number) * (UNITS[unit] if unit else 1)
    return limits


def test_the_stated_values_are_the_constants():
    stated = stated_limits()
    assert stated == {name: float(pkgutil.resolve_name(f'imoe.{name}')) for name in stated}


def test_every_limit_is_stated():
    defined = set()
    for path in (ROOT / 'imoe').rglob('*.py'):
        module = '.'.join(path.relative_to(ROOT / 'imoe').with_suffix('').parts)
        defined |= {f'{module}.{name}' for name in DEFINITION.findall(path.read_text(encoding='utf-8'))}
    assert 'limits.MOST_LAYERS' in defined
    assert defined - REFUSING_NOTHING - stated_limits().keys() == set()
