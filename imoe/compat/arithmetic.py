"""Evaluate arithmetic such as ``160/224`` without running any code."""

import ast
import operator
import warnings
from collections.abc import Callable

_LONGEST = 200
_LARGEST = 10**30
_OPERATORS: dict[type, Callable] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_NOT_ARITHMETIC = 'only numbers, brackets and + - * / // % ** are accepted'
_TOO_LARGE = f'a number in it exceeds {_LARGEST:.0e}'


def calculate(text: str) -> int | float:
    """What Python would give for ``text``. Raises ``ValueError``, with the reason, for all but arithmetic."""
    if len(text) > _LONGEST:
        raise ValueError(f'it is longer than {_LONGEST} characters')
    try:
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            tree = ast.parse(text.strip(), mode='eval')
    except (SyntaxError, ValueError, MemoryError):
        raise ValueError(_NOT_ARITHMETIC) from None
    try:
        return _evaluate(tree.body)
    except ZeroDivisionError:
        raise ValueError('it divides by zero') from None
    except OverflowError:
        raise ValueError(_TOO_LARGE) from None


def bounded(number: object) -> int | float:
    """``number``, if it is a real one of a size that is safe to go on with."""
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise ValueError(f'{number!r:.40} is not a real number')
    if not abs(number) <= _LARGEST:
        raise ValueError(_TOO_LARGE)
    return number


def _evaluate(node: ast.expr) -> int | float:
    if isinstance(node, ast.Constant):
        return bounded(node.value)
    if isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluate(node.operand))
    if not (isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS):
        raise ValueError(_NOT_ARITHMETIC)
    left, right = _evaluate(node.left), _evaluate(node.right)
    if isinstance(node.op, ast.Pow):
        float(left) ** right  # Overflows at once, where integers would fill the memory.
    return bounded(_OPERATORS[type(node.op)](left, right))
