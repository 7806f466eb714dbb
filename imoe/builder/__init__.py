"""From a whole config to a run. No code below this package sees more of a config than its own section."""

from imoe.builder.checking import check_config
from imoe.builder.evaluation import evaluate_checkpoint
from imoe.builder.trained import load_model
from imoe.builder.training import build_runner

__all__ = ['build_runner', 'check_config', 'evaluate_checkpoint', 'load_model']
