"""A fixed list of texts that every input is compared with."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from imoe.models.uni_perceiver.attributes import Segment
from imoe.models.uni_perceiver.embedding import pad
from imoe.models.uni_perceiver.gathering import AllGather
from imoe.tensors import upload

if TYPE_CHECKING:
    from imoe.models.uni_perceiver.model import UniPerceiver
    from imoe.models.uni_perceiver.task import Task


class TargetSet:
    """Candidate texts, whose features are computed afresh in training and kept in evaluation.

    A task that holds one as an attribute drops the kept features whenever an evaluation begins.

    Args:
        names: The texts.
        ids: The tokens of each. By default the model's vocabulary gives them on first use.
    """

    def __init__(self, names: Sequence[str], ids: Sequence[Sequence[int]] | None = None) -> None:
        self.names = list(names)
        self._padded = None if ids is None else pad(ids, 'cpu')
        self._kept: tuple[tuple, Tensor] | None = None

    def features(self, model: 'UniPerceiver', task: 'Task', split: bool = False) -> Tensor:
        """``[candidates, hidden_size]``. With ``split``, each rank encodes only its shard in training."""
        if self._padded is None:
            with torch.inference_mode(False):  # Training may follow.
                self._padded = pad(self._tokenize(model), 'cpu')
        count = len(self._padded[0])
        model.prompts.check_candidates(task.name, count)
        rows = torch.arange(count, device='cpu')
        if not (model.training or torch.is_grad_enabled()):
            stamp = task.name, _stamp(model)
            if self._kept is None or self._kept[0] != stamp:
                self._kept = stamp, self._encode(model, task, rows)
            return self._kept[1]
        self.forget()
        if not (split and model.training and dist.is_initialized()):
            return self._encode(model, task, rows)
        shard = -(-count // dist.get_world_size())
        rows = (dist.get_rank() * shard + rows[:shard]).clamp(max=count - 1)  # Equal shards.
        return AllGather.apply(self._encode(model, task, rows))[:count]

    def forget(self) -> None:
        """Drop the kept features."""
        self._kept = None

    def _tokenize(self, model: 'UniPerceiver') -> list[list[int]]:
        return [model.vocabulary.encode(name) for name in self.names]

    def _encode(self, model: 'UniPerceiver', task: 'Task', rows: Tensor) -> Tensor:
        assert self._padded is not None
        ids, real = (upload(tensor[rows], model.device) for tensor in self._padded)
        segment = Segment(model.embedding.text(ids), task.target_attributes)
        hidden = model.encode(task, [segment], real, candidates=upload(rows, model.device))
        return model.head(hidden[:, 0])


class WholeVocabulary(TargetSet):
    """Every token of the model, each as a text of its own. A candidate's number is its id."""

    def __init__(self) -> None:
        super().__init__(())

    def _tokenize(self, model: 'UniPerceiver') -> list[list[int]]:
        return [[token, model.vocabulary.end_id] for token in range(model.vocabulary.size)]


def _stamp(model: 'UniPerceiver') -> tuple:
    """Changes when a weight is written or converted, or the precision changes."""
    kind = model.device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    tensors = itertools.chain(model.parameters(), model.buffers())
    return model.device, autocast, [(t.dtype, t.is_inference() or t._version) for t in tensors]
