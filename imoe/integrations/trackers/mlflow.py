"""A run in MLflow."""

import os
import posixpath
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from imoe.arguments import join_keys
from imoe.errors import ConfigError
from imoe.integrations.trackers.base import TrackedRun
from imoe.logs import logger
from imoe.storage import redact

_KEY_LENGTH = 250  # What MLflow can store. Longer ones are cut.
_VALUE_LENGTH = 6000


class MLflowRun(TrackedRun):
    """MLflow cannot delete a point, so a record that a resume repeats exactly is not sent again."""

    _title = 'MLflow'
    _package = 'mlflow'

    def __init__(
        self,
        tracking_uri: str | None,
        experiment: str | None,
        name: str | None,
        tags: Mapping[str, Any],
        artifact_location: str | None,
    ) -> None:
        if tracking_uri and redact(tracking_uri) != tracking_uri:
            problem = 'holds a password or a token, which would be saved with the run.'
            raise ConfigError('tracking_uri', f'{problem} Set MLFLOW_TRACKING_URI instead.')
        self._uri = tracking_uri
        self._experiment = experiment or os.environ.get('MLFLOW_EXPERIMENT_NAME') or 'imoe'
        self._name = name
        self._tags = {key: str(value) for key, value in tags.items()}
        self._artifact_location = artifact_location

    def _open(self, run_id: str | None, iteration: int, config: dict[str, Any], work_dir: Path) -> str:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = MlflowClient(self._uri)
        run = self._continue(run_id) if run_id else None
        run = run or self._start(self._name or work_dir.resolve().name)
        self._id = run.info.run_id
        self._resumed_after = iteration
        self._earlier_keys = set(run.data.metrics)
        self._earlier_points: dict[str, set[tuple[int, str]]] = {}
        # A parameter can never be changed, so each start also stores the config as a file.
        flat = {_key(name): str(value)[:_VALUE_LENGTH] for name, value in _flatten(config)}
        new = [Param(name, value) for name, value in flat.items() if name not in run.data.params]
        self._client.log_batch(self._id, params=new, synchronous=True)
        self._client.log_dict(self._id, config, f'config/iter_{iteration}.json')
        return self._id

    def _continue(self, run_id: str) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != 'RESOURCE_DOES_NOT_EXIST':
                raise
            run = None
        if run is None or run.info.lifecycle_stage == 'deleted':
            logger.warning(f'MLflow no longer has the run {run_id}, so a new one starts here.')
            return None
        self._client.update_run(run_id, status='RUNNING')
        return run

    def _start(self, name: str) -> Any:
        client = self._client
        found = client.get_experiment_by_name(self._experiment)
        if found:
            experiment = found.experiment_id
        else:
            experiment = client.create_experiment(self._experiment, self._artifact_location)
        return client.create_run(experiment, tags=self._tags, run_name=name)

    def _log(self, iteration: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        points = {_key(name): float(value) for name, value in values.items()}
        results = [key for key in points if not key.startswith(('timing/', 'expert_load/'))]
        if all((iteration, repr(points[key])) in self._points_before_resume(key) for key in results):
            return
        now = int(time.time() * 1000)
        metrics = [Metric(key, value, now, iteration) for key, value in points.items()]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def _points_before_resume(self, key: str) -> set[tuple[int, str]]:
        """What the interrupted run logged from its checkpoint on. As text, a NaN equals itself."""
        if key not in self._earlier_points:
            history = self._client.get_metric_history(self._id, key) if key in self._earlier_keys else []
            later = [point for point in history if point.step >= self._resumed_after]
            self._earlier_points[key] = {(point.step, repr(point.value)) for point in later}
        return self._earlier_points[key]

    def _log_media(self, iteration: int, path: str, kind: str, value: Any) -> None:
        """The paths are fixed, so a resume replaces what it logs again."""
        path = f'media/{path}'
        if kind == 'image':
            self._client.log_image(self._id, value, f'{path}.png')
        elif kind == 'histogram':
            self._client.log_dict(self._id, vars(value), f'{path}.json')
        elif kind == 'table':  # In the form of log_table, which would append to an earlier file.
            self._client.log_dict(self._id, {'columns': value.columns, 'data': value.rows}, f'{path}.json')
        else:
            self._client.log_text(self._id, value, f'{path}.txt')

    def _close(self, failed: bool, killed: bool) -> None:
        status = 'KILLED' if killed else 'FINISHED'
        self._client.set_terminated(self._id, 'FAILED' if failed else status)


def _key(name: str) -> str:
    """MLflow takes only names that are normal relative paths, of a few kinds of character."""
    path = posixpath.normpath(re.sub(r'[^/\w.\- :]', '_', name)[:_KEY_LENGTH])
    return re.sub(r'^[./]', '_', path)


def _flatten(config: Mapping[str, Any], key: str = '') -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, join_keys(key, name))
        else:
            yield join_keys(key, name), value
