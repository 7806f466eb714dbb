"""Times forward plus backward of one MoE layer, beside transformers' and beside its matmuls alone.

python -m benchmarks.moe_layer [--device cuda] [--shape TOKENS HIDDEN WIDTH EXPERTS K] [--rounds N]
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from imoe import ops
from imoe.layers import MoE

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it also runs as a plain script.
from benchmarks.harness import saved_bytes, time_interleaved
from benchmarks.report import Row, duration, figure, options, positive, show, size


class Shape(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int
    top_k: int

    def __str__(self) -> str:
        return str(tuple(self))


class Targets(NamedTuple):
    speed: float | None = None
    floor_rate: float | None = None
    skewed: float | None = None
    kept: float | None = None
    bandwidth: float | None = None
    published: float | None = None  # SonicMoE's TFLOP/s on an H100.


SHAPES = {
    'cpu': {
        Shape(4096, 512, 1792, 8, 2): Targets(1.25, 0.9, 1.15, 0.5),
        Shape(4096, 768, 256, 128, 8): Targets(1.7, 0.9, 1.15, 0.25),
        Shape(4096, 512, 128, 64, 8): Targets(1.8, 0.9, 1.15, 0.25),
    },
    'cuda': {
        Shape(40960, 768, 256, 128, 8): Targets(speed=1.3, bandwidth=0.75, published=350),
        Shape(24576, 1536, 1024, 32, 2): Targets(speed=1.3, bandwidth=0.75, published=470),
    },
}
DTYPES = {'cpu': torch.float32, 'cuda': torch.bfloat16}


def peer_of(layer: MoE, shape: Shape) -> nn.Module:
    """transformers' block on ``grouped_mm``, with the weights of ``layer``."""
    sizes = {'hidden_size': shape.hidden, 'intermediate_size': shape.width}
    sizes |= {'num_local_experts': shape.experts, 'num_experts_per_tok': shape.top_k}
    peer = MixtralSparseMoeBlock(MixtralConfig.from_dict({**sizes, 'experts_implementation': 'grouped_mm'}))
    weights = {
        'gate.weight': layer.router.weight,
        'experts.gate_up_proj': layer.experts.up_weight.flatten(1, 2),
        'experts.down_proj': layer.experts.down_weight,
    }
    peer.load_state_dict(weights)
    return peer.to(layer.router.weight)


def matmuls_alone(layer: MoE, shape: Shape) -> Callable[[], None]:
    """The floor: the layer's six batched matmuls, evenly loaded, into outputs that already exist."""
    up_weight, down_weight = (
        layer.experts.up_weight.detach().flatten(1, 2),
        layer.experts.down_weight.detach(),
    )
    rows = shape.tokens * shape.top_k // shape.experts
    x, up, hidden = (
        up_weight.new_empty(shape.experts, rows, width).normal_()
        for width in (shape.hidden, 2 * shape.width, shape.width)
    )
    pairs = [(x, up_weight.mT), (hidden, down_weight.mT), (x, down_weight), (up, up_weight)]
    pairs += [(x.mT, hidden), (up.mT, x)]
    outputs = [left @ right for left, right in pairs]

    def run() -> None:
        for (left, right), out in zip(pairs, outputs, strict=True):
            torch.bmm(left, right, out=out)

    return run


