"""``metrics.jsonl`` and ``timing.jsonl``."""

import json
import math
from collections.abc import Mapping
from typing import Any

from torch.utils._pytree import tree_map_only

from imoe.engine.hooks.logger import LoggerHook
from imoe.engine.log_file import LogFile
from imoe.engine.runner import Runner
from imoe.protocols import ignores_weights


class JSONLoggerHook(LoggerHook):
    """Writes one object per line. Times go to a file of their own, so equal runs have equal metrics."""

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        super().prepare(runner)
        self._metrics = LogFile(runner.work_dir / 'metrics.jsonl')
        self._timing = LogFile(runner.work_dir / 'timing.jsonl')

    def before_train(self, runner: Runner) -> None:
        if runner.rank == 0:
            self._metrics.rewind(runner.iter)
            self._timing.rewind(runner.iter)

    def write(self, runner: Runner, mode: str, values: Mapping[str, Any]) -> None:
        finite = tree_map_only(float, lambda x: x if math.isfinite(x) else None, values)  # JSON has no NaN.
        self._metrics.append(json.dumps({'mode': mode, **finite}, default=str))
        if mode == 'train':
            self._timing.append(json.dumps({'iter': values['iter'], **runner.timing}))

    def state_dict(self) -> dict[str, Any]:
        """There is no state, but a save is coming."""
        self._metrics.sync()
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
