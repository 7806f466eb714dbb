"""What resuming a 2 GB checkpoint draws and how long it takes, against drawing all weights as 0.1.0 did.

The checkpoint is read from the page cache, and has no optimizer state, so that the weights' share shows.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from imoe.builder import build_runner
from imoe.registry import DATASETS

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it also runs as a plain script.
from benchmarks.harness import time_interleaved
from benchmarks.report import Row, duration, figure, options, positive, show

WIDTH = 1088  # 510M parameters, which are 2 GB in fp32.


class DrawCounter(TorchDispatchMode):
    """Counts the random numbers that torch draws into real tensors."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        is_random = torch.Tag.nondeterministic_seeded in op.tags and isinstance(result, torch.Tensor)
        if is_random and not result.is_meta:
            self.count += result.numel()
        return result


@DATASETS.register_module(force=True)
class OneRow:
    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return dict(input_ids=torch.arange(8), labels=torch.arange(8))


def config_of(work_dir: str, width: int) -> dict[str, Any]:
    sizes = dict(hidden_size=width, ffn_hidden_size=2 * width, num_layers=8, num_heads=4, num_kv_heads=4)
    return dict(
        model=dict(type='MoELM', vocab_size=8192, moe=dict(num_experts=8, top_k=2), **sizes),
        train_data=dict(dataset=dict(type='OneRow'), batch_size=1),
        optimizer=dict(type='SGD', lr=0.01),
        by_iter=True,
        total_iters=1,
        log_config=dict(tensorboard=False),
        log_level='ERROR',
        model_device='cpu',
        work_dir=work_dir,
    )


def parser() -> argparse.ArgumentParser:
    parser = options(__doc__, rounds=3, cuda=False)
    parser.add_argument('--width', type=positive, default=WIDTH)
    return parser


def figures(args: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        config = config_of(folder, args.width)
        runner = build_runner(config)
        runner.train()
        weights = sum(parameter.nbytes for parameter in runner.model.parameters())
        del runner

        def resume() -> None:
            build_runner(config, resume=True).resources.close()

        def draw_and_resume() -> None:
            with mock.patch('imoe.builder.first_weights.skipped_parts', return_value=[]):
                resume()

        seconds = time_interleaved({'skipped': resume, 'drawn': draw_and_resume}, args.rounds)
        with DrawCounter() as skipped:
            resume()
        with DrawCounter() as drawn:
            draw_and_resume()
    case = f'{weights / 1e9:.2f} GB'
    counts = f'{skipped.count:,}', f'drawing all {drawn.count:,}'
    yield figure(f'{case}, random numbers', *counts, ratio=skipped.count / drawn.count, at_most=0)
    times = duration(seconds['skipped']), f'drawing all {duration(seconds["drawn"])}'
    yield figure(f'{case}, speed', *times, ratio=seconds['drawn'] / seconds['skipped'], at_least=1)


if __name__ == '__main__':
    show(parser(), figures)
