"""What a metric is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any


class Metric(ABC):
    """Turns a model's predictions into named numbers.

    A metric keeps no state. Evaluation calls ``collect`` on each batch, on whichever rank has it, then
    ``compute`` on all the results in the dataset's order, so each sample counts once on any number of ranks.
    """

    @abstractmethod
    def collect(self, predictions: Any, batch: Any) -> Any:
        """What ``compute`` needs of this batch. Keep it small; tensors are moved to the CPU."""

    @abstractmethod
    def compute(self, results: list[Any]) -> Mapping[str, float]:
        """The values over the whole dataset. Before training it may get one batch, to learn their names."""
