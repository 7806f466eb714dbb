"""Time and memory at ten times the tokens, the corpus, the files in a dataset and the iterations.

Each ratio is the cost at the larger size over that at the smaller. Times are CPU times.
"""

import argparse
import functools
import itertools
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer

from benchmarks.processes import cost, in_fork, memory, require_linux
from benchmarks.report import Row, duration, figure, options, positive, show, size, verdict
from imoe.builder import build_runner
from imoe.data import CaptionedImages, LabelledImages, Loader, PackedText
from imoe.engine import Hook, Runner
from imoe.layers import MoE
from imoe.registry import HOOKS

LINEAR, FLAT = 12, 1.2  # Ten times and once, each with a fifth more for caches and noise.
FLAT_MEMORY = 1.05
LEAST_BYTES = 1 << 20  # Below this, a process's memory tells more of the allocator than of the work.
START_SECONDS = 10
CLASSES, BATCH, SAVE_PERIOD = 1000, 64, 100

Work = Callable[[], object]


def compare(case: str, prepare: Callable[[int], Work], count: int, rounds: int) -> Iterator[Row]:
    """The rows for ``prepare(count)`` against a tenth of it, which runs before and after it in each round."""
    tenth, whole = prepare(count // 10), prepare(count)
    costs = [(cost(tenth), cost(whole), cost(tenth)) for _ in range(rounds)]
    before, during, after = zip(*costs, strict=True)
    # Means, since a long run averages the machine's busy spells, which the best of short runs would escape.
    fast, small = map(statistics.fmean, zip(*before, *after, strict=True))
    slow, large = map(statistics.fmean, zip(*during, strict=True))
    case = f'{count:,} {case}'
    times, sizes = (duration(slow), f'a tenth {duration(fast)}'), (size(large), f'a tenth {size(small)}')
    yield figure(f'{case}, time', *times, ratio=slow / fast, at_most=LINEAR)
    yield figure(
        f'{case}, memory', *sizes, ratio=max(large, LEAST_BYTES) / max(small, LEAST_BYTES), at_most=LINEAR
    )


def tokens(folder: Path, count: int, rounds: int) -> Iterator[Row]:
    layer = MoE(512, 128, 16, 4)

    def prepare(count: int) -> Work:
        x = torch.randn(1, count, 512, requires_grad=True)
        return lambda: torch.autograd.grad(layer(x)[0].sum(), [x, *layer.parameters()])

    prepare(8)()  # Builds the op.
    yield from compare('tokens through the layer', prepare, count, rounds)


def corpus(folder: Path, count: int, rounds: int) -> Iterator[Row]:
    draw = random.Random(0)
    words = [''.join(draw.choices('etaoinshrdlu', k=draw.randint(2, 8))) for _ in range(5000)]

    def train_tokenizer() -> None:
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(words, vocab_size=2000, show_progress=False)
        tokenizer.save(str(folder / 'tokenizer.json'))

    def start(count: int, cache: str) -> None:
        os.environ['IMOE_CACHE_DIR'] = cache
        PackedText(folder / f'{count}.jsonl', 512, folder / 'tokenizer.json')[0]

    def first(count: int) -> Work:
        with (folder / f'{count}.jsonl').open('w') as file:
            for _ in range(count):
                print(json.dumps({'text': ' '.join(draw.choices(words, k=160))}), file=file)
        caches = folder / f'caches_{count}'
        caches.mkdir()
        return lambda: start(count, tempfile.mkdtemp(dir=caches))

    def second(count: int) -> Work:
        return functools.partial(start, count, str(next((folder / f'caches_{count}').iterdir())))

    in_fork(train_tokenizer)  # Its threads must not be running when this process is forked.
    yield from compare('documents of 1 kB, tokenising', first, count, rounds)
    yield from compare('documents of 1 kB, from the cache', second, count, rounds)


class WatchedImages(LabelledImages):
    """Gives, in place of each batch, the memory that the process which read it shares with no other."""

    def collate(self, samples: Sequence[Any]) -> Any:
        return memory('Private_Dirty', 'smaps_rollup')


def batches(dataset: Any, count: int, workers: int = 0) -> list[Any]:
    with closing(Loader(dataset, BATCH, num_workers=workers).updates(0, count)) as updates:
        return [update.micro_batches[0].data for update in updates]


def files(folder: Path, count: int, rounds: int) -> Iterator[Row]:
    def paths(count: int) -> Iterator[tuple[str, int]]:
        for label, number in itertools.product(range(CLASSES), range(count // CLASSES)):
            yield f'{count}/n{label:08}/picture_{number}.ppm', label

    def class_folders(count: int) -> Work:
        """All classes are links to one folder, so every file can be read though few are written."""
        real, top = folder / f'real_{count}', folder / str(count)
        real.mkdir()
        top.mkdir()
        for number in range(count // CLASSES):
            (real / f'picture_{number}.ppm').write_bytes(b'P6 8 8 255\n' + bytes(192))
        for label in range(CLASSES):
            (top / f'n{label:08}').symlink_to(real)
        return lambda: LabelledImages(top)

    def listed(count: int) -> Work:
        with (folder / f'{count}.txt').open('w') as file:
            file.writelines(f'{path} {label}\n' for path, label in paths(count))
        return lambda: LabelledImages(folder / f'{count}.txt')

    def captioned(count: int) -> Work:
        line = '{{"file": "{}", "caption": "A photograph of thing number {}, seen from the side."}}\n'
        with (folder / f'{count}.jsonl').open('w') as file:
            file.writelines(itertools.starmap(line.format, paths(count)))
        return lambda: CaptionedImages(folder / f'{count}.jsonl')

    yield from compare('files in class folders', class_folders, count, rounds)
    yield from compare('files in a list', listed, count, rounds)
    yield from compare('caption JSON lines', captioned, count, rounds)

    def first_batch() -> float:
        started = time.perf_counter()
        batches(LabelledImages(folder / f'{count}.txt', training=True), 1, workers=1)
        return time.perf_counter() - started

    seconds, case = in_fork(first_batch), f'{count:,} files in a list'
    target, result = f'<= {START_SECONDS} s', verdict(seconds <= START_SECONDS)
    yield Row(f'{case}, wait for the first batch', duration(seconds), target=target, result=result)
    updates = max(10, count // 40 // BATCH)
    private = in_fork(lambda: batches(WatchedImages(folder / f'{count}.txt', training=True), updates, 1))
    early, late = private[updates // 10], private[-1]
    case = f"{case}, a worker's own memory after {updates * BATCH:,}"
    yield figure(case, size(late), f'a tenth {size(early)}', ratio=late / early, at_most=FLAT_MEMORY)


@HOOKS.register_module()
class ScalingWatch(Hook):
    """Notes the clock and the memory once in each period of saving, and stops after ``updates``."""

    def __init__(self, updates: int) -> None:
        self._left, self.clock, self.memory = updates, list[float](), list[int]()

    def after_train_iter(self, runner: Runner) -> None:
        if runner.iter % SAVE_PERIOD == 1:
            self.clock.append(time.process_time())
            self.memory.append(memory('RssAnon'))
        self._left -= 1
        if not self._left:
            runner.stop()


def iterations(folder: Path, count: int, rounds: int) -> Iterator[Row]:
    (folder / 'text.txt').write_text('To be read again and again. ' * 1000)
    sizes = dict(
        vocab_size=256, hidden_size=16, num_layers=1, num_heads=2, num_kv_heads=1, ffn_hidden_size=16
    )

    def train(name: int, updates: int) -> tuple[list[float], list[int]]:
        os.environ['IMOE_CACHE_DIR'] = str(folder / 'cache')
        config = dict(
            model=dict(type='MoELM', moe=dict(num_experts=4, top_k=2), **sizes),
            train_data=dict(
                dataset=dict(type='PackedText', files=str(folder / 'text.txt'), seq_len=8), batch_size=2
            ),
            optimizer=dict(type='AdamW', lr=1e-3, fused=True),
            checkpoint_config=dict(iter_period=SAVE_PERIOD),
            log_config=dict(period=10),
            custom_hooks=[dict(type='ScalingWatch', updates=updates)],
            by_iter=True,
            total_iters=10**7,
            model_device='cpu',
            seed=0,
            work_dir=str(folder / str(name)),
        )
        with open(os.devnull, 'w') as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
            runner = build_runner(config, resume=True)
            runner.train()
        (watch,) = (hook for hook in runner.hooks if isinstance(hook, ScalingWatch))
        return watch.clock, watch.memory

    train(0, 1)  # So that no measurement includes the imports of a first run.
    in_fork(lambda: train(count // 10, count // 10))
    clock, held = in_fork(lambda: train(count, count + 1))
    paces = [(end - start) / SAVE_PERIOD for start, end in itertools.pairwise(clock)]
    tenth = max(1, len(paces) // 10)
    early, late = min(paces[:tenth]), min(paces[-tenth:])
    case = f'{count:,} iterations'
    yield figure(
        f'{case}, time of a late one',
        duration(late),
        f'an early one {duration(early)}',
        ratio=late / early,
        at_most=FLAT,
    )
    early, late = held[tenth], held[-1]
    yield figure(
        f'{case}, memory at the end',
        size(late),
        f'a tenth {size(early)}',
        ratio=late / early,
        at_most=FLAT_MEMORY,
    )
    yield from compare('iterations, resuming', lambda name: lambda: train(name, 1), count, rounds)


PARTS = {
    tokens: (40_960, 80),
    corpus: (20_000, 10),
    files: (1_300_000, 10 * CLASSES),
    iterations: (5000, 200),
}
"""Each part's larger size, and the least that it can be."""


def parser() -> argparse.ArgumentParser:
    parser = options(__doc__, rounds=2, cuda=False)
    names = [part.__name__ for part in PARTS]
    parser.add_argument('--only', nargs='+', choices=names, default=names)
    parser.add_argument(
        '--shrink', type=positive, default=1, help='divide the sizes by this, for a quick look'
    )
    return parser


def figures(args: argparse.Namespace) -> Iterator[Row]:
    require_linux()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    for part, (count, least) in PARTS.items():
        if part.__name__ in args.only:
            with tempfile.TemporaryDirectory() as folder:
                yield from part(Path(folder), max(1, count // args.shrink // least) * least, args.rounds)


if __name__ == '__main__':
    show(parser(), figures)
