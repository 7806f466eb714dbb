"""What an MMEngine hook gets as its ``runner``: imoe's Runner, under MMEngine's names and meanings."""

import copy
import functools
import importlib
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from mmengine.config import Config

from imoe.compat.mmengine.adapters.building import redirect_logger
from imoe.compat.mmengine.table import RUNNER_KEYS
from imoe.config.settings import KEYS
from imoe.data import Loader
from imoe.errors import UserError

if TYPE_CHECKING:
    from imoe.compat.mmengine.adapters.runtime import MMEngineRuntimeHook


class Unavailable(UserError, AttributeError):
    """Also an ``AttributeError``, so that a hook may ask with ``hasattr``."""


class View:
    """Has only the attributes that it is given and that its class defines. Any other is refused by name."""

    def __init__(self, run: 'MMEngineRuntimeHook', path: str, **attributes: Any) -> None:
        vars(self).update(attributes, _run=run, _path=path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith('__'):
            raise AttributeError(name)
        offered = ', '.join(sorted(key for key in {*vars(self), *dir(type(self))} if key[0] != '_'))
        raise Unavailable(
            f'{self._run.caller} asks for {self._path}.{name}, which imoe does not offer. '
            f'{self._path} has: {offered}.'
        )

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unavailable(f'{self._run.caller} sets {self._path}.{name}, which would have no effect in imoe.')


class Counters(View):
    @property
    def iter(self) -> int:
        return self._run.iter

    @property
    def epoch(self) -> int:
        return self._run.epoch

    @property
    def max_epochs(self) -> int:
        return self._run.max_epochs

    @property
    def max_iters(self) -> int:
        return self._run.max_iters

    _iter, _epoch, _max_epochs, _max_iters = iter, epoch, max_epochs, max_iters


class RunnerView(Counters):
    def __init__(self, run: 'MMEngineRuntimeHook') -> None:
        runner = run.runner
        train = DataLoaderView(run, 'runner.train_dataloader', runner.loader)
        val = val_loop = None
        if runner.evaluator and None in runner.evaluator.sets:
            val = DataLoaderView(run, 'runner.val_dataloader', runner.evaluator.loader)
            val_loop = ValLoopView(run, 'runner.val_loop', dataloader=val)
        name = runner.work_dir.name
        super().__init__(
            run,
            'runner',
            model=runner.model,
            cfg=ConfigView(run),
            seed=runner.seed,
            rank=runner.rank,
            world_size=runner.world.size,
            distributed=runner.world.size > 1,
            work_dir=str(runner.work_dir),
            log_dir=str(runner.work_dir),
            experiment_name=name,
            timestamp=runner.world.gather(time.strftime('%Y%m%d_%H%M%S'))[0],
            logger=redirect_logger(),
            message_hub=run.hub,
            visualizer=VisualizerView(run, 'runner.visualizer', dataset_meta=run.dataset_meta),
            optim_wrapper=OptimWrapperView(run, 'runner.optim_wrapper', optimizer=runner.optimizer),
            train_dataloader=train,
            val_dataloader=val,
            train_loop=TrainLoopView(run, 'runner.train_loop', dataloader=train),
            val_loop=val_loop,
        )
        vars(self)['_fixed'] = {*vars(self), *dir(type(self))}

    def __setattr__(self, name: str, value: Any) -> None:
        """Hooks may leave notes for each other here."""
        if name in self._fixed:
            super().__setattr__(name, value)
        vars(self)[name] = value

    @property
    def hooks(self) -> list[Any]:
        return [adapter.wrapped for adapter in self._run.adapters]

    @property
    def _resume(self) -> bool:
        return self._run.is_resumed

    def call_hook(self, fn_name: str, **arguments: Any) -> None:
        self._run.call_all(fn_name, **arguments)


class ConfigView(Config):
    """The native config. A key that only MMEngine's has is refused, or ``get`` would give its default."""

    def __init__(self, run: 'MMEngineRuntimeHook') -> None:
        self.__dict__.update(vars(run.runner.cfg), _run=run)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(self._checked(name))

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self._checked(name))

    def __deepcopy__(self, memo: dict) -> Config:
        return copy.deepcopy(self._run.runner.cfg, memo)

    def __copy__(self) -> Config:
        return copy.copy(self._run.runner.cfg)

    copy = __copy__

    def get(self, name: str, default: Any = None) -> Any:
        return self._cfg_dict.get(self._checked(name), default)

    def _checked(self, name: str) -> str:
        if name in RUNNER_KEYS and name not in KEYS:
            raise Unavailable(
                f"{self._run.caller} asks for runner.cfg.{name}, but runner.cfg has imoe's keys. "
                'Give the value to the hook as an argument.'
            )
        return name


