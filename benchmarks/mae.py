"""One update of MAE ViT-B/16 against transformers' ViTMAEForPreTraining: forward, backward and fused AdamW.

Both get the same pictures and the normalised loss; transformers uses its fused attention. On a CPU it needs
about 6 GB of memory.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from imoe.models import MAE

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it also runs as a plain script.
from benchmarks.harness import time_interleaved
from benchmarks.report import Row, duration, figure, options, positive, show


def update_of(model: nn.Module, loss: Callable[[], Tensor], device: str) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, betas=(0.9, 0.95), fused=True)

    def update() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == 'cuda'):
            value = loss()
        value.backward()
        optimizer.step()

    return update


def parser() -> argparse.ArgumentParser:
    parser = options(__doc__, rounds=5)
    parser.add_argument('--batch-size', type=positive, default=8)
    return parser


def figures(args: argparse.Namespace) -> Iterator[Row]:
    config = transformers.ViTMAEConfig(norm_pix_loss=True, attn_implementation='sdpa')  # type: ignore[call-arg]
    with torch.device(args.device):
        ours, theirs = MAE(), transformers.ViTMAEForPreTraining(config)
        pixels, seed = torch.randn(args.batch_size, 3, 224, 224), torch.arange(args.batch_size)

    def our_loss() -> Tensor:
        return ours(pixels, seed).losses['reconstruction'] / ours.loss_counts(pixels)['reconstruction']

    updates = {
        'imoe': update_of(ours, our_loss, args.device),
        'peer': update_of(theirs, lambda: theirs(pixels).loss, args.device),
    }
    seconds = time_interleaved(updates, args.rounds, args.device)
    times = duration(seconds['imoe']), f'transformers {duration(seconds["peer"])}'
    case = f'ViT-B/16, batch {args.batch_size}, speed'
    yield figure(case, *times, ratio=seconds['peer'] / seconds['imoe'], at_least=1)


if __name__ == '__main__':
    show(parser(), figures)
