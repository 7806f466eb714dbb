"""How much memory `imoe export` needs to write a 2 GB checkpoint as a Hugging Face folder.

The figure is the rise of the peak resident memory, mapped files included, in a fresh process. That has
already exported a tiny model, so Python's imports do not count. The peer loads the whole model to save it.
"""

import argparse
import contextlib
import io
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import imoe
from imoe.checkpoint import Checkpoint
from imoe.cli import main
from imoe.pretrained import save_pretrained

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it also runs as a plain script.
from benchmarks.processes import memory, require_linux
from benchmarks.report import Row, figure, options, positive, show, size
from benchmarks.resume import WIDTH, config_of

SHARD_SIZE = '500MB'
Export = Callable[[str, str, str], None]


def stream(run: str, folder: str, dtype: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        status = main(['export', run, folder, '--dtype', dtype, '--max-shard-size', SHARD_SIZE])
    if status:
        raise RuntimeError(f'imoe export ended with status {status}')


def load_and_save(run: str, folder: str, dtype: str) -> None:
    model = imoe.load_model(run)
    save_pretrained(model.bfloat16() if dtype == 'bf16' else model, folder, SHARD_SIZE)


def _peak_rise(export: Export, root: str, dtype: str) -> int:
    export(f'{root}/tiny', f'{root}/export', dtype)
    Path('/proc/self/clear_refs').write_text('5')  # Resets the peak.
    before = memory('VmRSS')
    export(f'{root}/large', f'{root}/export', dtype)
    return memory('VmHWM') - before


def peak_rise(export: Export, root: str, dtype: str) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as process:
        return process.submit(_peak_rise, export, root, dtype).result()


def parser() -> argparse.ArgumentParser:
    parser = options(__doc__, rounds=1, cuda=False)
    parser.add_argument('--width', type=positive, default=WIDTH)
    return parser


def figures(args: argparse.Namespace) -> Iterator[Row]:
    require_linux()
    with tempfile.TemporaryDirectory() as root:
        imoe.train(config_of(f'{root}/tiny', 16))
        imoe.train(config_of(f'{root}/large', args.width))
        sizes = [tensor.nbytes for tensor in Checkpoint(f'{root}/large').weights().values()]
        for dtype in 'fp32', 'bf16':
            whole = max(peak_rise(load_and_save, root, dtype) for _ in range(args.rounds))
            streamed = max(peak_rise(stream, root, dtype) for _ in range(args.rounds))
            shard = max(file.stat().st_size for file in Path(root, 'export').glob('*.safetensors'))
            allowed = shard + max(sizes)
            case = f'{sum(sizes) / 1e9:.2f} GB to {dtype}, memory over a shard and a tensor ({size(allowed)})'
            yield figure(
                case, size(streamed), f'loaded whole {size(whole)}', ratio=streamed / allowed, at_most=1
            )


if __name__ == '__main__':
    show(parser(), figures)
