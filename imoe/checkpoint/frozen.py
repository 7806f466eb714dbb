"""Checkpoints that leave out frozen weights, and read them from where the run first got them."""

import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from imoe.checkpoint.folder import is_checkpoint
from imoe.checkpoint.foreign import open_file
from imoe.checkpoint.part import Part, Weights
from imoe.checkpoint.tree import dtype_name
from imoe.errors import UserError
from imoe.pretrained import LazyTensor
from imoe.pretrained.folders import bytes_of

PART = 'base'


@dataclass(frozen=True)
class Base:
    """Weights that lie elsewhere.

    Attributes:
        path: What ``load_weights`` read them from.
        tensors: By the model's names, the ``dtype``, ``shape`` and ``crc32`` of each.
        relative: The way there from the ``checkpoints`` folder, in case both are moved together.
    """

    path: str
    tensors: dict[str, dict[str, Any]]
    relative: str | None = None

    @classmethod
    def of(cls, model: nn.Module, path: Path, names: Iterable[str]) -> 'Base':
        """The frozen parameters among ``names``, which have just been read from ``path``. A collective."""
        where = path.resolve() if path.exists() else path  # It may be the name of a model on a hub.
        return cls(str(where), _fingerprints(model.named_parameters(remove_duplicate=False), set(names)))

    @classmethod
    def read(cls, folder: Path) -> 'Base | None':
        """That of a checkpoint, unless the checkpoint is whole."""
        if not (folder / f'{PART}.json').exists():
            return None
        part = Part(folder, PART)
        base = cls(**part.decode(part.tree))
        nearby = (folder.parent / base.relative).resolve() if base.relative else None
        moved = nearby and nearby.exists() and not Path(base.path).exists()
        return replace(base, path=str(nearby)) if moved else base

    def seen_from(self, directory: Path) -> 'Base':
        relative = os.path.relpath(self.path, directory.resolve()) if Path(self.path).is_absolute() else None
        return replace(self, relative=relative)

    def unchanged(self, weights: Mapping[str, Any]) -> 'Base':
        """Without what has been thawed or written to since, as a teacher's weights are. A collective."""
        now = _fingerprints(weights.items(), set(self.tensors))
        return replace(
            self, tensors={name: found for name, found in now.items() if found == self.tensors[name]}
        )


def open_weights(folder: Path, base: Base | None, model: nn.Module | None) -> Weights:
    """All the tensors of a checkpoint. ``model`` translates the names of a base in a foreign format."""
    return Weights(folder) if base is None else _Completed(folder, base, model)


class _Completed(Weights):
    """A checkpoint's own tensors and those of its base, each of which is verified as it is read."""

    def __init__(self, folder: Path, base: Base, model: nn.Module | None) -> None:
        super().__init__(folder)
        self._folder = folder
        self._omitted = base.tensors
        self._model = model
        self._path = Path(base.path)
        for name, saved in base.tensors.items():
            dtype = getattr(torch, saved['dtype'])
            self.entries[name] = LazyTensor.computed(saved['shape'], dtype, partial(self._from_base, name))

    @cached_property
    def _source(self) -> Mapping[str, Tensor]:
        if is_checkpoint(self._path):
            return open_weights(self._path, Base.read(self._path), self._model)
        try:
            return open_file(self._model, self._path, self._omitted)
        except UserError as error:
            raise self._lost(str(error)) from error

    def _from_base(self, name: str) -> Tensor:
        # A file often has a tied tensor under one of its names only.
        wanted = self._omitted[name]
        tied = (other for other, found in self._omitted.items() if found == wanted)
        for stored in name, *tied:
            if stored in self._source:
                tensor = self._source[stored].detach().to(self.dtype(name))
                if _fingerprint(tensor) == wanted:
                    return tensor
        if self._model is None and name not in self._source:
            raise UserError(
                f'The checkpoint {self._folder} needs {name} from {self._path}, which has no such name. Only '
                'the model can read other names: build it in Python, and pass it as model.'
            )
        raise self._lost(f'Its {name} is not the one that the run started from.')

    def _lost(self, problem: str) -> UserError:
        # load_from is looked at only once the old place is empty.
        moved = 'move this one away and ' * self._path.exists() + 'resume with load_from set to its new place'
        return UserError(
            f'The checkpoint {self._folder} holds only the tuned weights, and needs the others from '
            f'{self._path}. {problem} Put the original back, or {moved}.'
        )


def _fingerprints(weights: Iterable[tuple[str, Any]], names: set[str]) -> dict[str, dict[str, Any]]:
    return {
        name: _fingerprint(value)
        for name, value in weights
        if name in names and isinstance(value, nn.Parameter) and not value.requires_grad
    }


def _fingerprint(tensor: Tensor) -> dict[str, Any]:
    data = bytes_of(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)
    return {'dtype': dtype_name(tensor.dtype), 'shape': list(tensor.shape), 'crc32': zlib.crc32(data)}
