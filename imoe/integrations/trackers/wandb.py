"""A run in Weights & Biases."""

import html
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from imoe.errors import ConfigError
from imoe.integrations.trackers.base import TrackedRun


class WandbRun(TrackedRun):
    """Its curves are drawn against ``iter``.

    W&B's own step can only rise, so it would drop whatever a resume logs again after the checkpoint.

    Args:
        init_kwargs: Arguments of ``wandb.init``.
    """

    _title = 'Weights & Biases'
    _package = 'wandb'

    def __init__(self, init_kwargs: Mapping[str, Any]) -> None:
        if 'config' in init_kwargs:
            raise ConfigError('init_kwargs.config', "cannot be set, since W&B is given the run's config.")
        self._arguments = dict(init_kwargs)

    def _open(self, run_id: str | None, iteration: int, config: dict[str, Any], work_dir: Path) -> str:
        import wandb

        arguments: dict[str, Any] = {'dir': work_dir, **self._arguments}
        if run_id and arguments.get('id') in (None, run_id):
            arguments |= {'id': run_id, 'resume': 'allow', 'resume_from': None, 'fork_from': None}
        self._run = wandb.init(**arguments)
        self._run.config.update(config, allow_val_change=True)  # A resume may have changed it.
        self._run.define_metric('iter')
        self._run.define_metric('*', step_metric='iter')
        return self._run.id

    def _log(self, iteration: int, values: Mapping[str, Any]) -> None:
        self._run.log({**values, 'iter': iteration})

    def _log_media(self, iteration: int, path: str, kind: str, value: Any) -> None:
        import wandb

        media: Any
        if kind == 'image':
            media = wandb.Image(value)
        elif kind == 'histogram':
            media = wandb.Histogram(np_histogram=(value.counts, value.edges))
        elif kind == 'table':
            media = wandb.Table(columns=value.columns, data=value.rows, allow_mixed_types=True)
        else:
            media = wandb.Html(f'<pre>{html.escape(value)}</pre>', inject=False, data_is_not_path=True)
        self._log(iteration, {path.rpartition('/')[0]: media})  # W&B names its files after the key.

    def _close(self, failed: bool, killed: bool) -> None:
        self._run.finish(exit_code=int(failed))
