"""imoe: hook-based training of mixture-of-experts and multimodal transformers."""

import importlib
from typing import TYPE_CHECKING

__version__ = '0.1.0'
__all__ = ['Predictor', 'build_runner', 'load_model', 'train']

if TYPE_CHECKING:
    from imoe.api import Predictor, build_runner, load_model, train
else:  # They need torch, which `imoe --help` must not wait for.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
        return getattr(importlib.import_module('imoe.api'), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
