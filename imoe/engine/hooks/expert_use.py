"""``experts.jsonl``."""

import json
from typing import Any

import numpy as np

from imoe.engine.hook import Hook
from imoe.engine.log_file import LogFile
from imoe.engine.runner import Runner
from imoe.layers import Gate
from imoe.protocols import ignores_weights
from imoe.report import add_counts


class ExpertUseHook(Hook):
    """Writes how often each task chose each expert in a logging period, skipped updates left out.

    Attributes:
        written: On rank 0, the counts of the latest period, by task.
        gates: The condition of each gate of conditional experts.
    """

    priority = 'LOW'

    def __init__(self, period: int) -> None:
        self._period = period
        self._sums: dict[str, dict[str, np.ndarray]] = {}
        self.written: dict[str, dict[str, np.ndarray]] = {}

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        self._file = LogFile(runner.work_dir / 'experts.jsonl')
        modules = runner.model.named_modules()
        self.gates = {name: module.condition for name, module in modules if isinstance(module, Gate)}

    def before_train(self, runner: Runner) -> None:
        if runner.rank == 0 and self._file.path.exists():
            self._file.rewind(runner.iter)

    def after_train_iter(self, runner: Runner) -> None:
        for task, counts in runner.step.expert_counts.items():
            if counts and not runner.skipped:
                add_counts(self._sums.setdefault(task or '', {}), counts)
        if runner.is_due(self._period):
            if runner.rank == 0 and self._sums:
                line = {'format_version': 1, 'iter': runner.iter, 'tasks': self._plain_sums()}
                self._file.append(json.dumps(line | {'gates': self.gates}, separators=(',', ':')))
            self.written, self._sums = self._sums, {}

    def state_dict(self) -> dict[str, Any]:
        """Empty between periods, so a checkpoint without it lacks nothing."""
        self._file.sync()
        return {'sums': self._plain_sums()} if self._sums else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = {
            task: {layer: np.array(row, dtype=float) for layer, row in counts.items()}
            for task, counts in state['sums'].items()
        }

    def _plain_sums(self) -> dict[str, dict[str, list[int]]]:
        return {
            task: {layer: row.astype(int).tolist() for layer, row in counts.items()}
            for task, counts in sorted(self._sums.items())
        }
