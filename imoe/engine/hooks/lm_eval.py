"""Benchmark scores during training."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from imoe.arguments import NonNegativeInt, PositiveInt, under_key
from imoe.engine.hook import Hook
from imoe.engine.hooks.logger import LoggerHook
from imoe.engine.runner import Runner
from imoe.errors import UserError
from imoe.protocols import ignores_weights
from imoe.registry import HOOKS


@HOOKS.register_module()
class LMEvalHook(Hook):
    """Runs tasks of lm-evaluation-harness, and adds their scores to the validation record of the logs.

    It runs every ``period`` updates, by default ``eval_iter_period``, and at the end. The other arguments are
    the options of ``imoe eval``.
    """

    watched = False

    def __init__(
        self,
        tasks: str | Sequence[str],
        period: PositiveInt | None = None,
        include_path: str | os.PathLike | None = None,
        limit: PositiveInt | None = None,
        num_fewshot: NonNegativeInt | None = None,
        batch_size: PositiveInt = 8,
        max_length: PositiveInt | None = None,
        apply_chat_template: bool = False,
    ) -> None:
        self._period = period
        self._task_arguments = tasks, include_path, limit, num_fewshot
        self._model_options: dict[str, Any] = dict(
            batch_size=batch_size, max_length=max_length, apply_chat_template=apply_chat_template
        )

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        self._period = self._period or runner.cfg.get('eval_iter_period')
        dataset, _ = runner.single_datasets(self)
        with under_key(self.name):
            from imoe.integrations.lm_eval import Harness, wrap_model

            if runner.world.size > 1 and runner.world.layout.is_sharded:
                raise UserError(
                    'needs the whole model on each rank, so it cannot run under FSDP or expert, tensor, '
                    'context or pipeline parallelism. Run imoe eval on the checkpoints instead.'
                )
            config = runner.cfg.to_dict()
            self._lm = wrap_model(runner.model, dataset, config, runner.world, **self._model_options)
            self._harness = runner.world.each(lambda: Harness(*self._task_arguments))

    def before_train(self, runner: Runner) -> None:
        if runner.iter < runner.total_iters:  # What would fail after hours of training fails now.
            self._evaluate(runner, limit=1)

    def after_train_iter(self, runner: Runner) -> None:
        if not runner.is_due(self._period):
            return
        scores = self._evaluate(runner)
        for hook in runner.hooks:
            if isinstance(hook, LoggerHook):
                hook.add_validation(runner, scores)

    def _evaluate(self, runner: Runner, **options: Any) -> dict[str, float]:
        with ExitStack() as stack, under_key(self.name):
            for context in (*runner.around_val, runner.evaluating, runner.executor.autocast):
                stack.enter_context(context())
            return self._harness.scores(self._harness.run(self._lm, bootstrap_iters=0, **options))
