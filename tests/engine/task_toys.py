"""A model with three tasks, and a config that mixes them."""

import torch
import torch.nn.functional as F
from torch import nn

from imoe.builder import build_runner
from imoe.engine import Hook
from imoe.errors import ConfigError
from imoe.layers import MoE
from imoe.models import ModelOutput
from imoe.registry import HOOKS, MODELS
from tests.toys import CLASSES, FEATURES, toy_config


@MODELS.register_module()
class ToyTasks(nn.Module):
    """Shared blocks and a head per task. The class 0 counts in no loss, so counts differ between batches.

    Args:
        odd: How the task ``b`` differs: by a second pass (``'twice'``), or by not using its first.
    """

    def __init__(self, dropout=0.0, odd=None, collective=()):
        super().__init__()
        self.encoder, self.dropout, self.odd = nn.Linear(FEATURES, 8), nn.Dropout(dropout), odd
        self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        self.moe = MoE(8, 8, 4, 2)
        self.tasks = nn.ModuleDict({name: nn.Linear(8, CLASSES) for name in ('a', 'b', 'c', 'idle')})
        self.bound = []
        for name in collective:
            self.tasks[name].needs_all_ranks = True

    def blocks(self):
        return list(self.layers)

    def bind_datasets(self, training, evaluation, task=None):
        self.bound.append((task, training and len(training), evaluation and len(evaluation)))

    def loss_counts(self, inputs, labels, task):
        return {'loss': (labels > 0).sum()}

    def forward(self, inputs, labels, task):
        first, second = self._encode(inputs), self._encode(-inputs)
        hidden = second if (task, self.odd) == ('b', 'unused') else first - second
        if (task, self.odd) == ('b', 'twice'):
            hidden = hidden + self._encode(2 * inputs)
        mixed, routing = self.moe(hidden[:, None])
        logits = self.tasks[task](self.dropout(hidden + mixed[:, 0]))
        loss = F.cross_entropy(logits, labels, reduction='sum', ignore_index=0)
        logs = {'accuracy': (logits.argmax(1) == labels).float().mean()}
        return ModelOutput({'loss': loss}, logs, {'moe': routing}, logits)

    def _encode(self, inputs):
        hidden = self.encoder(inputs)
        for layer in self.layers:
            hidden = torch.tanh(layer(hidden))
        return hidden


@HOOKS.register_module()
class NoteTasks(Hook):
    """Keeps the tasks of this rank's micro-batches, update by update."""

    def prepare(self, runner):
        runner.tasks_seen = []

    def before_train_iter(self, runner):
        runner.tasks_seen.append([batch.task for batch in runner.micro_batches])


def part(size, batch_size, noise=0.0, **more):
    return dict(
        dataset=dict(type='ToyData', size=size, seed=size, noise=noise), batch_size=batch_size, **more
    )


def tasks_config(work_dir, **changes):
    """Twelve updates of four micro-batches."""
    tasks = dict(a=part(7, 3, 0.1, weight=2), b=part(11, 2, 0.1), c=part(5, 4, 0.1, weight=0.5))
    base = dict(
        custom_imports=dict(imports=['tests.engine.task_toys']),
        model=dict(type='ToyTasks', dropout=0.1),
        train_data=dict(tasks=tasks, global_micro_batches=4),
        val_data=dict(tasks=dict(a=part(9, 4), b=part(6, 2))),
        optimizer=dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=0.01),
        custom_hooks=[dict(type='NoteTasks')],
        dist_params=dict(timeout=60),
    )
    return toy_config(work_dir, **base | changes)


def tasks_of_runs(configs):
    """Train each, and return this rank's tasks in order, or the message that refused the run."""
    seen = {}
    for name, config in configs.items():
        runner = build_runner(config, resume=True)
        try:
            runner.train()
            seen[name] = [task for update in runner.tasks_seen for task in update]
        except ConfigError as error:
            seen[name] = str(error)
    return seen


def assert_ranks_differed(seen, name):
    first, second = (rank[name] for rank in seen)
    assert isinstance(first, list), first
    assert sum(a != b for a, b in zip(first, second, strict=True)) >= 2
