"""Give a model that was built on the meta device its first weights, one part at a time."""

import copy
import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from imoe.errors import ConfigError
from imoe.layers.initialization import note_changed_layers
from imoe.layers.lora import first_adapter_value
from imoe.layers.modules import blocks_of
from imoe.layers.tuning import adapter_names
from imoe.logs import logger
from imoe.pretrained.lazy import Tensors
from imoe.pretrained.tuned import as_held
from imoe.seeding import preserving_random_state, seed_all


def replace_data(tensor: Tensor, data: Tensor) -> None:
    """Give a parameter or buffer data of any shape and device. It is in place, so tied weights stay tied."""
    is_parameter = isinstance(tensor, nn.Parameter)
    torch.utils.swap_tensors(tensor, nn.Parameter(data, tensor.requires_grad) if is_parameter else data)


def move_to_meta(model: nn.Module) -> nn.Module:
    """Free a real model's memory. Unlike ``to('meta')``, this leaves tied weights tied."""
    for parameter in model.parameters():
        replace_data(parameter, parameter.detach().to('meta'))
    return model.to('meta')


class Initializer:
    """Fills the parts of a meta model: each block, and the rest.

    A part's values depend on the seed and its name alone, so every layout starts from the same weights, and
    a rank can shard or skip one part before it makes the next. They come from calling ``reset_parameters`` on
    a copy of the model in which only that part is real. The model to be filled may have adapters, which are
    drawn by their names, and compressed weights, which are converted one at a time.

    Args:
        skipped: The parts that get zeros instead, because a checkpoint is about to fill them.
        transform: What the model to be filled has been through, and ``model`` has not. It is applied again
            to each such copy, so that it sees the part's values and can set its own.
        construct: Builds ``model`` whole. It is called only if ``reset_parameters`` leaves a tensor unset,
            which then gets the value that its constructor gave it.
    """

    def __init__(
        self,
        model: nn.Module,
        seed: int,
        skipped: Collection[str] = (),
        transform: Callable[[nn.Module], None] | None = None,
        construct: Callable[[], nn.Module] | None = None,
    ) -> None:
        note_changed_layers(model)  # A copy would not show it.
        self._template = copy.deepcopy(model)
        self._seed = seed
        self._transform = transform
        self._construct = construct
        self._constructed: dict[str, Tensor] = {}
        self._undrawn: dict[str, set[str]] = {part: set() for part in skipped}
        for name, module in model.named_modules():
            for attribute, value in vars(module).items():
                if isinstance(value, Tensor) and value.is_meta:
                    raise ConfigError('model', f'{name}.{attribute}'.lstrip('.') + f' {_UNREGISTERED}')

    @property
    def skips(self) -> bool:
        return bool(self._undrawn)

    def fill(self, model: nn.Module, part: str, device: torch.device) -> None:
        """Fill the block of that name, or with ``''`` all that lies outside the blocks."""
        is_skipped = part in self._undrawn
        values = {} if is_skipped else self._draw(model, part)
        adapters = set(adapter_names(model))
        for name, tensor in _tensors_of(model, part).items():
            if not tensor.is_meta:  # It is tied to a part that has been filled.
                continue
            if name in adapters:
                value = first_adapter_value(name, tensor, self._seed)
            elif is_skipped:
                self._undrawn[part].add(name)
                value = torch.zeros_like(tensor, device=device)
            else:
                value = _checked(name, values.pop(name)[...])
            replace_data(tensor, value.to(device))

    def draw_skipped(
        self, model: nn.Module, is_wanted: Callable[[Tensor], bool]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each wanted tensor that was skipped, which may be sharded by now, and the whole value it missed."""
        tensors = dict(_tensors(model))
        for part, undrawn in self._undrawn.items():
            wanted = sorted(name for name in undrawn if is_wanted(tensors[name]))
            values = self._draw(model, part) if wanted else {}
            undrawn.difference_update(wanted)
            for name in wanted:
                yield tensors[name], _checked(name, values[name][...])
            values.clear()  # Before the next part is drawn.

    def _draw(self, model: nn.Module, part: str) -> Tensors:
        for tensor in _tensors_of(self._template, part).values():
            replace_data(tensor, _blank(tensor))
        seed_all(self._seed, 'weights', part)
        drawn = self._template
        with torch.no_grad():
            drawn.reset_parameters()  # type: ignore[operator]
            self._complete(part)
        if self._transform:
            drawn = copy.deepcopy(drawn)
            self._transform(drawn)
        values: Tensors = {name: tensor.detach() for name, tensor in _tensors_of(drawn, part).items()}
        for tensor in _tensors_of(self._template, part).values():
            replace_data(tensor, torch.empty_like(tensor, device='meta'))
        return as_held(values, model)

    def _complete(self, part: str) -> None:
        for name, tensor in _tensors_of(self._template, part).items():
            if not (self._construct and _is_blank(tensor)):
                continue
            if not self._constructed:
                logger.warning(
                    f'The model is built whole, since no reset_parameters() sets {name}. To save memory, '
                    'give its module one that sets all its parameters and buffers.'
                )
                with preserving_random_state(torch.device('cpu')), _nan_for_empty():
                    self._constructed = dict(_tensors(self._construct()))
            value = self._constructed[name]
            tensor.copy_(value.where(tensor.isnan(), tensor) if tensor.is_floating_point() else value)


_UNREGISTERED = (
    'is a plain tensor. A model with blocks() and reset_parameters() is built on the meta device, so each of '
    'its tensors must be a parameter or a buffer.'
)
_UNSET_INTEGER = 113


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(model.named_parameters(), model.named_buffers())


def _tensors_of(model: nn.Module, part: str) -> dict[str, Tensor]:
    if not part:
        blocks = tuple(f'{name}.' for name in blocks_of(model))
        return {name: tensor for name, tensor in _tensors(model) if not name.startswith(blocks)}
    # By identity, since a weight that the block shares may be named after another part.
    inside = {id(tensor) for _, tensor in _tensors(model.get_submodule(part))}
    return {name: tensor for name, tensor in _tensors(model) if id(tensor) in inside}


def _blank(tensor: Tensor) -> Tensor:
    return torch.full_like(tensor, torch.nan if tensor.is_floating_point() else _UNSET_INTEGER, device='cpu')


def _is_blank(value: Tensor) -> bool:
    is_blank = value.isnan().any() if value.is_floating_point() else (value == _blank(value)).all()
    return bool(value.numel() and is_blank)


@contextmanager
def _nan_for_empty() -> Iterator[None]:
    """In this mode ``torch.empty`` gives NaN, so what the constructor leaves unset too is still noticed."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(before or 'warn')
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _checked(name: str, value: Tensor) -> Tensor:
    if value.dtype != torch.bool and _is_blank(value):  # No boolean can stand for unset.
        raise ConfigError('model', f'reset_parameters() leaves {name} unset. It must set all.')
    return value.detach()
