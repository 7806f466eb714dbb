"""A language model as a chain of stages, each of which works on one stretch of the sequences."""

import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from imoe.layers import MoE, RoutingSums
from imoe.parallel.collectives import all_reduce

_ENDS = ('embedding', 'norm', 'head')


class Tokens(NamedTuple):
    """One rank's stretch of a micro-batch. Only ``attention_mask`` spans whole sequences."""

    ids: Tensor
    targets: Tensor
    mask: Tensor
    attention_mask: Tensor | None
    positions: Tensor


def cut_tokens(model: Any, batches: Sequence[Mapping[str, Tensor]], rank: int, ranks: int) -> list[Tokens]:
    """Pad the batches to one shape, which a pipeline needs, and keep stretch ``rank`` of ``ranks``."""
    inputs = [model.token_inputs(**batch) for batch in batches]
    rows = max(len(ids) for ids, *_ in inputs)
    length = -(-max(ids.shape[1] for ids, *_ in inputs) // ranks)
    stretch = slice(rank * length, (rank + 1) * length)

    def pad(x: Tensor, value: int) -> Tensor:
        return F.pad(x, (0, length * ranks - x.shape[1], 0, rows - len(x)), value=value)

    return [
        Tokens(
            pad(ids, 0)[:, stretch],
            pad(targets, -100)[:, stretch],
            pad(torch.ones_like(ids, dtype=torch.bool) if mask is None else mask, 0)[:, stretch],
            None if attention_mask is None else pad(attention_mask, 1),  # Causal attention hides the padding.
            torch.arange(stretch.start, stretch.stop, device=ids.device),
        )
        for ids, targets, mask, attention_mask in inputs
    ]


class Job(NamedTuple):
    """A micro-batch, waiting for a stage.

    Attributes:
        context: Goes around the forward pass.
        finish: Takes the stage's loss terms, which only the last has, and its routing sums. What it returns
            is the last stage's output.
    """

    tokens: Tokens
    context: Callable[[], AbstractContextManager]
    finish: Callable[[dict[str, Tensor], dict[str, RoutingSums]], Any]


class Stage(nn.Module):
    """The model with all but some parts removed. It shares those parts with the model.

    Every rank reads the data itself, so only two tensors travel from stage to stage: the hidden states, and
    the routing sums so far, from which the last stage makes the auxiliary losses.

    Attributes:
        jobs: What the next forward passes work on. Every schedule takes micro-batches in order.
        carry_size: The length of the second tensor, which is fp32.
        dtype: The type in which the hidden states travel.
    """

    def __init__(
        self, model: Any, index: int, count: int, context: ProcessGroup | None, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.index, self.count, self._context, self.dtype = index, count, context, dtype
        self.jobs: deque[Job] = deque()
        experts = max((m.num_experts for m in model.modules() if isinstance(m, MoE)), default=0)
        self.carry_size = 2 + 2 * experts
        names = list(model.layers)
        own = names[index * len(names) // count : (index + 1) * len(names) // count]
        self.part = copy.copy(model)
        self.part._modules = dict(model._modules)
        self.part.layers = nn.ModuleDict({name: model.layers[name] for name in own})
        for name, holder in zip(_ENDS, (0, count - 1, count - 1), strict=True):
            if index != holder:
                setattr(self.part, name, None)

    def forward(self, hidden: Tensor | None = None, carry: Tensor | None = None) -> Any:
        tokens, context, finish = self.jobs.popleft()
        with context():
            inputs = tokens.ids if hidden is None else hidden.float()
            x, routing = self.part.features(inputs, tokens.mask, tokens.attention_mask, tokens.positions)
            if carry is None:
                carry = x.new_zeros(self.carry_size, dtype=torch.float32)
            for sums in routing.values():
                carry = carry + torch.cat(
                    [sums.aux_loss[None], sums.z_loss[None], sums.probabilities, sums.counts]
                )
            if self.index < self.count - 1:
                finish({}, routing)
                # Even a frozen or dense stage must take gradients, since the next one sends them.
                return _differentiable(x.to(self.dtype).contiguous()), _differentiable(carry.float())
            # The zero gives the carry a gradient where no term reads it.
            losses = {'cross_entropy': self.part.head(x, tokens.targets) + 0 * carry[0]}
            if self.part.training:
                losses |= self.part.routing_loss([self._unpack(carry)])
            return finish(losses, routing)

    def _unpack(self, carry: Tensor) -> RoutingSums:
        probabilities, counts = carry[2:].view(2, len(carry) // 2 - 1)
        counts = all_reduce(counts, self._context) if self._context else counts.detach()
        unused = counts.new_zeros(())
        return RoutingSums(counts, unused, unused, unused, probabilities, carry[0], carry[1])


def keep_only(model: Any, stages: Sequence[Stage]) -> None:
    """Remove from ``model`` what none of this rank's stages holds."""
    for name in list(model.layers):
        if not any(name in stage.part.layers for stage in stages):
            del model.layers[name]
    for name in _ENDS:
        if all(getattr(stage.part, name) is None for stage in stages):
            setattr(model, name, None)


def _differentiable(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad or not torch.is_grad_enabled() else tensor.detach().requires_grad_()
