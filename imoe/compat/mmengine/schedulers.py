"""Runs a list of MMEngine's parameter schedulers as an ``lr_config``."""

import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any

from mmengine.optim import OptimWrapper
from mmengine.registry import PARAM_SCHEDULERS
from torch.optim import Optimizer

from imoe import scopes
from imoe.arguments import check_value, satisfies, under_key
from imoe.errors import ConfigError, UserError, suggest
from imoe.logs import logger
from imoe.registry import LR_SCHEDULERS
from imoe.solver.epochs import Timeline
from imoe.solver.schedule import BaseSchedule


@LR_SCHEDULERS.register_module()
class ParamSchedulers(BaseSchedule):
    """Steps MMEngine's schedulers as its Runner does: after an iteration, an epoch and a validation, in turn.

    The schedulers' own state can hold any object, so it is not saved. A resume steps them again, with the
    validation results that they were given.

    Args:
        schedulers: MMEngine's ``param_scheduler``.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        timeline: Timeline,
        schedulers: Annotated[list[dict], satisfies(bool, 'a list of one or more schedulers')],
    ) -> None:
        super().__init__()
        self._timeline = timeline
        self._groups = optimizer.param_groups
        self._epoch_length = math.ceil(round(timeline.epoch_batches, 6))  # MMEngine's len(train_dataloader).
        if timeline.epochs:  # drop_last shortens it.
            self._epoch_length = min(self._epoch_length, int(timeline.epoch_steps))
        wrapper = OptimWrapper(optimizer)
        self._schedulers = []
        for index, cfg in enumerate(schedulers):
            with under_key(f'schedulers[{index}]'):
                self._schedulers.append(self._build(cfg, wrapper))
        wrapper._global_step = 0  # Otherwise they warn that it has not stepped.
        self._followers = [s for s in self._schedulers if s.by_epoch and getattr(s, 'need_val_args', False)]
        self._monitors = [s.monitor for s in self._followers if hasattr(s, 'monitor')]
        if self._followers:
            self.metric = next(iter(self._monitors), '')
        self._done = 0  # The iterations after which the schedulers have stepped.
        # After how many iterations each validation came, and its metrics, or None to forget the best.
        self._validations: list[tuple[int, dict[str, float] | None]] = []
        self._delivered = 0
        self._rates = self._current_rates()
        self._set_by_hook = False

    def _build(self, cfg: Mapping[str, Any], wrapper: OptimWrapper) -> Any:
        kind = _class_of(cfg)
        timeline = self._timeline
        if cfg.get('convert_to_iter_based'):
            timeline.require_epoch('convert_to_iter_based')
        if cfg.get('by_epoch', True):
            end = timeline.epochs or 1  # MMEngine's run by iteration is one long epoch.
        else:
            end = timeline.epochs * self._epoch_length if timeline.epochs else timeline.steps
        supplied = {'optimizer': wrapper, 'epoch_length': self._epoch_length, 'end': end}
        try:
            scheduler = PARAM_SCHEDULERS.build({**cfg, 'type': kind}, default_args=supplied)
        except (AssertionError, TypeError) as error:  # How MMEngine refuses arguments.
            raise UserError(str(error) or f'{kind.__name__} refuses these arguments.') from error
        if scheduler.by_epoch and not timeline.epochs and not getattr(scheduler, 'need_val_args', False):
            advice = 'Set by_epoch=False, or convert_to_iter_based=True.'
            logger.warning(f'{type(scheduler).__name__} never steps in a run by iteration. {advice}')
        return scheduler

    def _move_to(self, step: int, epoch: float | None) -> None:
        """An update takes the values of its last micro-batch, at which MMEngine's optimizer steps."""
        timeline = self._timeline
        iteration = step + timeline.stride - 1
        if timeline.epochs:
            whole, part = divmod(step / timeline.epoch_steps if epoch is None else epoch, 1)
            within = min(round(part * timeline.epoch_batches) + timeline.stride, self._epoch_length)
            iteration = int(whole) * self._epoch_length + within - 1
        self._set_by_hook |= self._current_rates() != self._rates
        self._step_to(iteration)

    def _step_to(self, iteration: int) -> None:
        self._deliver_validations()
        while self._done < iteration:
            self._done += 1
            self._step(by_epoch=False)
            if self._timeline.epochs and self._done % self._epoch_length == 0:
                self._step(by_epoch=True)
            self._deliver_validations()
        self._rates = self._current_rates()

    def _step(self, by_epoch: bool) -> None:
        for scheduler in self._schedulers:
            if bool(scheduler.by_epoch) == by_epoch:
                scheduler.step()

    def _deliver_validations(self) -> None:
        while self._delivered < len(self._validations):
            iteration, metrics = self._validations[self._delivered]
            if iteration > self._done:
                return
            self._delivered += 1
            for scheduler in self._followers:
                if metrics is not None:
                    scheduler.step(dict(metrics))
                elif hasattr(scheduler, 'rule_worse'):
                    scheduler.best = scheduler.rule_worse
                    scheduler.num_bad_epochs = 0

    def _current_rates(self) -> dict[str, float]:
        """By each group's first parameter, since the groups themselves depend on the layout."""
        return {group['param_names'][0]: group['lr'] for group in self._groups if group.get('param_names')}

    def check_metrics(self, names: Collection[str]) -> None:
        for monitor in self._monitors:
            if monitor not in names:
                problem = f'has monitor={monitor!r}, but validation gives: {", ".join(sorted(names))}.'
                raise ConfigError('lr_config.schedulers', problem)

    def report(self, metrics: Mapping[str, float]) -> None:
        """The schedulers get it once they have stepped for the iteration that it follows."""
        numbers = {name: float(value) for name, value in metrics.items() if isinstance(value, int | float)}
        self._validations.append((self._done + 1, numbers))

    def forget_best(self) -> None:
        self._validations.append((self._done + 1, None))

    def state_dict(self) -> dict[str, Any]:
        set_by_hook = self._set_by_hook or self._current_rates() != self._rates
        return super().state_dict() | {
            'done': self._done,
            'epoch_length': self._epoch_length,
            'validations': [[iteration, _as_text(metrics)] for iteration, metrics in self._validations],
            'rates': self._current_rates() if set_by_hook else {},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if 'done' not in state:  # The run had another lr_config.
            return

        def rescale(iterations: int) -> int:
            """Another batch size gives an epoch another number of iterations."""
            if not self._timeline.epochs:
                return iterations
            return math.ceil(iterations * self._epoch_length / state['epoch_length'])

        for iteration, metrics in state['validations']:
            if metrics is None or metrics.keys() >= set(self._monitors):
                numbers = metrics and {name: float(value) for name, value in metrics.items()}
                self._validations.append((rescale(iteration), numbers))
        self._step_to(rescale(state['done'] + 1) - 1)
        self._set_by_hook = bool(state['rates'])
        for group in self._groups:
            for name in state['rates'].keys() & group.get('param_names', ()):
                group['lr'] = state['rates'][name]


def _as_text(metrics: dict[str, float] | None) -> dict[str, str] | None:
    """JSON has no NaN."""
    return None if metrics is None else {name: repr(value) for name, value in metrics.items()}


def _class_of(cfg: Mapping[str, Any]) -> Any:
    """Only a registered class is found. MMEngine's own lookup would import a dotted name."""
    name = cfg.get('type')
    if callable(name):
        return name
    check_value(name, str, 'type')
    scoped = f'{cfg["_scope_"]}.{name}' if cfg.get('_scope_') and '.' not in cfg['type'] else cfg['type']
    found = scopes.find(PARAM_SCHEDULERS, scoped)
    if found is None:
        advice = suggest(cfg['type'], scopes.visible(PARAM_SCHEDULERS, scopes.current_scope()))
        raise ConfigError('type', f"{name!r} is not in MMEngine's PARAM_SCHEDULERS. {advice}")
    return found
