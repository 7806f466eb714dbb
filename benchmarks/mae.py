"""One update of MAE ViT-B/16 against transformers' ViTMAEForPreTraining: forward, backward and fused AdamW.

Both get the same pictures and the normalised loss; transformers uses its fused attention. On a CPU it needs
about 6 GB of memory.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from imoe.models import MAE

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it also runs as a plain script.
from benchmarks.harness import describe_machine, markdown_table, time_interleaved


def update_of(model: nn.Module, loss: Callable[[], Tensor], device: str) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, betas=(0.9, 0.95), fused=True)

    def update() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == 'cuda'):
            value = loss()
        value.backward()
        optimizer.step()

    return update


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--device', choices=['cpu', 'cuda'], default='cpu')
    parser.add_argument('--batch-size', type=int, default=8)
    parser.add_argument('--rounds', type=int, default=7)
    args = parser.parse_args()
    if min(args.batch_size, args.rounds) < 1:
        parser.error('--batch-size and --rounds must be at least 1')
    config = transformers.ViTMAEConfig(norm_pix_loss=True, attn_implementation='sdpa')  # type: ignore[call-arg]
    with torch.device(args.device):
        ours, theirs = MAE(), transformers.ViTMAEForPreTraining(config)
        pixels, seed = torch.randn(args.batch_size, 3, 224, 224), torch.arange(args.batch_size)

    def our_loss() -> Tensor:
        return ours(pixels, seed).losses['reconstruction'] / ours.loss_counts(pixels)['reconstruction']

    peer = f'transformers {transformers.__version__}'
    updates = {
        'imoe': update_of(ours, our_loss, args.device),
        peer: update_of(theirs, lambda: theirs(pixels).loss, args.device),
    }
    seconds = time_interleaved(updates, args.rounds, args.device)
    print(f'{describe_machine(args.device)}, batch {args.batch_size}\n')
    rows = [
        {'Model': name, 'Update': f'{time:.2f} s', 'Ratio': f'{time / seconds[peer]:.3f}'}
        for name, time in seconds.items()
    ]
    print(markdown_table(rows))


if __name__ == '__main__':
    main()
