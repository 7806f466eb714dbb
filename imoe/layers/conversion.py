"""How a module starts from weights of another form, such as experts from a dense layer.

``load_from`` calls ``conversions(offered)`` on each module that has it. ``offered(name)`` is the shape of the
source's tensor of that name within the module, or None. The result maps the module's own names to recipes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Shapes = Callable[[str], tuple[int, ...] | None]


class Conversion(NamedTuple):
    """A recipe for one tensor.

    Attributes:
        sources: The names of the tensors that it is made from.
        make: Takes those tensors, and returns the whole result.
        verb: For the log, such as ``'upcycled'``.
    """

    sources: Sequence[str]
    make: Callable[..., Tensor]
    verb: str
