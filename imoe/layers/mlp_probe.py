"""Finds out what a user's MLP computes, by calling it with its linear layers intercepted.

Each linear layer answers with random numbers instead of its matmul. What the next one is given then shows the
wiring and the activation. No weight is read, so it works on the meta device and costs nothing at any width.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from imoe.errors import UserError
from imoe.ops.activations import Activation

_FORMS = 'down(act(up(x))) or down(act(gate(x)) * up(x)), with dropout before or after down'
# Each with its names in the expert op, alone and with a gate.
_ACTIVATIONS: Sequence[tuple[nn.Module, Activation | None, Activation | None]] = (
    (nn.GELU(), 'gelu', 'geglu'),
    (nn.GELU('tanh'), 'gelu_tanh', 'geglu_tanh'),
    (nn.SiLU(), None, 'swiglu'),
    (nn.ReLU(), None, None),
    (nn.LeakyReLU(), None, None),
    (nn.Tanh(), None, None),
    (nn.Sigmoid(), None, None),
)


class Projection(NamedTuple):
    """A linear layer by its name in the MLP, or one half of its outputs."""

    name: str
    half: int | None = None

    def of(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Its part of the layer's weight, bias or output."""
        return tensor if self.half is None else tensor.chunk(2, dim)[self.half]


@dataclass(frozen=True)
class MLPForm:
    """What an MLP computes.

    Attributes:
        projections: ``down``, ``up`` and, if it is gated, ``gate``.
        activation: An elementwise module.
        fused: The same as the expert op names it, if that has it.
    """

    projections: Mapping[str, Projection]
    activation: nn.Module
    fused: Activation | None
    hidden_dropout: float
    output_dropout: float


def linear_layers(module: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}


