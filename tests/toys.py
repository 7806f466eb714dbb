"""A model, a dataset and a config small enough for whole runs in a fraction of a second.

Importing this module registers them. A subprocess needs the repository on its path; the config does the rest.
"""

import json
import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from imoe.builder import build_runner
from imoe.engine import Hook
from imoe.layers import MoE
from imoe.models import ModelOutput
from imoe.registry import DATASETS, HOOKS, MODELS

FEATURES, CLASSES = 4, 3


@MODELS.register_module()
class ToyModel(nn.Module):
    """A plain classifier that returns its mean loss and its scores."""

    def __init__(self, hidden_size=8, dropout=0.0, batch_norm=False):
        super().__init__()
        self.encoder = nn.Linear(FEATURES, hidden_size)
        self.norm = nn.BatchNorm1d(hidden_size) if batch_norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden_size, CLASSES)

    def forward(self, inputs, labels):
        logits = self.head(self.dropout(self.norm(self.encoder(inputs)).tanh()))
        return {'loss': F.cross_entropy(logits, labels), 'logits': logits}


@MODELS.register_module()
class ToyMoE(nn.Module):
    """A classifier around one expert layer, which takes the arguments. It returns a ``ModelOutput``."""

    def __init__(self, dropout=0.0, num_experts=4, top_k=2, **moe):
        super().__init__()
        self.encoder = nn.Linear(FEATURES, 8)
        self.moe = MoE(8, 8, num_experts, top_k, **moe)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(8, CLASSES)

    def loss_counts(self, inputs, labels):
        return {'loss': len(labels)}

    def forward(self, inputs, labels):
        hidden = self.encoder(inputs)[:, None]
        mixed, routing = self.moe(hidden)
        logits = self.head(self.dropout(hidden + mixed))[:, 0]
        loss = F.cross_entropy(logits, labels, reduction='sum')
        return ModelOutput({'loss': loss}, routing={'moe': routing}, predictions=logits)


@DATASETS.register_module()
class ToyData:
    """Points labelled by their greatest coordinate.

    Args:
        noise: Augmentation, drawn from the global generators of torch, NumPy and Python.
        nan_at: The indices of samples that hold NaN.
    """

    def __init__(self, size=22, noise=0.0, nan_at=(), seed=0):
        self.inputs = torch.randn(size, FEATURES, generator=torch.Generator().manual_seed(seed))
        self.labels = self.inputs[:, :CLASSES].argmax(1)
        self.inputs[list(nan_at)] = torch.nan
        self.noise = noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        jitter = torch.randn(FEATURES) + np.random.randn() + random.gauss(0, 1)
        return {'inputs': self.inputs[index] + self.noise * jitter, 'labels': self.labels[index]}


@HOOKS.register_module()
class StopAt(Hook):
    """Ends the run after that many updates: with a checkpoint, or with ``crash`` by raising."""

    def __init__(self, iteration, crash=False):
        self.iteration, self.crash = iteration, crash

    def after_train_iter(self, runner):
        if runner.iter == self.iteration:
            if self.crash:
                raise ZeroDivisionError('a planned crash')
            runner.stop()


def toy_config(work_dir, **changes):
    """Twelve logged updates of four samples. A change ``a__b=1`` sets ``config['a']['b']``."""
    config = dict(
        custom_imports=dict(imports=['tests.toys']),
        model=dict(type='ToyModel'),
        train_data=dict(dataset=dict(type='ToyData'), batch_size=4),
        val_data=dict(dataset=dict(type='ToyData', size=10, seed=1), batch_size=4),
        optimizer=dict(type='AdamW', lr=0.05),
        by_iter=True,
        total_iters=12,
        log_config=dict(period=1, tensorboard=False),
        model_device='cpu',
        seed=0,
        work_dir=str(work_dir),
    )
    if changes.get('total_epochs'):
        config |= dict(by_iter=False, total_iters=None)
    for path, value in changes.items():
        *parents, name = path.split('__')
        section = config
        for parent in parents:
            section[parent] = dict(section.get(parent) or {})
            section = section[parent]
        section[name] = value
    return config


def train(work_dir, resume=False, **changes):
    """Run ``toy_config`` in this process, and return the finished Runner."""
    runner = build_runner(toy_config(work_dir, **changes), resume)
    runner.train()
    return runner


def records(work_dir, mode=None):
    """The lines of ``metrics.jsonl``: all, or those of one mode."""
    lines = map(json.loads, Path(work_dir, 'metrics.jsonl').read_text().splitlines())
    return [line for line in lines if mode in (None, line['mode'])]


def checkpoints(work_dir):
    """The names in the run's ``checkpoints`` folder."""
    return {path.name for path in Path(work_dir).glob('checkpoints/*')}
