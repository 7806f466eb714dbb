"""The pictures that ``PictureHook`` drew, small enough to embed."""

import base64
import io
import re
from pathlib import Path

from PIL import Image

_WIDEST, _MOST_PNG_BYTES = 1200, 150_000


def pictures_of(work_dir: Path) -> list[tuple[int, str]]:
    """The last, a middle and the first, each with its iteration. One that is half written is passed over."""
    files = {
        int(found[1]): file
        for file in work_dir.glob('pictures/iter_*.png')
        if (found := re.fullmatch(r'iter_([0-9]+)', file.stem))
    }
    order = sorted(files, reverse=True)
    urls = {}
    for start in (0, len(order) // 2, len(order) - 1):
        for iteration in order[start:]:
            if url := _embedded(files[iteration]):
                urls[iteration] = url
                break
    return list(urls.items())


def data_url(image: Image.Image, kind: str) -> str:
    file = io.BytesIO()
    image.save(file, kind, quality=88)
    return f'data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}'


def _embedded(file: Path) -> str | None:
    try:
        with Image.open(file, formats=['png']) as stored:
            image = stored.convert('RGB')
    except (OSError, SyntaxError, Image.DecompressionBombError):  # Pillow calls a broken PNG a syntax error.
        return None
    image.thumbnail((_WIDEST, _WIDEST))
    url = data_url(image, 'png')
    return url if len(url) <= _MOST_PNG_BYTES else data_url(image, 'jpeg')
