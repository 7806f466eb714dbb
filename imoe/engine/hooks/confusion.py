"""``confusion.json``."""

import json
from typing import Any

from imoe.engine.hook import Hook
from imoe.engine.runner import Runner
from imoe.errors import RunError
from imoe.storage import atomic_write


class ConfusionHook(Hook):
    """Writes the confusion matrices of the latest evaluation, if it classified anything.

    Checkpoints hold the file's content, so a resume puts back that of its own iteration.
    """

    priority = 'LOW'

    def __init__(self) -> None:
        self._content = ''

    def before_train(self, runner: Runner) -> None:
        self._write(runner)

    def after_val(self, runner: Runner) -> None:
        assert runner.evaluator
        tasks = {task or '': matrix for task, matrix in runner.evaluator.confusion.items()}
        content = {'format_version': 1, 'iter': runner.iter, 'tasks': tasks}
        self._content = json.dumps(content, separators=(',', ':')) if tasks else ''
        self._write(runner)

    def state_dict(self) -> dict[str, Any]:
        return {'content': self._content} if self._content else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._content = state['content']

    def _write(self, runner: Runner) -> None:
        if runner.rank != 0:
            return
        file = runner.work_dir / 'confusion.json'
        try:
            if self._content:
                with atomic_write(file, durable=False) as partial:
                    partial.write_text(self._content + '\n', encoding='ascii')
            else:
                file.unlink(missing_ok=True)
        except (OSError, RunError) as error:
            runner.logger.warning(f'The run goes on without its confusion matrix. {error}')
