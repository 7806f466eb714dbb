"""Start-up time and worker memory for lists of images, at a tenth of ImageNet's length and at all of it.

Run ``python benchmarks/image_list.py``. It needs Linux, for the memory figures.
"""

import os
import tempfile
import time
from pathlib import Path

from imoe.data import LabelledImages


def private_megabytes() -> float:
    lines = Path('/proc/self/smaps_rollup').read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith('Private_Dirty')) / 1024


def worker_growth(data: LabelledImages) -> float:
    """What a forked process stops sharing with its parent by looking up every sample."""
    source, sink = os.pipe()
    if not (child := os.fork()):
        before = private_megabytes()
        for index in range(len(data)):
            data.files.path(index)
        os.write(sink, str(private_megabytes() - before).encode())
        os._exit(0)
    os.waitpid(child, 0)
    return float(os.read(source, 64))


def main() -> None:
    print(f'{"images":>10} {"start-up, CPU s":>16} {"worker growth, MB":>18}')
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, 'n00000000').mkdir()
        Path(folder, 'n00000000/n00000000_0.JPEG').touch()
        listing = Path(folder, 'train.txt')
        for size in (130_000, 1_300_000):
            with listing.open('w') as file:
                file.writelines(f'n{i % 1000:08}/n{i % 1000:08}_{i}.JPEG {i % 1000}\n' for i in range(size))
            started = time.process_time()
            data = LabelledImages(listing)
            seconds = time.process_time() - started
            print(f'{size:>10,} {seconds:>16.2f} {worker_growth(data):>18.1f}')


if __name__ == '__main__':
    main()
