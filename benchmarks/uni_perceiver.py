"""Forward plus backward of Uni-Perceiver-MoE Base against its dense baseline, as in the Kinetics-400 recipe.

Each pass encodes the clips and 400 class names of up to 9 tokens. By default both models are cut to 2
layers, which keeps the share of routed ones. `--layers 12` is the full size, and needs about 9 GB on a CPU.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from imoe.config import load_config
from imoe.registry import MODELS

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it also runs as a plain script.
from benchmarks.harness import time_interleaved
from benchmarks.report import Row, duration, figure, options, positive, show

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


def parser() -> argparse.ArgumentParser:
    parser = options(__doc__, rounds=7)
    parser.add_argument('--batch-size', type=positive, default=1)
    parser.add_argument('--layers', type=positive, default=2)
    return parser


def figures(args: argparse.Namespace) -> Iterator[Row]:
    section = load_config(RECIPE, {'model.num_layers': args.layers}).to_dict()['model']
    sections = {'dense': section | {'moe': None}, 'experts': section}
    passes = {name: training_pass(each, args.batch_size, args.device) for name, each in sections.items()}
    seconds = time_interleaved(passes, args.rounds, args.device)
    times = duration(seconds['experts']), f'dense baseline {duration(seconds["dense"])}'
    case = f'Base, {args.layers} layers, batch {args.batch_size}, time'
    yield figure(case, *times, ratio=seconds['experts'] / seconds['dense'], at_most=1.1)


if __name__ == '__main__':
    show(parser(), figures)
