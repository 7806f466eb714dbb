"""Forward plus backward of Uni-Perceiver-MoE Base against its dense twin, as in the Kinetics-400 recipe.

Each pass encodes the clips and 400 class names of up to 9 tokens. On a CPU it needs about 9 GB of memory.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from imoe.config import load_config
from imoe.registry import MODELS

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it also runs as a plain script.
from benchmarks.harness import describe_machine, markdown_table, time_interleaved

RECIPE = Path(__file__).parents[1] / 'configs' / 'uni_perceiver' / 'kinetics400.py'


def training_pass(section: dict[str, Any], batch_size: int, device: str) -> Callable[[], None]:
    with torch.device(device):
        model = MODELS.build(section | {'tokenizer': 'bytes'})
        size = section['image_size']
        pixels = torch.randn(batch_size, section['max_frames'], 3, size, size)
        labels = torch.arange(batch_size) % 400
    model.task().set_classes(model, [str(number).zfill(3 + number % 6) for number in range(400)])

    def run() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device == 'cuda'):
            (loss,) = model(pixels, labels).losses.values()
        loss.backward()
        model.zero_grad()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--device', choices=['cpu', 'cuda'], default='cpu')
    parser.add_argument('--batch-size', type=int, default=1)
    parser.add_argument('--layers', type=int, default=12, help='fewer give a quick estimate')
    parser.add_argument('--rounds', type=int, default=3)
    args = parser.parse_args()
    if min(args.batch_size, args.layers, args.rounds) < 1:
        parser.error('--batch-size, --layers and --rounds must be at least 1')
    section = load_config(RECIPE, {'model.num_layers': args.layers}).to_dict()['model']
    sections = {'dense': section | {'moe': None}, 'experts': section}
    passes = {name: training_pass(each, args.batch_size, args.device) for name, each in sections.items()}
    seconds = time_interleaved(passes, args.rounds, args.device)
    print(f'{describe_machine(args.device)}, {args.layers} layers, batch {args.batch_size}\n')
    rows = [
        {'Model': name, 'Forward and backward': f'{time:.2f} s', 'Ratio': f'{time / seconds["dense"]:.3f}'}
        for name, time in seconds.items()
    ]
    print(markdown_table(rows))


if __name__ == '__main__':
    main()
