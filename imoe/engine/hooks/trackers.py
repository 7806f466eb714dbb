"""Loggers for the experiment trackers Weights & Biases and MLflow."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from imoe.arguments import PositiveInt
from imoe.engine.hooks.logger import LoggerHook
from imoe.engine.media import Histogram, Table
from imoe.engine.runner import Runner
from imoe.integrations.trackers import MLflowRun, TrackedRun, WandbRun
from imoe.protocols import ignores_weights
from imoe.registry import HOOKS


class TrackerHook(LoggerHook):
    """Sends the config, the records and the media to one run of a tracker, which a resume continues.

    A tracker that cannot be opened is an error. If it fails later, the training goes on without it.
    """

    watched = False

    def __init__(self, run: TrackedRun, period: int | None) -> None:
        super().__init__(period)
        self._run = run
        self._run_id: str | None = None

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        super().prepare(runner)
        self._run.require_package()

    def before_train(self, runner: Runner) -> None:
        config = runner.cfg.to_dict()
        self._run_id = runner.world.first(
            lambda: self._run.open(self._run_id, runner.iter, config, runner.work_dir)
        )
        # After every hook's after_train, in which it may still log.
        runner.resources.callback(lambda: self._run.close(bool(runner.error), bool(runner.stop_signal)))

    def write(self, runner: Runner, mode: str, values: Mapping[str, Any]) -> None:
        self._run.log(values['iter'], self._curves(runner, mode, values))

    def write_image(self, runner: Runner, name: str, image: np.ndarray) -> None:
        self._write_media(runner, name, 'image', image)

    def write_histogram(self, runner: Runner, name: str, histogram: Histogram) -> None:
        self._write_media(runner, name, 'histogram', histogram)

    def write_table(self, runner: Runner, name: str, table: Table) -> None:
        self._write_media(runner, name, 'table', table)

    def write_text(self, runner: Runner, name: str, text: str) -> None:
        self._write_media(runner, name, 'text', text)

    def _write_media(self, runner: Runner, name: str, kind: str, value: Any) -> None:
        self._run.log_media(runner.iter, self._media_path(runner, name), kind, value)

    def state_dict(self) -> dict[str, Any]:
        return {'run_id': self._run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._run_id = state['run_id']


@HOOKS.register_module()
class WandbLoggerHook(TrackerHook):
    """Logs to Weights & Biases.

    Args:
        init_kwargs: Arguments of ``wandb.init``, such as ``project``, ``name`` and ``mode``.
    """

    def __init__(self, init_kwargs: dict[str, Any] | None = None, period: PositiveInt | None = None) -> None:
        super().__init__(WandbRun(init_kwargs or {}), period)


@HOOKS.register_module()
class MLflowLoggerHook(TrackerHook):
    """Logs to MLflow.

    Args:
        tracking_uri: By default MLflow's own choice, which follows ``MLFLOW_TRACKING_URI``.
        exp_name: The experiment. By default ``MLFLOW_EXPERIMENT_NAME``, or else ``imoe``.
        run_name: By default the name of the work directory.
        artifact_location: Where a new experiment keeps its files.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        exp_name: str | None = None,
        run_name: str | None = None,
        tags: dict[str, Any] | None = None,
        artifact_location: str | None = None,
        period: PositiveInt | None = None,
    ) -> None:
        super().__init__(MLflowRun(tracking_uri, exp_name, run_name, tags or {}, artifact_location), period)
