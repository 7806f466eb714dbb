"""The built-in hooks. Those in ``HOOKS`` go in ``custom_hooks``; config keys switch on the others."""

from imoe.engine.hooks.checkpoint import CheckpointHook
from imoe.engine.hooks.confusion import ConfusionHook
from imoe.engine.hooks.early_stopping import EarlyStoppingHook
from imoe.engine.hooks.ema import EMAHook
from imoe.engine.hooks.evaluation import EvalHook, InitialEvalHook
from imoe.engine.hooks.expert_bias import ExpertBiasHook
from imoe.engine.hooks.expert_use import ExpertUseHook
from imoe.engine.hooks.freeze import FreezeHook
from imoe.engine.hooks.health import HealthHook
from imoe.engine.hooks.json_logger import JSONLoggerHook
from imoe.engine.hooks.lm_eval import LMEvalHook
from imoe.engine.hooks.logger import LoggerHook
from imoe.engine.hooks.lr_updater import LrUpdaterHook
from imoe.engine.hooks.mfu import MFUHook
from imoe.engine.hooks.mlperf import MLPerfLoggerHook
from imoe.engine.hooks.optimizer import Fp16OptimizerHook, OptimizerHook
from imoe.engine.hooks.pictures import PictureHook
from imoe.engine.hooks.pipeline import SwitchPipelineHook
from imoe.engine.hooks.profiler import ProfilerHook
from imoe.engine.hooks.task_means import TaskMeansHook
from imoe.engine.hooks.teacher import TeacherHook
from imoe.engine.hooks.tensorboard_logger import TensorboardLoggerHook
from imoe.engine.hooks.text_logger import TextLoggerHook
from imoe.engine.hooks.timer import TimerHook
from imoe.engine.hooks.trackers import MLflowLoggerHook, WandbLoggerHook

__all__ = [
    'CheckpointHook',
    'ConfusionHook',
    'EMAHook',
    'EarlyStoppingHook',
    'EvalHook',
    'ExpertBiasHook',
    'ExpertUseHook',
    'Fp16OptimizerHook',
    'FreezeHook',
    'HealthHook',
    'InitialEvalHook',
    'JSONLoggerHook',
    'LMEvalHook',
    'LoggerHook',
    'LrUpdaterHook',
    'MFUHook',
    'MLPerfLoggerHook',
    'MLflowLoggerHook',
    'OptimizerHook',
    'PictureHook',
    'ProfilerHook',
    'SwitchPipelineHook',
    'TaskMeansHook',
    'TeacherHook',
    'TensorboardLoggerHook',
    'TextLoggerHook',
    'TimerHook',
    'WandbLoggerHook',
]
