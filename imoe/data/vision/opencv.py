"""OpenCV and mmcv, imported only where pictures are read."""

import functools
import importlib
from types import ModuleType

from imoe.errors import UserError


@functools.cache
def import_mmcv() -> ModuleType:
    """mmcv, with OpenCV held to one thread: workers supply the parallelism, and a pool is lost in a fork."""
    try:
        importlib.import_module('cv2').setNumThreads(0)
        return importlib.import_module('mmcv')
    except ImportError as error:
        raise UserError(
            f'Images and videos need OpenCV and mmcv-lite, which do not load: {error}. On a machine without '
            'libGL, take the headless build of OpenCV: pip uninstall --yes opencv-python '
            'opencv-python-headless && pip install opencv-python-headless'
        ) from None
