"""The configs that come with imoe, by name: ``moe_lm/quickstart``, or ``imoe::moe_lm/quickstart.py``."""

import difflib
from pathlib import Path, PurePath

from imoe.errors import UserError

PREFIX = 'imoe::'
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has them inside the package, and a checkout beside it.
FOLDER = _PACKAGE / 'configs' if (_PACKAGE / 'configs').is_dir() else _PACKAGE.parent / 'configs'


def shipped_configs() -> dict[str, Path]:
    """The files by name, in order."""
    files = {path.relative_to(FOLDER).with_suffix('').as_posix(): path for path in FOLDER.rglob('*.py')}
    return dict(sorted(files.items()))


def bare_name(text: str) -> str:
    return text.removeprefix(PREFIX).removesuffix('.py')


def shipped_path(text: str, origin: str = '') -> Path:
    """The file that ``text`` names. ``origin`` says who named it, should there be none."""
    if path := shipped_configs().get(bare_name(text)):
        return path
    hint = suggest_shipped(bare_name(text), as_base=bool(origin)) or '`imoe configs` lists them.'
    raise UserError(f'{text}{origin}: no such shipped config. {hint}')


def suggest_shipped(path: str | PurePath, as_base: bool) -> str:
    """A sentence that offers the names that the end of ``path`` resembles, or nothing if none does."""
    parts = PurePath(bare_name(str(path)).lower()).parts

    def likeness(name: str) -> float:
        own = name.split('/')
        depth = min(len(own), len(parts))
        return difflib.SequenceMatcher(None, '/'.join(own[-depth:]), '/'.join(parts[-depth:])).ratio()

    scores = {name: likeness(name) for name in shipped_configs()}
    best = max([0.75, *scores.values()])
    names = [f'{PREFIX}{name}.py' if as_base else name for name, score in scores.items() if score == best]
    return f'Did you mean {" or ".join(map(repr, names))}?' if names else ''
