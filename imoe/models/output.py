"""What a model hands to the engine."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from imoe.layers import RoutingSums


class Spread(NamedTuple):
    """A value for ``logs``: the standard deviation of some vectors, averaged over their channels.

    The engine pools the vectors of all micro-batches and ranks, which a mean of deviations would not do.

    Attributes:
        sums: ``[3, channels]`` in fp64: the count, the sum and the sum of squares.
    """

    sums: Tensor

    @classmethod
    def of(cls, vectors: Tensor) -> 'Spread':
        """From ``[count, channels]``."""
        count, vectors = len(vectors), vectors.detach()
        mean = vectors.sum(0) / max(count, 1)
        # Centred first, or a small spread around a large mean would be lost to rounding.
        squares, mean = (vectors - mean).square_().sum(0).double(), mean.double()
        return cls(torch.stack([torch.full_like(mean, count), count * mean, squares + count * mean**2]))

    def __float__(self) -> float:
        count, total, squares = self.sums
        variance = (squares - total**2 / count.clamp(min=1)) / (count - 1).clamp(min=1)
        return (variance.clamp(min=0) + 1e-6).sqrt().mean().item()


class ModelOutput(NamedTuple):
    """The result of ``model(**batch)``.

    A model that returns this also defines ``loss_counts(**batch)``, which gives, from the batch alone, how
    many things each loss term sums over. The engine adds those counts up over all micro-batches and ranks
    before the first backward pass, and minimises the sum of ``losses[name] / count[name]``. The gradient is
    then the same however the batch was split.

    Attributes:
        losses: Loss terms by name, each a **sum** (not a mean) with its coefficient applied. In evaluation
            mode a model leaves out regularisers such as the balancing loss.
        logs: Scalars that are only logged, as means over the rows of the batch, or each a ``Spread``.
        routing: What each token-routed layer returned, by the layer's name in ``named_modules()``.
        predictions: Whatever the evaluation metrics read.
    """

    losses: Mapping[str, Tensor]
    logs: Mapping[str, Tensor | Spread] = {}
    routing: Mapping[str, RoutingSums] = {}
    predictions: Any = None
