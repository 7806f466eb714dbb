"""Switch the training data's transforms during a run."""

from collections.abc import Mapping, Sequence
from typing import Any

from imoe.arguments import PositiveInt, under_key
from imoe.engine.hook import Hook
from imoe.engine.runner import Runner
from imoe.errors import ConfigError
from imoe.protocols import BuildsPipeline, ignores_weights, offers
from imoe.registry import HOOKS


@HOOKS.register_module()
class SwitchPipelineHook(Hook):
    """Gives the training set other transforms from ``begin`` on. Of several such hooks, the latest prevails.

    Args:
        transforms: As the dataset's own argument. They are built, and so checked, before training.
        begin: The number of updates after which they are used.
        by_epoch: Count ``begin`` in epochs.
        task: Whose dataset it is, in a run with tasks.
    """

    def __init__(
        self,
        transforms: Sequence[Mapping[str, Any]],
        begin: PositiveInt,
        by_epoch: bool = False,
        task: str | None = None,
    ) -> None:
        self._transforms = transforms
        self._begin = begin
        self._by_epoch = by_epoch
        self._task = task
        self._has_switched = False

    @ignores_weights
    def prepare(self, runner: Runner) -> None:
        datasets = runner.loader.datasets
        with under_key(self.name):
            if self._task not in datasets:
                names = ', '.join(filter(None, datasets))
                advice = f'The tasks are: {names}.' if names else 'The run has no tasks.'
                raise ConfigError('task', f'found {self._task!r}. {advice}')
            dataset = datasets[self._task]
            if not offers(dataset, BuildsPipeline):
                problem = f'cannot be used, since {type(dataset).__name__} has no method build_pipeline.'
                raise ConfigError('transforms', problem)
            self._pipeline = dataset.build_pipeline(self._transforms)

    def after_train_iter(self, runner: Runner) -> None:
        now = runner.epoch if self._by_epoch else runner.iter
        if now >= self._begin and not self._has_switched:
            self._has_switched = True
            runner.loader.datasets[self._task].pipeline = self._pipeline
