"""Beam search, and what the encoder remembers between its steps."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from imoe.layers.attention import KeyValueCache


class Memory:
    """Each layer's keys and values, and the summaries of gates that read the context.

    Args:
        room: How many tokens may follow those of the first pass.
    """

    def __init__(self, room: int) -> None:
        self.summaries: dict[nn.Module, Tensor] = {}
        self._room = room
        self._caches: dict[str, KeyValueCache] = {}

    @property
    def length(self) -> int:
        return next(iter(self._caches.values())).length

    def cache(self, layer: str, arriving: int) -> KeyValueCache:
        """That of a layer, which is about to be given ``arriving`` tokens."""
        return self._caches.setdefault(layer, KeyValueCache(arriving + self._room))

    def select(self, rows: Tensor) -> None:
        """Go on with these rows. All inputs keep their order, and have equally many."""
        for cache in self._caches.values():
            cache.select(rows)

    def drop_last(self) -> None:
        """Forget the latest token."""
        for cache in self._caches.values():
            cache.length -= 1


def beam_search(
    step: Callable[[Tensor, Tensor], Tensor],
    start: Tensor,
    *,
    beam_size: int,
    max_steps: int,
    end_id: int,
    length_penalty: float,
    stop_early: bool,
) -> Tensor:
    """The best continuation of each input, ``[batch, steps]``. One that has ended repeats ``end_id``.

    Args:
        step: From the hypotheses ``[rows, steps so far]``, and the row of the last call that each continues,
            to the logits of their next tokens.
        start: ``[batch, 0]``, the empty hypotheses.
        beam_size: How many are kept of each input.
        max_steps: The most tokens in one.
        end_id: The token that ends one.
        length_penalty: In the end, each score is divided by its length to this power.
        stop_early: Whether ``step`` may be left uncalled once all have ended.
    """
    ids, scores = start, torch.zeros(len(start), 1, device=start.device)  # [batch, hypotheses]
    inputs = parents = torch.arange(len(start), device=start.device)
    ended = torch.zeros_like(inputs, dtype=torch.bool)
    for _ in range(max_steps):
        gains = step(ids, parents).log_softmax(-1).masked_fill(ended[:, None], -torch.inf)
        gains[:, end_id].masked_fill_(ended, 0)
        width, tokens = scores.shape[1], gains.shape[1]
        totals = (scores.reshape(-1, 1) + gains).view(len(inputs), -1)
        scores, best = totals.topk(min(beam_size, width * tokens))
        parents = (inputs[:, None] * width + best // tokens).flatten()
        ids = torch.cat([ids[parents], (best % tokens).reshape(-1, 1)], 1)
        ended = ids[:, -1] == end_id
        if stop_early and ended.all():
            break
    ids = ids.unflatten(0, scores.shape)
    return ids[inputs, (scores / ((ids != end_id).sum(-1) + 1) ** length_penalty).argmax(1)]
