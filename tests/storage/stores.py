"""What the tests of stores share."""

import functools
import time

import numpy as np
from PIL import Image
from torch import nn

from imoe.builder import build_runner
from imoe.engine import Hook
from imoe.registry import HOOKS, MODELS
from tests.toys import toy_config

RUN = dict(eval_iter_period=3, model__dropout=0.1, checkpoint_config__iter_period=2)


def outage(when=lambda operation, path: True, times=float('inf')):
    """Trouble for ``flaky://``: the first ``times`` operations that ``when`` selects fail."""
    failed = []

    def trouble(operation, path):
        if len(failed) < times and when(operation, path):
            failed.append(path)
            raise ConnectionError('the store is away')

    return trouble


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, 'it never happened'
        time.sleep(0.005)


@HOOKS.register_module()
class StoreEvents(Hook):
    """Calls ``events[n]()`` once update ``n`` has been saved."""

    def __init__(self):
        self.events = {}

    def before_train_iter(self, runner):
        self.events.get(runner.iter, lambda: None)()


class Site:
    """A mirror, and work directories that use it."""

    def __init__(self, root, name='mirror'):
        self.root, self.folder, self.url = root, root / name / 'checkpoints', f'flaky://{root}/{name}'

    def config(self, name, **changes):
        return toy_config(self.root / name, **RUN | dict(checkpoint_config__mirror=self.url) | changes)

    def train(self, name, resume=False, stop=None, events=None, paced=False, **changes):
        """With ``paced``, training waits for each periodic upload."""
        hooks = [dict(type='StoreEvents')] + [dict(type='StopAt', iteration=stop)] * bool(stop)
        runner = build_runner(self.config(name, custom_hooks=hooks, **changes), resume)
        waits = {n: functools.partial(self.wait_for, f'iter_{n}') for n in range(2, 12, 2) if paced}
        next(hook for hook in runner.hooks if isinstance(hook, StoreEvents)).events = waits | (events or {})
        self.start = runner.iter
        runner.train()
        return runner.work_dir

    def whole(self, kind='iter'):
        return sorted(int(file.parent.name[5:]) for file in self.folder.glob(f'{kind}_*/checkpoint.json'))

    def wait_for(self, name):
        until((self.folder / name / 'checkpoint.json').exists)


@MODELS.register_module()
class StorePixelModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3 * 4 * 4, 2)

    def forward(self, pixels, labels):
        return {'loss': nn.functional.cross_entropy(self.head(pixels.flatten(1)), labels)}


def write_images(folder, count=6):
    """Two classes, whose order in a walk is not that of their paths as text."""
    generator = np.random.default_rng(0)
    for name in ('cat', 'cat-like'):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = generator.integers(256, size=(4, 4, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f'{number}.png')
    return folder


def image_config(work_dir, files, workers=0, **changes):
    data = dict(dataset=dict(type='LabelledImages', files=str(files)), batch_size=2, num_workers=workers)
    base = dict(
        custom_imports=dict(imports=['tests.storage.stores']),
        model=dict(type='StorePixelModel'),
        train_data=data,
        val_data=None,
        total_iters=6,
    )
    return toy_config(work_dir, **base | changes)


def text_config(work_dir, files, workers=0, **changes):
    dataset = dict(type='PackedText', files=str(files), seq_len=16)
    base = dict(
        model=dict(
            type='MoELM',
            vocab_size=257,
            hidden_size=16,
            num_layers=1,
            num_heads=2,
            num_kv_heads=2,
            ffn_hidden_size=16,
        ),
        train_data=dict(dataset=dataset, batch_size=2, num_workers=workers),
        val_data=None,
        total_iters=6,
    )
    return toy_config(work_dir, **base | changes)


def zero(path, offset, length=4096):
    """Damage a file in place, as a lost write does."""
    with path.open('r+b') as file:
        file.seek(offset)
        file.write(bytes(length))
