"""What a task is, and how it describes its tokens to the gates."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from imoe.arguments import PositiveFloat
from imoe.models.output import ModelOutput

if TYPE_CHECKING:
    from imoe.models.uni_perceiver.model import UniPerceiver


class Attributes(NamedTuple):
    """Four facts about a task and four about some of its tokens, in the order that released gates read."""

    input_has_vision: bool = False
    input_has_text: bool = False
    targets_have_vision: bool = False
    targets_have_text: bool = False
    is_visual: bool = False
    is_text: bool = False
    is_target: bool = False
    is_causal: bool = False


class Segment(NamedTuple):
    """Embedded tokens, ``[batch, length, hidden_size]``, that have the same attributes."""

    tokens: Tensor
    attributes: Attributes


class Task(nn.Module, ABC):
    """Turns a batch into sequences for the encoder, and what comes out into a loss.

    Args:
        temperature: The name of its learned temperature; by default the task's own name. Tasks may share one.
        loss_weight: The coefficient of its loss.

    Attributes:
        input_attributes: Those of the input sequence.
        target_attributes: Those of the candidates that it is compared with.
        name: Its key in the model's ``tasks``, and the name of its loss term. The model sets it.
        number: Its place there.
    """

    input_attributes: Attributes
    target_attributes: Attributes
    name: str
    number: int

    def __init__(self, temperature: str | None = None, loss_weight: PositiveFloat = 1.0) -> None:
        super().__init__()
        self.temperature, self.loss_weight = temperature, loss_weight

    @abstractmethod
    def forward(self, model: 'UniPerceiver', *args: Any, **batch: Any) -> ModelOutput:
        """The summed loss of a micro-batch, under the task's name."""

    @abstractmethod
    def loss_count(self, *args: Any, **batch: Any) -> int | Tensor:
        """How many things that loss sums over."""

    def bind_datasets(self, model: 'UniPerceiver', training: Any, evaluation: Any) -> None:
        """Take what the task needs from its data sets. Either may be None."""

    def describe(self) -> dict[str, Any]:
        """What a checkpoint must keep, as plain data, for the task to work without its data sets."""
        return {}

    def restore(self, model: 'UniPerceiver', description: dict[str, Any]) -> None:
        """Take up what ``describe`` gave."""
