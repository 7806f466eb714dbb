"""What the Runner adds to each iteration of a bare loop, beside what MMEngine's Runner adds.

python -m benchmarks.runner_overhead [--periods N] [--rounds N] [--batch-sizes N ...]

All three train the same tiny model on the same samples with the same optimizer. Both Runners have their
default hooks and log every 50 iterations. Start-up and the final save are left out, and the data outlasts the
run, since MMEngine pauses for two seconds where an epoch wraps round.

The target is 1.5 times MMEngine's overhead. The difference pays for seeding each sample and each hook stage,
which makes a resume exact.
"""

import argparse
import contextlib
import functools
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner as MMEngineRunner
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.harness import time_interleaved
from benchmarks.report import Row, duration, figure, options, positive, show
from imoe.builder import build_runner
from imoe.registry import DATASETS, MODELS

WIDTH, CLASSES, LOG_PERIOD = 32, 4, 50
OPTIMIZER: dict[str, Any] = dict(lr=1e-3, fused=True)


class Samples(Dataset):
    def __init__(self, size: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self.inputs = torch.randn(size, WIDTH, generator=generator)
        self.labels = torch.randint(CLASSES, (size,), generator=generator)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {'inputs': self.inputs[index], 'labels': self.labels[index]}


class Classifier(nn.Module):
    """Notes when each forward pass starts: one clock for all three loops, which sees no start-up."""

    def __init__(self, clock: Callable[[], None]) -> None:
        super().__init__()
        self.clock = clock
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, CLASSES))

    def forward(self, inputs: Tensor, labels: Tensor, mode: str = 'loss') -> dict[str, Tensor]:
        self.clock()
        return {'loss': nn.functional.cross_entropy(self.layers(inputs), labels)}


class MMEngineClassifier(Classifier, BaseModel):
    pass


def bare_loop(clock: Callable[[], None], iters: int, batch_size: int, folder: str) -> None:
    model = Classifier(clock)
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIMIZER)
    for batch in DataLoader(Samples(iters * batch_size), batch_size, shuffle=True):
        optimizer.zero_grad()
        model(**batch)['loss'].backward()
        optimizer.step()


def imoe_runner(clock: Callable[[], None], iters: int, batch_size: int, folder: str) -> None:
    config = dict(
        model=dict(type='Timed'),
        train_data=dict(dataset=dict(type='Samples', size=iters * batch_size), batch_size=batch_size),
        optimizer=dict(type='AdamW', **OPTIMIZER),
        by_iter=True,
        total_iters=iters,
        log_config=dict(period=LOG_PERIOD),
        model_device='cpu',
        work_dir=folder,
    )
    MODELS.register_module('Timed', force=True, module=lambda: Classifier(clock))
    DATASETS.register_module(force=True, module=Samples)
    build_runner(config).train()


def mmengine_runner(clock: Callable[[], None], iters: int, batch_size: int, folder: str) -> None:
    MMEngineRunner(
        MMEngineClassifier(clock),
        folder,
        train_dataloader=DataLoader(Samples(iters * batch_size), batch_size, shuffle=True),
        optim_wrapper=dict(optimizer=dict(type='AdamW', **OPTIMIZER)),
        train_cfg=dict(by_epoch=False, max_iters=iters),
        default_hooks=dict(logger=dict(type='LoggerHook', interval=LOG_PERIOD)),
        log_processor=dict(by_epoch=False),
        experiment_name=os.path.basename(folder),
    ).train()


LOOPS = {'bare loop': bare_loop, 'imoe': imoe_runner, 'MMEngine': mmengine_runner}


def measure(periods: int, rounds: int, batch_size: int) -> dict[str, float]:
    """Each loop's seconds per iteration: the median over all logging periods, so that logging counts.

    The clock is the process's CPU time, which counts every thread of the loggers but no other program.
    """
    iters = (periods + 1) * LOG_PERIOD + 1  # The first period warms up.
    seconds: dict[str, list[float]] = {name: [] for name in LOOPS}

    def run(name: str) -> None:
        ticks: list[float] = []
        with tempfile.TemporaryDirectory() as folder:
            LOOPS[name](lambda: ticks.append(time.process_time()), iters, batch_size, folder)
        seconds[name] += [(b - a) / LOG_PERIOD for a, b in itertools.pairwise(ticks[LOG_PERIOD::LOG_PERIOD])]

    with open(os.devnull, 'w') as nowhere, contextlib.redirect_stdout(nowhere):
        time_interleaved({name: functools.partial(run, name) for name in LOOPS}, rounds)
    return {name: statistics.median(values[periods:]) for name, values in seconds.items()}


def parser() -> argparse.ArgumentParser:
    parser = options(__doc__, rounds=21, cuda=False)
    parser.add_argument('--periods', type=positive, default=4, help='timed logging periods in a round')
    parser.add_argument('--batch-sizes', type=positive, nargs='+', default=[8, 64])
    return parser


def figures(args: argparse.Namespace) -> Iterator[Row]:
    torch.set_num_threads(1)
    for batch_size in args.batch_sizes:
        seconds = measure(args.periods, args.rounds, batch_size)
        bare = seconds['bare loop']
        ours, theirs = seconds['imoe'] - bare, seconds['MMEngine'] - bare
        times = duration(ours), f'MMEngine {duration(theirs)}', duration(bare)
        yield figure(f'batch {batch_size}, time added', *times, ratio=ours / theirs, at_most=1.5)


if __name__ == '__main__':
    show(parser(), figures)