class TrainLoopView(Counters):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Hooks tell by ``isinstance`` whether a run goes by epoch."""
        loops = importlib.import_module('mmengine.runner.loops')
        return loops.EpochBasedTrainLoop if self._run.runner.loader.by_epoch else loops.IterBasedTrainLoop

    @property
    def stop_training(self) -> bool:
        return self._run.is_stopping

    def __setattr__(self, name: str, value: Any) -> None:
        if name != 'stop_training':
            super().__setattr__(name, value)
        self._run.is_stopping = bool(value)


class ValLoopView(View):
    def run(self) -> dict[str, float]:
        return self._run.runner.evaluate()


class DataLoaderView(View):
    def __init__(self, run: 'MMEngineRuntimeHook', path: str, loader: Any) -> None:
        super().__init__(run, path, _loader=loader, persistent_workers=False)
        if isinstance(loader, Loader):
            vars(self).update(dataset=loader.dataset, batch_size=loader.batch_size)

    def __len__(self) -> int:
        return batches_in_epoch(self._loader)

    def __iter__(self) -> Iterator[Any]:
        """This rank's batches of the current epoch. Training does not notice."""
        loader = self._loader
        start = self._run.epoch * loader.size if loader is self._run.runner.loader else 0
        for update in loader.updates(start, loader.count_updates(0, 1)):
            yield from (batch.data for batch in update.micro_batches)


class OptimWrapperView(View):
    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def defaults(self) -> dict[str, Any]:
        return self.optimizer.defaults

    def get_lr(self) -> dict[str, list[float]]:
        return {'lr': [group['lr'] for group in self.param_groups]}

    def get_momentum(self) -> dict[str, list[float]]:
        groups = self.param_groups
        return {'momentum': [group.get('momentum', group.get('betas', [0])[0]) for group in groups]}


class VisualizerView(View):
    """Its ``step`` is always the current iteration. MMEngine's plain ``Visualizer`` does the drawing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith(('draw_', 'set_image', 'get_image')) and hasattr(self._canvas, name):
            return getattr(self._canvas, name)
        return super().__getattr__(name)

    @functools.cached_property
    def _canvas(self) -> Any:
        canvas = importlib.import_module('mmengine.visualization').Visualizer()
        canvas.add_image = self.add_image  # Its drawing methods return it, for a chain of calls.
        return canvas

    def add_scalar(self, name: str, value: Any, step: int = 0, **options: Any) -> None:
        self._run.hub.log(name, float(value))

    def add_scalars(self, scalar_dict: Mapping[str, Any], step: int = 0, **options: Any) -> None:
        for name, value in scalar_dict.items():
            self.add_scalar(name, value)

    def add_image(self, name: str, image: Any, step: int = 0) -> None:
        self._run.runner.log(name, image=image)


def batches_in_epoch(loader: Any) -> int:
    """The micro-batches that one rank runs, which MMEngine calls iterations."""
    at_once = loader.global_batch_size / loader.accumulation
    batches = int(-(-loader.size // at_once))
    return min(batches, loader.count_updates(0, 1) * loader.accumulation) if loader.by_epoch else batches
