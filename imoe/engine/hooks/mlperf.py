"""The log lines of MLPerf Training's mixture-of-experts benchmark."""

import json
import time
from typing import Any

from imoe.engine.hook import Hook
from imoe.engine.log_file import LogFile
from imoe.engine.runner import Runner
from imoe.protocols import HasTarget, ignores_weights, offers
from imoe.registry import HOOKS

_EVENT_TYPES = {'start': 'INTERVAL_START', 'stop': 'INTERVAL_END'}


@HOOKS.register_module()
class MLPerfLoggerHook(Hook):
    """Writes ``:::MLLOG`` lines to ``mlperf_compliance.log`` and to the run's log.

    The run is a ``success`` if an ``EarlyStoppingHook`` reaches its target, a ``fail`` if the iterations run
    out, and otherwise ``aborted``. ``samples_count`` counts token positions for text, else samples. The
    arguments are logged as ``submission_benchmark`` and so on.
    """

    priority = 'LOW'  # After early stopping has seen the evaluation.
    watched = False

    def __init__(
        self,
        benchmark: str = 'mixtral_8x22b',
        division: str = 'closed',
        org: str = 'unknown',
        platform: str = 'unknown',
        status: str = 'onprem',
    ) -> None:
        self._submission = dict(
            benchmark=benchmark, division=division, org=org, platform=platform, status=status
        )
        self._loss: float | None = None
        self._started = False

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        self._training, self._validation = runner.single_datasets(self)
        self._file = LogFile(runner.work_dir / 'mlperf_compliance.log')

    def before_train(self, runner: Runner) -> None:
        if runner.rank == 0 and not runner.iter:
            self._file.rewind(0)
        sample = self._training[0]
        is_text = isinstance(sample, dict) and 'input_ids' in sample
        self._row_length = len(sample['input_ids']) if is_text else 1
        self._log(runner, 'cache_clear', True)
        self._log(runner, 'init_start')
        for key, value in self._settings(runner).items():
            self._log(runner, key, value)
        self._log(runner, 'init_stop')
        self._log(runner, 'run_start')
        self._log(runner, 'block_start', counted=True)
        self._started = True

    def after_val(self, runner: Runner) -> None:
        if runner.iter:
            self._loss = runner.val_metrics['loss']
            self._log(runner, 'train_loss', runner.metrics.get('loss'), counted=True)
            self._log(runner, 'block_stop', counted=True)
            self._log(runner, 'eval_accuracy', self._loss, counted=True)
            if not runner.should_stop() and runner.iter < runner.total_iters:
                self._log(runner, 'block_start', counted=True)

    def after_train(self, runner: Runner) -> None:
        if any(offers(hook, HasTarget) and hook.reached_target for hook in runner.hooks):
            status = 'success'
        else:
            status = 'fail' if runner.iter >= runner.total_iters else 'aborted'
        if self._started:
            self._log(runner, 'run_stop', self._loss, counted=True, status=status)

    def state_dict(self) -> dict[str, Any]:
        return {'loss': self._loss}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loss = state['loss']

    def _settings(self, runner: Runner) -> dict[str, Any]:
        optimizer = runner.optimizer.defaults
        policy = runner.cfg.get('lr_config') or {}
        clip = (runner.cfg.get('optimizer_config') or {}).get('grad_clip') or {}
        warmup = policy.get('warmup_ratio') or (policy.get('warmup_steps') or 0) / runner.total_iters
        return {
            **{f'submission_{name}': value for name, value in self._submission.items()},
            'global_batch_size': runner.loader.global_batch_size,
            'train_samples': len(self._training) * self._row_length,
            'eval_samples': 0 if self._validation is None else len(self._validation) * self._row_length,
            'seed': runner.seed,
            'opt_learning_rate_warmup_factor': warmup,
            'opt_learning_rate_training_steps': runner.total_iters,
            'opt_adamw_weight_decay': optimizer.get('weight_decay'),
            'opt_gradient_clip_norm': clip.get('max_norm') or clip.get('max_grad_l2_norm'),
            'opt_base_learning_rate': optimizer.get('lr'),
            'gradient_accumulation_steps': runner.loader.accumulation,
        }

    def _log(
        self, runner: Runner, key: str, value: Any = None, counted: bool = False, **metadata: Any
    ) -> None:
        if runner.rank:
            return
        if counted:
            metadata['samples_count'] = runner.position * self._row_length
        kind = _EVENT_TYPES.get(key.rpartition('_')[2], 'POINT_IN_TIME')
        event = dict(namespace='', time_ms=int(time.time() * 1000), event_type=kind, key=key, value=value)
        line = ':::MLLOG ' + json.dumps(event | {'metadata': metadata})
        self._file.append(line)
        runner.logger.info(line)
