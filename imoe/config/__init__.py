"""Reading, checking and writing Python-dict configs. Nothing here imports torch."""

from mmengine.config import Config

from imoe.config.dump import dump_config
from imoe.config.loading import load_config

__all__ = ['Config', 'dump_config', 'load_config']
