"""Warn of what ``imoe report`` would find."""

from imoe.engine.hook import Hook
from imoe.engine.hooks.expert_use import ExpertUseHook
from imoe.engine.runner import Runner
from imoe.report import Monitor, Record, numbers_in, read_log, read_records


class HealthHook(Hook):
    """Logs a warning the first time that each kind of fault is found.

    It has no state to save: a resumed run reads its earlier records again, as the report does.
    """

    priority = 'LOW'

    def __init__(self, period: int, experts: ExpertUseHook) -> None:
        self._period = period
        self._experts = experts
        self._monitor: Monitor | None = None  # Only rank 0 has one.

    def before_train(self, runner: Runner) -> None:
        if runner.rank:
            return
        self._monitor = Monitor()
        if runner.iter:
            self._monitor.failed.update(n for n in read_log(runner.work_dir).failed if n <= runner.iter)
            for record in read_records(runner.work_dir):
                if record.mode == 'train':
                    self._monitor.add(record)

    def after_train_iter(self, runner: Runner) -> None:
        if self._monitor is None:
            return
        if runner.step.failed:
            self._monitor.failed.add(runner.iter)
        if runner.is_due(self._period):
            use = self._experts.written, self._experts.gates
            record = Record('train', runner.iter, numbers_in(runner.metrics), runner.timing, *use)
            for finding in self._monitor.add(record):
                runner.logger.warning(str(finding))

    def after_train(self, runner: Runner) -> None:
        if self._monitor and not runner.stop_signal:  # That run will go on, and be judged then.
            for finding in self._monitor.close():
                runner.logger.warning(str(finding))
