"""How a task describes its tokens to the gates."""

from typing import NamedTuple

from torch import Tensor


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


# Released weights read words with these, whichever task asks for them.
WORD_TARGETS = Attributes(
    input_has_vision=True, input_has_text=True, targets_have_text=True, is_text=True, is_target=True
)
TEXT_INPUTS = Attributes(input_has_text=True, targets_have_text=True, is_text=True)
