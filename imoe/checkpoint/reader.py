"""Opens a checkpoint at any world size and layout."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from imoe.checkpoint import tree
from imoe.checkpoint.contents import all_shapes, hand_over, inner_optimizers, model_tree, optimized
from imoe.checkpoint.folder import find
from imoe.checkpoint.frozen import Base, open_weights
from imoe.checkpoint.manifest import MANIFEST, DamagedError, Manifest
from imoe.checkpoint.part import Part, Weights
from imoe.checkpoint.shards import fill
from imoe.checkpoint.tuning import check_adapters
from imoe.checkpoint.writer import rank_part
from imoe.errors import UserError
from imoe.logs import logger
from imoe.parallel.world import current_world
from imoe.pretrained.folders import ADAPTER_CONFIG, CONFIG
from imoe.pretrained.lazy import LazyTensors
from imoe.pretrained.tuned import as_held


class Checkpoint:
    """A checkpoint whose files have been verified.

    Args:
        path: A checkpoint, or a ``checkpoints`` folder or work directory, whose newest whole one is taken.
        optimizer: False leaves the optimizer's files unread until ``load_optimizer`` is called, so they may
            even be absent.
        base: Where to look for the frozen weights of a checkpoint without them, if they have been moved.

    Attributes:
        path: The checkpoint's own folder.
        iteration: The number of iterations done when it was saved.
        world_size: The number of ranks that saved it.

    Raises:
        UserError: There is no checkpoint, it is damaged, or a later release wrote it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        optimizer: bool = True,
        base: str | os.PathLike[str] | None = None,
    ) -> None:
        given = Path(path)
        world = current_world()
        candidates = world.first(lambda: find(given))
        if not candidates:
            problem = f'it has no {MANIFEST} and no iter_N folder' if given.exists() else 'it does not exist'
            if given.is_file():
                problem = 'it is a file. To start from its weights, use load_from without resume'
            elif (given / CONFIG).is_file():
                problem = 'it is an exported model, which load_from, Predictor and load_pretrained read'
            elif (given / ADAPTER_CONFIG).is_file():
                problem = "it is an adapter, which only PEFT reads. Give the run's folder, or a merged export"
            raise UserError(f'There is no checkpoint at {given}: {problem}.')
        problems = []
        for candidate in candidates:
            try:
                manifest = world.first(functools.partial(Manifest.read, candidate))
                unread = [name for name in manifest.files if not optimizer and name.startswith('optimizer')]
                manifest.verify(candidate, world, manifest.files.keys() - unread)
                break
            except DamagedError as error:
                if candidates == [given]:
                    raise
                problems.append(str(error))
        else:
            raise DamagedError('\n'.join([f'Every checkpoint in {given} is damaged.', *problems]))
        if world.rank == 0:
            for problem in problems:
                logger.warning('%s Skipping it.', problem)
        self.path: Path = candidate
        self.iteration = manifest.iteration
        self.world_size = manifest.world_size
        self._manifest = manifest
        self._unread = unread
        self._moved = None if base is None else next(iter(world.first(lambda: find(Path(base)))), Path(base))

    def __repr__(self) -> str:
        return f'Checkpoint({str(self.path)!r})'

    def weights(self, model: nn.Module | None = None) -> Weights:
        """A lazy mapping from names to whole tensors, also with ``shape(name)``. Needs no other rank.

        ``model`` is needed only where frozen weights were left in a file that has other names than its own.
        """
        return open_weights(self.path, self.base(), model)

    def base(self) -> Base | None:
        """The frozen weights that were left out, and where they are now. None if it holds them all."""
        base = Base.read(self.path)
        if base and self._moved and not Path(base.path).exists():
            return Base(str(self._moved.resolve()), base.tensors)
        return base

    def load_model(self, model: nn.Module) -> None:
        """Fills the model in place. Its names, over all ranks, and its shapes must be the checkpoint's."""
        world = current_world()
        part, targets = world.each(lambda: (Part(self.path, 'model'), model_tree(model)))
        nodes = tree.entries(part.tree)
        weights = world.each(lambda: self.weights(model))
        shapes = all_shapes(targets, world)
        world.each(lambda: check_adapters(self.path, model))
        held = as_held(weights.entries, model)
        # Only a pipeline stage itself knows the shapes in which it holds its compressed weights.
        own = {name: shape if name in targets else None for name, shape in shapes.items()}
        world.each(lambda: check_fit(self.path, nodes, LazyTensors(held), own))

        def read() -> None:
            for name, target in targets.items():
                if shapes[name] is None:
                    targets[name] = part.decode(nodes[name])
                elif held[name] is weights.entries.get(name):
                    weights.read_into(name, target)
                else:
                    fill(target, held[name])
            hand_over(model, targets)

        world.each(read)

    def load_optimizer(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Replaces the optimizer's state. A parameter that had none when it was saved has none after."""
        world = current_world()
        self._manifest.verify(self.path, world, self._unread)
        self._unread = []

        def read() -> dict[torch.Tensor, Any]:
            part = Part(self.path, 'optimizer')
            weights = self.weights()
            if part.tree is None:
                raise UserError(f'The checkpoint {self.path} was saved without an optimizer.')
            nodes = tree.entries(part.tree)
            state = {}
            for names, parameter, group in optimized(model_tree(model), optimizer):
                name = next((name for name in names if name in nodes), None)
                if name is None:
                    continue
                if weights.shape(name) != parameter.shape:
                    raise UserError(
                        f'The checkpoint {self.path} has optimizer state for {name} of shape '
                        f'{weights.shape(name)}, but the model has {tuple(parameter.shape)}.'
                    )
                place = functools.partial(_read_moment, part, parameter, weights.dtype(name), group)
                state[parameter] = tree.decode(nodes[name], place)
            return state

        state = world.each(read)
        for key, inner in inner_optimizers(optimizer).items():
            inner.state.clear()
            inner.state.update({parameter: own.pop(key) for parameter, own in state.items() if key in own})
        optimizer.state.clear()
        optimizer.state.update(state)

    def state(self, like: Any = None, *, at: str | Sequence[str | int] = ()) -> Any:
        """The saved ``Contents.state``, with whole tensors in main memory unless ``like`` says otherwise.

        Args:
            like: The present tree. Where it has a DTensor, only this rank's shard is read, and comes back
                sharded in the same way. A dict entry that only other ranks have in their ``like`` belongs to
                another pipeline stage, and is left out unread.
            at: A key, or a path of keys, to read only that subtree. ``like`` then describes the subtree.
        """
        world = current_world()
        steps = (at,) if isinstance(at, str) else tuple(at)
        present = world.each(lambda: dict(tree.walk(like)))
        elsewhere = set().union(*world.gather(set(present))) - present.keys()

        def read() -> Any:
            part = Part(self.path, 'state')
            node = part.tree
            for step in steps:
                if step not in tree.entries(node):
                    raise UserError(f'The checkpoint {self.path} has no {tree.describe("state", steps)}.')
                node = tree.entries(node)[step]

            def place(key: str, path: tree.TreePath) -> torch.Tensor:
                template = present.get(path)
                if not isinstance(template, DTensor):
                    return part.read(key)
                if template.shape != part.shape(key):
                    raise UserError(
                        f'{tree.describe("state", (*steps, *path))} has shape {part.shape(key)} in the '
                        f'checkpoint {self.path}, but {tuple(template.shape)} in this run.'
                    )
                return part.read(key, template)

            return tree.decode(node, place, elsewhere)

        return world.each(read)

    def rank_state(self) -> Any:
        """This rank's ``Contents.rank_state``, or None if the world size is not the one that saved it."""
        world = current_world()
        if world.size != self.world_size:
            return None

        def read() -> Any:
            part = Part(self.path, rank_part(world.rank))
            return part.decode(part.tree)

        return world.each(read)


def check_fit(
    path: Path, nodes: Iterable[str], weights: LazyTensors, shapes: Mapping[str, tuple[int, ...] | None]
) -> None:
    """Refuse a model, given by ``all_shapes``, that has other names or shapes than a checkpoint."""
    saved = dict.fromkeys([*nodes, *weights])
    reshaped = [
        f'{name} (saved {weights.shape(name) if name in weights else None}, model {shape})'
        for name, shape in shapes.items()
        if name in saved and shape is not None and (name not in weights or weights.shape(name) != shape)
    ]
    differences = {
        'Not in the checkpoint': [name for name in shapes if name not in saved],
        'Not in the model': [name for name in saved if name not in shapes],
        'Of another shape': reshaped,
    }
    if any(differences.values()):
        lines = [f'{title}: {listed(names)}' for title, names in differences.items() if names]
        raise UserError('\n'.join([f'The checkpoint {path} does not fit the model.', *lines]))


def listed(names: Iterable[str], limit: int = 8) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    return ', '.join(names[:limit]) + (f' and {len(names) - limit} more' if len(names) > limit else '')


def _read_moment(
    part: Part,
    parameter: torch.Tensor,
    saved_dtype: torch.dtype,
    group: dict[str, Any],
    key: str,
    path: tree.TreePath,
) -> torch.Tensor:
    """One tensor of a parameter's optimizer state, where and as torch's optimizers would allocate it."""
    if path[-1:] == ('step',):
        on_device = group.get('fused') or group.get('capturable')
        return part.read(key).to(parameter.device, torch.float32) if on_device else part.read(key)
    # State that had its parameter's dtype follows the parameter; fp32 state of bf16 weights stays fp32.
    dtype = parameter.dtype if part.dtype(key) == saved_dtype else part.dtype(key)
    if part.shape(key) == parameter.shape:
        return part.read(key, parameter, dtype)
    whole = part.read(key, dtype=dtype).to(parameter.device)
    if isinstance(parameter, DTensor) and whole.ndim:  # Such as Adafactor's factors.
        return DTensor.from_local(whole, parameter.device_mesh)
    return whole