def skew(x: Tensor, layer: MoE) -> Tensor:
    """``x`` with nine tenths of its tokens moved so far that they choose expert 0."""
    direction = layer.router.weight[0].detach()
    skewed = x.detach().clone()
    skewed[:, : x.shape[1] * 9 // 10] += 5 * direction / direction.square().sum()
    return skewed.requires_grad_()


def measure_layer(shape: Shape, device: str, rounds: int, targets: Targets) -> Iterator[Row]:
    torch.manual_seed(0)
    layer = MoE(shape.hidden, shape.width, shape.experts, shape.top_k).to(device, DTYPES[device])
    peer = peer_of(layer, shape)
    x = torch.randn(1, shape.tokens, shape.hidden, device=device, dtype=DTYPES[device], requires_grad=True)
    grad, skewed = torch.randn_like(x), skew(x, layer)
    with torch.no_grad():  # The mean, because in half precision the two routers break near ties differently.
        expected = peer(x)
        if (layer(x)[0] - expected).abs().mean() > (1e-3 if device == 'cpu' else 0.1) * expected.abs().mean():
            raise RuntimeError(f'the two layers compute different things at {shape}')

    def differentiate(module: nn.Module, output: Tensor, tokens: Tensor) -> object:
        return torch.autograd.grad(output, [tokens, *module.parameters()], grad)

    candidates: dict[str, Callable[[], object]] = {
        'imoe': lambda: differentiate(layer, layer(x)[0], x),
        'peer': lambda: differentiate(peer, peer(x), x),
        'floor': matmuls_alone(layer, shape),
        'skewed': lambda: differentiate(layer, layer(skewed)[0], skewed),
    }
    seconds = _time(candidates, rounds, device, repeats=5)
    ours, theirs, floor, uneven = (seconds[name] for name in ('imoe', 'peer', 'floor', 'skewed'))
    times = duration(ours), f'transformers {duration(theirs)}', duration(floor)
    yield figure(f'{shape}, speed', *times, ratio=theirs / ours, at_least=targets.speed)
    yield figure(
        f"{shape}, floor's throughput",
        times[0],
        '',
        times[2],
        ratio=floor / ours,
        at_least=targets.floor_rate,
    )
    if targets.published:
        reached = 18 * shape.tokens * shape.top_k * shape.hidden * shape.width / ours / 1e12
        rates = f'{reached:.0f}', f'SonicMoE, published {targets.published}'
        yield figure(f'{shape}, TFLOP/s', *rates, ratio=reached / targets.published, at_least=1.0)
    times = duration(uneven), f'even load {duration(ours)}', ''
    yield figure(f'{shape}, time when skewed', *times, ratio=uneven / ours, at_most=targets.skewed)
    ours, theirs = (
        saved_bytes(lambda: layer(x), layer.parameters()),
        saved_bytes(lambda: peer(x), peer.parameters()),
    )
    sizes = size(ours), f'transformers {size(theirs)}'
    yield figure(f'{shape}, bytes kept', *sizes, ratio=ours / theirs, at_most=targets.kept)


def measure_permutations(shape: Shape, device: str, rounds: int, targets: Targets) -> Iterator[Row]:
    """The bytes per second that ``gather`` and ``combine`` must move, as a share of those of a copy."""
    scores = torch.rand(shape.tokens, shape.experts, device=device)
    weights, expert_ids = scores.topk(shape.top_k)
    x = torch.randn(shape.tokens, shape.hidden, device=device, dtype=DTYPES[device])
    grouping = ops.group_by_expert(expert_ids, shape.experts)
    rows = ops.gather(x, grouping)
    calls: dict[str, Callable[[], object]] = {
        'group': lambda: ops.group_by_expert(expert_ids, shape.experts),
        'copy': functools.partial(torch.empty_like(rows).copy_, rows),
        'gather': lambda: ops.gather(x, grouping),
        'combine': lambda: ops.combine(rows, weights, grouping),
    }
    seconds = _time(calls, rounds, device, repeats=20)
    ideal = seconds['copy'] * (rows.nbytes + x.nbytes) / (2 * rows.nbytes)
    yield Row(f'{shape}, grouping', duration(seconds['group']))
    for name in ('gather', 'combine'):
        times = duration(seconds[name]), '', duration(ideal)
        yield figure(
            f"{shape}, {name}'s bandwidth", *times, ratio=ideal / seconds[name], at_least=targets.bandwidth
        )


def _time(calls: dict[str, Callable[[], object]], rounds: int, device: str, repeats: int) -> dict[str, float]:
    """On a GPU the calls are repeated back to back, so that the host runs ahead, as it does in training."""
    repeats = repeats if device == 'cuda' else 1
    seconds = time_interleaved({name: _repeat(call, repeats) for name, call in calls.items()}, rounds, device)
    return {name: total / repeats for name, total in seconds.items()}


def _repeat(call: Callable[[], object], times: int) -> Callable[[], None]:
    def run() -> None:
        for _ in range(times):
            call()

    return run


def parser() -> argparse.ArgumentParser:
    parser = options(__doc__, rounds=7)
    parser.add_argument('--shape', type=positive, nargs=5, action='append', metavar=Shape._fields)
    return parser


def figures(args: argparse.Namespace) -> Iterator[Row]:
    known = SHAPES[args.device]
    yield Row(
        'kernels in use', f'{ops.backend(args.device)}, {str(DTYPES[args.device]).removeprefix("torch.")}'
    )
    for shape in [Shape(*sizes) for sizes in args.shape] if args.shape else known:
        for measure in (measure_layer, measure_permutations):
            yield from measure(shape, args.device, args.rounds, known.get(shape, Targets()))


if __name__ == '__main__':
    show(parser(), figures)