def probe_mlp(mlp: nn.Module) -> MLPForm:
    """The form of ``mlp``. Raises ``UserError`` with the reason if experts cannot compute the same."""
    linears = linear_layers(mlp)
    _check_parts(mlp, linears)
    modes = {module: module.training for module in mlp.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng([]), torch.device('cpu'):
            evaluation, training = (_Call(mlp.train(mode), linears) for mode in (False, True))
            for projections, activation, fused in _candidates(mlp, linears, down=training.order[-1]):
                if all(call.fits(projections, activation) for call in (evaluation, training)):
                    if any(evaluation.dropouts()):
                        raise UserError('it has dropout in evaluation mode too.')
                    return MLPForm(projections, activation, fused, *training.dropouts())
    finally:
        for module, mode in modes.items():
            module.training = mode
    raise UserError(f'it does not compute {_FORMS}. An unusual activation must be one of its submodules.')


def _check_parts(mlp: nn.Module, linears: Mapping[str, nn.Linear]) -> None:
    if len(linears) not in (2, 3):
        raise UserError(f'it has {len(linears)} of torch.nn.Linear, expected 2 or 3.')
    known = {f'{name}.{kind}' for name in linears for kind in ('weight', 'bias')}
    for name, _ in itertools.chain(mlp.named_parameters(), mlp.named_buffers()):
        if name not in known:
            raise UserError(f'it has {name}, and an expert has only linear layers.')
    if len({linear.bias is None for linear in linears.values()}) > 1:
        raise UserError('only some of its linear layers have a bias.')
    arguments = list(inspect.signature(mlp.forward).parameters)
    if len(arguments) != 1:
        raise UserError(f'its forward takes {", ".join(arguments)}, and experts take only the tokens.')


def _candidates(
    mlp: nn.Module, linears: Mapping[str, nn.Linear], down: str
) -> Iterator[tuple[dict[str, Projection], nn.Module, Activation | None]]:
    """Each wiring that the sizes allow, with each activation. Those of the expert op come first."""
    ups = [Projection(name) for name in linears if name != down]
    if len(ups) == 1 and linears[ups[0].name].out_features == 2 * linears[down].in_features:
        ups = [Projection(ups[0].name, half) for half in (0, 1)]
    own = [(module, None, None) for module in mlp.modules() if not list(module.parameters())]
    for activation, plain, gated in (*_ACTIVATIONS, *own, (nn.Identity(), None, None)):
        for order in itertools.permutations(ups):
            projections = dict(zip(('down', 'up', 'gate'), (Projection(down), *order), strict=False))
            yield projections, activation, gated if 'gate' in projections else plain


class _Call(TorchFunctionMode):
    """One call of an MLP in fp64, in which dropout is noted and left out.

    Attributes:
        order: The names of the linear layers, as they were called.
    """

    def __init__(self, mlp: nn.Module, linears: Mapping[str, nn.Linear]) -> None:
        super().__init__()
        self._names = {id(linear.weight): name for name, linear in linears.items()}
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._dropped: list[tuple[Tensor, float]] = []
        self._generator = torch.Generator().manual_seed(0)
        self.order: list[str] = []
        widths = dict.fromkeys(linear.in_features for linear in linears.values())
        failures = []
        for width in widths:  # Which layer comes first is not known yet.
            self._x = self._random(width)
            try:
                self._result = self._run(mlp)
                break
            except Exception as error:  # It is the user's code.
                failures.append(error)
        else:
            raise UserError(f'it fails on [batch, length, width] tokens: {failures[0]}') from failures[0]
        if sorted(self.order) != sorted(linears):
            raise UserError('it does not call each of its linear layers once.')
        if (found := linears[self.order[-1]].out_features) != width:
            raise UserError(f'it maps a width of {width} to {found}, and experts keep the width.')

    def _run(self, mlp: nn.Module) -> Any:
        self.order.clear()
        self._dropped.clear()
        with self:
            return mlp(self._x.clone())

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            if kwargs['training'] and kwargs['p']:
                self._dropped.append((args[0].clone(), kwargs['p']))
            return args[0]
        if func is F.linear and len(args) > 1 and id(args[1]) in self._names:
            x, weight, *_ = args
            if x.shape[-1] != weight.shape[1]:
                raise ValueError(f'a linear layer of {weight.shape[1]} inputs is given {x.shape[-1]}.')
            name = self._names[id(weight)]
            self.order.append(name)
            self._inputs[name] = x.clone()
            self._outputs[name] = self._random(len(weight))
            return self._outputs[name].view(*x.shape[:-1], -1).clone()
        return func(*args, **kwargs)

    def fits(self, projections: Mapping[str, Projection], activation: nn.Module) -> bool:
        """Whether the MLP did just what that form does."""
        down = projections['down'].name
        up = {role: part.of(self._outputs[part.name], -1) for role, part in projections.items()}
        try:
            hidden = activation(up.get('gate', up['up']).clone())
            hidden = hidden * up['up'] if 'gate' in up else hidden
        except (RuntimeError, TypeError, ValueError):  # A submodule that is no activation.
            return False
        pairs = [(self._inputs[name], hidden if name == down else self._x) for name in self.order]
        pairs.append((self._result, self._outputs[down]))
        if not isinstance(self._result, Tensor) or self._result.shape != self._x.shape:
            return False
        return all(_is_close(*pair) for pair in pairs) and _is_elementwise(activation, up['up'])

    def dropouts(self) -> tuple[float, float]:
        """The probabilities on the input of the down projection and on its output."""
        down = self.order[-1]
        kept = [1.0, 1.0]
        for dropped, probability in self._dropped:
            places = [_is_close(dropped, tensors[down]) for tensors in (self._inputs, self._outputs)]
            if not any(places):
                raise UserError('it has dropout elsewhere than just before or after its last linear layer.')
            kept[places.index(True)] *= 1 - probability
        return round(1 - kept[0], 12), round(1 - kept[1], 12)

    def _random(self, width: int) -> Tensor:
        """Tokens from small to large, so that a clamp shows too."""
        scales = torch.logspace(-1, 1.5, 12, dtype=torch.float64).view(3, 4, 1)
        return scales * torch.randn(3, 4, width, generator=self._generator, dtype=torch.float64)


def _is_close(found: Any, expected: Tensor) -> bool:
    """An MLP may flatten its tokens, or convert them to fp32."""
    if not isinstance(found, Tensor) or found.is_meta or found.numel() != expected.numel():
        return False
    return torch.allclose(found.double().flatten(), expected.double().flatten(), rtol=1e-5, atol=1e-5)


def _is_elementwise(activation: nn.Module, x: Tensor) -> bool:
    """Expert parallelism regroups the tokens, and finer experts each have a slice of the width."""
    return _is_close(activation(x.reshape(-1, 1).clone()), activation(x.clone()))
