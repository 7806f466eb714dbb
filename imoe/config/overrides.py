"""Read the ``KEY=VALUE`` words of ``--cfg-options``."""

import ast
import contextlib
from typing import Any

from imoe.config.nesting import TOO_DEEP, shortened
from imoe.config.sources import repeated_keys
from imoe.errors import ConfigError, UserError
from imoe.limits import DEEPEST_CONFIG


def parse_override(text: str) -> tuple[str, Any]:
    """Split ``KEY=VALUE``. The value is a Python literal, ``dict(...)``, a list with commas, or bare text."""
    key, equals, value = text.partition('=')
    if not equals or not all(key.strip().split('.')):
        raise UserError(f'--cfg-options: found {text!r}, expected KEY=VALUE, such as optimizer.lr=0.001.')
    try:
        return key.strip(), _parse_value(value.strip())
    except ConfigError as error:
        raise ConfigError(key, f'{error.key!r} {error.problem}') from None
    except (RecursionError, MemoryError):  # The latter is how Python's parser says the same.
        raise ConfigError(shortened(key.split('.')), TOO_DEEP) from None
    except (ValueError, SyntaxError, TypeError):
        problem = f'cannot read the value {value!r:.200}. Check its brackets and quotes.'
        raise ConfigError(key, problem) from None


_TWICE = 'is given twice in one dict. Keep one.'
_WORDS = {'true': True, 'false': False, 'none': None, 'null': None}


def _parse_value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    items = _split(text)
    if len(items) > 1:
        return [_parse_value(item) for item in items if item]
    if text[:1] + text[-1:] in ('[]', '()'):
        values = [_parse_value(item) for item in _split(text[1:-1]) if item]
        return values if text[0] == '[' else tuple(values)
    if text.startswith('dict('):
        pairs = [item.split('=', 1) for item in _split(text[5:-1]) if item]
        section = {}
        for name, value in pairs:
            if name.strip() in section:
                raise ConfigError(name.strip(), _TWICE)
            section[name.strip()] = _parse_value(value.strip())
        return section
    if text[:1] in ('{', '"', "'"):
        tree = ast.parse(text, mode='eval')
        for repeated in repeated_keys(tree):
            raise ConfigError(str(repeated.value), _TWICE)
        return ast.literal_eval(tree)
    if '_' not in text or text.replace('_', '').isdigit():
        for number in (int, float):
            with contextlib.suppress(ValueError):
                return number(text)
    return text


def _split(text: str) -> list[str]:
    """Cut at the commas that lie outside brackets and quotes."""
    items, start, depth, quote, escaped = [], 0, 0, '', False
    for index, char in enumerate(text):
        if quote:
            quote = '' if char == quote and not escaped else quote
            escaped = char == '\\' and not escaped
        elif char in '\'"' and text[:index].rstrip()[-1:] in '([{,=:':  # Not the apostrophe of a bare word.
            quote = char
        elif char in '([{)]}':
            depth += 1 if char in '([{' else -1
            if depth > DEEPEST_CONFIG:
                raise RecursionError
            if depth < 0:
                break
        elif char == ',' and not depth:
            items.append(text[start:index].strip())
            start = index + 1
    if depth or quote:
        raise ValueError(text)
    return [*items, text[start:].strip()]
