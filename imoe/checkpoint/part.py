"""Reads one part of a checkpoint: its tree, and any region of any of its tensors."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from imoe.checkpoint import tree
from imoe.checkpoint.manifest import DamagedError
from imoe.checkpoint.shards import blocks_to_fill, empty_like, window


class Part:
    """An open part. It keeps its files mapped, and so their disk space in use, for as long as it lives."""

    def __init__(self, folder: Path, name: str) -> None:
        try:
            document = json.loads((folder / f'{name}.json').read_bytes())
        except (OSError, ValueError) as error:
            raise DamagedError(f'Cannot read {name}.json of the checkpoint {folder}: {error}') from None
        self.tree = document['tree']
        self._tensors = document['tensors']
        self._folder = folder
        self._open: dict[str, Any] = {}

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._tensors[key]['shape'])

    def dtype(self, key: str) -> torch.dtype:
        return getattr(torch, self._tensors[key]['dtype'])

    def decode(self, node: Any) -> Any:
        """The value of a node of the tree, with whole tensors in main memory."""
        return tree.decode(node, lambda key, _: self.read(key))

    def read(
        self, key: str, like: torch.Tensor | None = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """A new tensor: placed and sharded as ``like`` is, or else whole and in main memory."""
        dtype = dtype or self.dtype(key)
        target = (
            torch.empty(self.shape(key), dtype=dtype, device='cpu')
            if like is None
            else empty_like(like, dtype)
        )
        self.read_into(key, target)
        return target

    def read_into(self, key: str, target: torch.Tensor) -> None:
        """Fills the local data of ``target``, reading only where stored blocks overlap it."""
        for origin, data in blocks_to_fill(target):
            for file, stored_key, offset, shape in self._tensors[key]['blocks']:
                start = [max(pair) for pair in zip(origin, offset, strict=True)]
                extent = [
                    min(origin[dim] + data.shape[dim], offset[dim] + shape[dim]) - start[dim]
                    for dim in range(data.ndim)
                ]
                if any(length <= 0 for length in extent):
                    continue
                source = window([at - base for at, base in zip(start, offset, strict=True)], extent)
                piece = self._piece(file, stored_key, source)
                if self.dtype(key).is_complex:
                    piece = torch.view_as_complex(piece.clone())
                data[window([at - base for at, base in zip(start, origin, strict=True)], extent)] = piece

    def _piece(self, file: str, key: str, index: tuple[slice, ...]) -> torch.Tensor:
        try:
            if file not in self._open:
                self._open[file] = safe_open(self._folder / file, framework='pt')
            return self._open[file].get_slice(key)[index] if index else self._open[file].get_tensor(key)
        except (OSError, SafetensorError) as error:
            raise DamagedError(f'Cannot read {file} of the checkpoint {self._folder}: {error}') from None


class Weights(Mapping[str, torch.Tensor]):
    """The tensors of a checkpoint's model by name. Each is read when it is looked up."""

    def __init__(self, folder: Path) -> None:
        self._part = Part(folder, 'model')
        nodes = tree.entries(self._part.tree)
        self._keys = {name: key for name, node in nodes.items() if (key := tree.tensor_key(node)) is not None}

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._part.read(self._keys[name])

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of a tensor, without reading it."""
        return self._part.shape(self._keys[name])

    def dtype(self, name: str) -> torch.dtype:
        """The dtype of a tensor, without reading it."""
        return self._part.dtype(self._keys[name])

    def read_into(self, name: str, target: torch.Tensor) -> None:
        """Fills ``target``, reading only this rank's shard if it is a DTensor."""
        self._part.read_into(self._keys[name], target)
