"""A whole update of a small Mixtral through the Runner, beside transformers' model in a bare loop.

python -m benchmarks.lm_update [--device cuda] [--rounds N] [--no-compile]

All start from the same weights and see the same batches, with the load-balancing loss, clipping and fused
AdamW. The Runner's time includes reading the batch and all its default hooks.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import MixtralForCausalLM

from benchmarks.harness import PeakMemory, now
from benchmarks.report import Row, duration, figure, options, show, size
from imoe.builder import build_runner
from imoe.engine import Hook, Runner
from imoe.registry import DATASETS, HOOKS

VOCABULARY, HIDDEN, LAYERS, HEADS, KV_HEADS, EXPERTS, WIDTH, TOP_K = 8192, 256, 4, 4, 2, 32, 128, 4
ROWS, LENGTH, LR = 8, 512, 1e-4


@DATASETS.register_module()
class RandomTokens:
    def __len__(self) -> int:
        return 1 << 20

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        ids = torch.randint(VOCABULARY, (LENGTH,))
        return {'input_ids': ids, 'labels': ids}


class Peer:
    """transformers' model with an optimizer of its own. A call makes one update and returns the loss."""

    def __init__(self, folder: Path, device: torch.device, compiled: bool) -> None:
        self.model = MixtralForCausalLM.from_pretrained(folder, experts_implementation='grouped_mm')
        self.model.to(device).train()
        if compiled:
            self.model.compile()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LR, fused=True)

    def __call__(self, ids: Tensor) -> Tensor:
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
            loss = self.model(ids, labels=ids, output_router_logits=True, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


@HOOKS.register_module()
class Peers(Hook):
    """Runs the peers and the floor between the Runner's updates. The last update measures memory instead."""

    priority = 'LOWEST'

    def __init__(self, with_compiled: bool) -> None:
        self.with_compiled = with_compiled

    def before_train(self, runner: Runner) -> None:
        self.device, folder = runner.world.device, runner.work_dir / 'peer'
        runner.model.save_pretrained(folder)  # type: ignore[operator]
        self.peers = {'peer': Peer(folder, self.device, compiled=False)}
        if self.with_compiled:
            self.peers['compiled'] = Peer(folder, self.device, compiled=True)
        self.floor = matmuls_alone(self.device)
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.memory = {name: PeakMemory(self.device) for name in ('imoe', 'peer')}
        self.started = now(self.device)

    def after_train_iter(self, runner: Runner) -> None:
        ids = runner.micro_batches[0].data['input_ids'].to(self.device)
        if runner.iter == runner.total_iters:
            self.memory['imoe'].stop()
            self.memory['peer'].start()
            self.peers['peer'](ids)
            self.memory['peer'].stop()
            return
        self.lap('imoe')
        for name, peer in self.peers.items():
            loss = peer(ids).item()
            self.lap(name)
            if abs(loss - runner.metrics['loss']) > (1e-3 if self.device.type == 'cpu' else 5e-2):
                raise RuntimeError(f'the losses differ: {runner.metrics["loss"]} and {loss}')
        self.floor()
        self.lap('floor')
        if runner.iter == runner.total_iters - 1:
            runner.optimizer.zero_grad()
            self.memory['imoe'].start()

    def lap(self, name: str) -> None:
        """Charges the time since the last lap to ``name``."""
        started, self.started = self.started, now(self.device)
        self.seconds[name].append(self.started - started)


def matmuls_alone(device: torch.device) -> Callable[[], None]:
    """The floor: each matmul and its two in backward, less the half that causal masks skip."""
    tokens, head = ROWS * LENGTH, HIDDEN // HEADS
    routed = tokens * TOP_K // EXPERTS
    layer = [(1, tokens, HIDDEN, 2 * HIDDEN + 2 * KV_HEADS * head + EXPERTS)]
    layer += [(EXPERTS, routed, HIDDEN, 2 * WIDTH), (EXPERTS, routed, WIDTH, HIDDEN)]
    layer += [(ROWS * HEADS, LENGTH, head, LENGTH // 2), (ROWS * HEADS, LENGTH, LENGTH // 2, head)]
    dtype = torch.float32 if device.type == 'cpu' else torch.bfloat16
    matmuls = []
    for batch, m, k, n in [*layer * LAYERS, (1, tokens, HIDDEN, VOCABULARY)]:
        a, b, c = (
            torch.randn(batch, *sides, device=device, dtype=dtype) for sides in ((m, k), (k, n), (m, n))
        )
        matmuls += [(left, right, left @ right) for left, right in ((a, b), (c, b.mT), (a.mT, c))]

    def run() -> None:
        for left, right, out in matmuls:
            torch.bmm(left, right, out=out)

    return run


def parser() -> argparse.ArgumentParser:
    parser = options(__doc__, rounds=7)
    parser.add_argument('--no-compile', action='store_true', help='leave out the peer under torch.compile')
    return parser


def figures(args: argparse.Namespace) -> Iterator[Row]:
    device, rounds, on_cpu = args.device, args.rounds, args.device == 'cpu'
    sizes = dict(vocab_size=VOCABULARY, hidden_size=HIDDEN, num_layers=LAYERS, ffn_hidden_size=WIDTH)
    moe = dict(num_experts=EXPERTS, top_k=TOP_K, aux_loss='pooled')
    with tempfile.TemporaryDirectory() as folder:
        config = dict(
            model=dict(type='MoELM', num_heads=HEADS, num_kv_heads=KV_HEADS, moe=moe, **sizes),
            train_data=dict(dataset=dict(type='RandomTokens'), batch_size=ROWS),
            optimizer=dict(type='AdamW', lr=LR, fused=True),
            optimizer_config=dict(grad_clip=dict(max_norm=1.0)),
            custom_hooks=[dict(type='Peers', with_compiled=not args.no_compile)],
            by_iter=True,
            total_iters=rounds + 2,
            bf16=device == 'cuda',
            model_device=device,
            log_level='WARNING',
            seed=0,
            work_dir=folder,
        )
        runner = build_runner(config)
        runner.train()
    (peers,) = (hook for hook in runner.hooks if isinstance(hook, Peers))
    seconds = {name: statistics.median(times[1:]) for name, times in peers.seconds.items()}
    ours, theirs, floor = (seconds[name] for name in ('imoe', 'peer', 'floor'))
    times = duration(ours), f'transformers {duration(theirs)}', duration(floor)
    yield figure('speed', *times, ratio=theirs / ours, at_least=2.0 if on_cpu else None)
    if compiled := seconds.get('compiled'):
        peer = f'transformers compiled {duration(compiled)}'
        yield figure('against torch.compile, speed', times[0], peer, times[2], ratio=compiled / ours)
    target = 0.85 if on_cpu else None
    yield figure("floor's throughput", times[0], '', times[2], ratio=floor / ours, at_least=target)
    ours, theirs = (peers.memory[name].bytes for name in ('imoe', 'peer'))
    yield figure('peak memory', size(ours), f'transformers {size(theirs)}', ratio=ours / theirs, at_most=0.6)


if __name__ == '__main__':
    show(parser(), figures)
