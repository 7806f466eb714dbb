"""Run a project under MMEngine's own Runner or under imoe, each time in a process with fresh registries."""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from imoe.cli import main
from imoe.engine import Runner
from imoe.seeding import seed_all


def make_images(folder):
    """Three classes of noisy pictures that are brighter on the left, so that a flip matters."""
    folder.mkdir()
    generator = np.random.default_rng(0)
    for split, count in (('train', 30), ('val', 14)):
        items = [dict(img_path=f'{split}_{index}.png', gt_label=index % 3) for index in range(count)]
        for item in items:
            pixels = generator.integers(0, 100, (20, 24, 3))
            pixels[:, :12, item['gt_label']] += 150
            Image.fromarray(pixels.astype(np.uint8)).save(folder / item['img_path'])
        (folder / f'{split}.json').write_text(json.dumps(dict(metainfo={}, data_list=items)))


def in_child(folder, function, *args):
    """The exit status of ``function(*args)``, called in ``folder``."""
    context = multiprocessing.get_context('forkserver')
    context.set_forkserver_preload(['imoe.builder', 'torch._dynamo', 'mmengine.runner'])
    child = context.Process(target=within, args=(folder, function, *args))
    child.start()
    child.join(300)
    child.kill()
    child.join()
    return child.exitcode


def within(folder, function, *args):
    os.chdir(folder)
    torch.set_num_threads(1)
    function(*args)


def commands(*lines):
    with open('printed.txt', 'w') as file, contextlib.redirect_stdout(file):
        for line in lines:
            assert main(line.split()) == 0, line


def killed_in(iteration, line):
    """``kill -9`` in the middle of that update."""
    after_backward = Runner._after_backward

    def die(runner):
        if runner.iter + 1 == iteration:
            os.kill(os.getpid(), signal.SIGKILL)
        after_backward(runner)

    Runner._after_backward = die
    commands(line)


def reference(path, options):
    """Train with MMEngine alone. It leaves ``initial.pth``, ``final.pth`` and ``reference.json``."""
    from mmengine.config import Config
    from mmengine.hooks import Hook
    from mmengine.runner import Runner

    log = dict(train=[], val=[])

    class Recorder(Hook):
        def before_train(self, runner):
            torch.save(dict(state_dict=runner.model.state_dict()), 'initial.pth')
            if hasattr(dataset := runner.train_dataloader.dataset, 'pipeline'):
                dataset.pipeline.transforms.insert(0, _seeding_as_imoe(runner.seed))

        def before_train_iter(self, runner, batch_idx, data_batch=None):
            self.rates = [group['lr'] for group in runner.optim_wrapper.optimizer.param_groups]

        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            log['train'].append({'rates': self.rates, **{k: v.item() for k, v in outputs.items()}})

        def after_val_epoch(self, runner, metrics=None):
            log['val'].append({'iter': runner.iter, **metrics})

    sys.path.insert(0, os.getcwd())
    config = Config.fromfile(path, format_python_code=False)
    config.merge_from_dict(options | dict(work_dir='mmengine', log_level='ERROR'))
    Runner._log_env = Runner.dump_config = lambda *_: None  # They take seconds.
    runner = Runner.from_cfg(config)
    runner.register_hook(Recorder(), 'LOWEST')
    torch.save(runner.train().state_dict(), 'final.pth')
    Path('reference.json').write_text(json.dumps(log))


def _seeding_as_imoe(seed):
    """imoe seeds each sample by its position. With this, RandomFlip makes the same draws under both."""
    positions = itertools.count()

    def transform(results):
        seed_all(seed, 'sample', next(positions))
        return results

    return transform
