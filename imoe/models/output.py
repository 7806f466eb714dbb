"""What a model hands to the engine."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from imoe.layers import RoutingSums


class ModelOutput(NamedTuple):
    """The result of ``model(**batch)``.

    A model that returns this also defines ``loss_counts(**batch)``, which gives, from the batch alone, how
    many things each loss term sums over. The engine adds those counts up over all micro-batches and ranks
    before the first backward pass, and minimises the sum of ``losses[name] / count[name]``. The gradient is
    then the same however the batch was split.

    Attributes:
        losses: Loss terms by name, each a **sum** (not a mean) with its coefficient applied. In evaluation
            mode a model leaves out regularisers such as the balancing loss.
        logs: Scalars that are only logged, as means over the rows of the batch.
        routing: What each token-routed layer returned, by the layer's name in ``named_modules()``.
        predictions: Whatever the evaluation metrics read.
    """

    losses: Mapping[str, Tensor]
    logs: Mapping[str, Tensor] = {}
    routing: Mapping[str, RoutingSums] = {}
    predictions: Any = None
