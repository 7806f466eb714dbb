"""Ways to look into a run, and to compare two."""

import itertools
import multiprocessing
import os
import random
import resource
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

from imoe.checkpoint import Checkpoint
from imoe.cli import main
from imoe.config import dump_config
from imoe.engine import Hook
from imoe.registry import HOOKS
from tests.toys import toy_config

_numbers = itertools.count()


def probe(priority='NORMAL', **stages):
    """An entry of ``custom_hooks`` that calls ``function(runner)`` at each of the given stages."""
    methods = {stage: lambda self, runner, call=call: call(runner) for stage, call in stages.items()}
    cls = HOOKS.register_module(module=type(f'Probe{next(_numbers)}', (Hook,), methods))
    return dict(type=cls.__name__, priority=priority)


def spoil(*iterations):
    """A hook that makes one gradient of each of these updates infinite."""

    def overflow(runner):
        if runner.iter + 1 in iterations:
            next(runner.model.parameters()).grad[0, 0] = torch.inf

    return probe('VERY_HIGH', after_backward=overflow)


def script_loss(*losses):
    """A hook that replaces the validation losses with these."""
    remaining = iter(losses)
    return probe('HIGHEST', after_val=lambda runner: runner.val_metrics.update(loss=next(remaining)))


@HOOKS.register_module()
class Meddler(Hook):
    """A user's hook whose counts, random draws and memory of validation all end up in the weights."""

    def __init__(self):
        self.state = dict(opened=0, closed=0, iters=0, validations=0, walk=torch.zeros(()))

    def before_train_epoch(self, runner):
        self.state['opened'] += 1

    def before_train_iter(self, runner):
        state = self.state
        state['walk'] += torch.rand(()) + np.random.rand() + random.random()
        total = state['walk'] + state['opened'] + state['closed'] + state['iters'] + state['validations']
        with torch.no_grad():
            runner.model.head.bias[0] += 1e-4 * (total + runner.val_metrics.get('loss', 0))

    def after_train_iter(self, runner):
        self.state['iters'] += 1
        self.state['walk'] += torch.rand(())

    def after_val(self, runner):
        self.state['validations'] += 1

    def after_train_epoch(self, runner):
        self.state['closed'] += 1

    def after_train(self, runner):
        self.state = None

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@HOOKS.register_module()
class SignalGroup(Hook):
    """Signals its whole process group in the middle of an update, as a terminal or a scheduler does."""

    def __init__(self, iteration, number):
        self.iteration, self.number = iteration, number

    def before_train_iter(self, runner):
        if runner.iter + 1 == self.iteration:
            assert os.getpgrp() == os.getpid()
            os.killpg(os.getpid(), self.number)


def everything(**changes):
    """The changes to ``toy_config`` that switch on whatever has state or draws random numbers."""
    return (
        dict(
            model=dict(type='ToyModel', dropout=0.2, batch_norm=True),
            train_data=dict(dataset=dict(type='ToyData', size=15, noise=0.3), batch_size=3),
            gradient_accumulation_steps=2,
            optimizer=dict(type='AdamW', lr=0.3),
            optimizer_config=dict(grad_clip=dict(max_norm=1.0)),
            fp16=dict(init_scale=2.0**17, growth_interval=2),
            lr_config=dict(policy='ReduceOnPlateauSchedule', mode='min', factor=0.5, patience=0, cooldown=0),
            eval_iter_period=2,
            custom_imports=dict(imports=['tests.engine.probes']),
            custom_hooks=[dict(type='EMAHook', decay=0.3), dict(type='Meddler')],
        )
        | changes
    )


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_run(actual, expected):
    """Two work directories have the same metrics, byte for byte, and end with the same weights and state."""
    assert (actual / 'metrics.jsonl').read_bytes() == (expected / 'metrics.jsonl').read_bytes()
    for name in ('', 'best'):
        ours, theirs = (Checkpoint(folder / 'checkpoints' / name) for folder in (actual, expected))
        assert ours.iteration == theirs.iteration
        assert_identical(dict(ours.weights()), dict(theirs.weights()))
        assert_identical(*(c.state(at='hooks').get('EMAHook') for c in (ours, theirs)))


def snapshot(folder):
    """All that lies in a folder, except the text log, to which a refused run adds its reason."""
    paths = (path for path in folder.rglob('*') if path.name != 'train.log')
    return {path: path.is_file() and path.read_bytes() for path in paths}


@contextmanager
def command(work_dir, *arguments, file_size=None, **changes):
    """``imoe train`` in a process group of its own, with its output in ``<work_dir>.out``."""
    config = Path(f'{work_dir}_config.py')
    config.write_text(dump_config(toy_config(work_dir, **changes)))
    context = multiprocessing.get_context('forkserver')  # Imports torch once for all tests.
    context.set_forkserver_preload(['imoe.builder', 'torch._dynamo'])
    argv = ['train', str(config), *arguments]
    process = context.Process(target=_train, args=(argv, f'{work_dir}.out', file_size))
    process.start()
    try:
        yield process
    finally:
        if process.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        process.join()


def run_command(work_dir, *arguments, **options):
    """The exit status and the output of ``command``."""
    with command(work_dir, *arguments, **options) as process:
        process.join(120)
        return process.exitcode, Path(f'{work_dir}.out').read_text()


def _train(argv, output, file_size):
    os.setsid()
    torch.set_num_threads(1)
    multiprocessing.set_start_method('fork', force=True)
    with open(output, 'w') as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))
    sys.exit(main(argv))
