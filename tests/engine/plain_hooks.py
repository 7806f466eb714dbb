"""Hooks and datasets as users write them: with no ``state_dict`` and no call of imoe's."""

import random

import numpy as np
import torch
from torch.utils.data import Subset

from imoe.engine import Hook
from imoe.registry import DATASETS, HOOKS
from tests.toys import ToyData


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, inputs):
        return inputs * self.factor


@DATASETS.register_module()
class Augmented(ToyData):
    """It counts and caches what it reads, which no hook is to blame for."""

    def __init__(self, size=12, seed=0):
        super().__init__(size, seed=seed)
        self.transforms = [Scale(1.0)]
        self.offsets = np.zeros(size, np.float32)
        self.reads = 0
        self.cache = {}
        self.recent = []

    def __getitem__(self, index):
        self.reads += 1
        self.cache[int(index)] = object()
        self.recent.append(Scale(self.reads))
        sample = super().__getitem__(index)
        for transform in self.transforms:
            sample['inputs'] = transform(sample['inputs'])
        sample['inputs'] = sample['inputs'] + float(self.offsets[index])
        return sample


def set_number(hook, runner, dataset):
    dataset.noise += 0.5


def mutate_transform(hook, runner, dataset):
    dataset.transforms[0].factor *= -2


def scale_by_rank(hook, runner, dataset):
    dataset.transforms[0].factor = 2.0 + runner.rank


def add_transform(hook, runner, dataset):
    dataset.transforms.append(Scale(1 + random.random() + np.random.rand() + torch.rand(()).item()))


def set_lambda(hook, runner, dataset):
    shift = runner.iter
    dataset.transforms = [lambda inputs: inputs + shift]


def relabel_by_model(hook, runner, dataset):
    with runner.evaluating():
        dataset.labels[:] = runner.model(dataset.inputs, dataset.labels)['logits'].argmin(1)
    dataset.offsets[::2] = runner.metrics['loss']


def wrap_dataset(hook, runner, dataset):
    dataset.noise = 0.3
    runner.loader.dataset = Subset(dataset, torch.randperm(len(dataset)).tolist())


def swap_datasets(hook, runner, dataset):
    other = getattr(hook, 'other', None) or Augmented(seed=5)
    hook.other, runner.loader.dataset = dataset, other


def start_second_phase(hook, runner, dataset):
    """All but the first line must not happen again on resuming."""
    dataset.transforms = [Scale(runner.metrics['loss'])]
    runner.model.head.bias.data += 1
    runner.optimizer.param_groups[0]['lr'] *= 0.5
    runner.evaluate()


def change_validation(hook, runner, dataset):
    runner.evaluator.loader.dataset = Augmented(size=5 + runner.iter, seed=2)
    runner.evaluator.loader.dataset.transforms[0].factor = 3.0


def change_tasks(hook, runner, dataset):
    first, second = list(runner.loader.datasets)[:2]
    runner.loader.datasets[first].noise += 0.5
    old = runner.loader.datasets[second]
    runner.loader.datasets[second] = Subset(old, list(reversed(range(len(old)))))


def toggle_encoder(hook, runner, dataset):
    model = runner.model
    model.encoder.requires_grad_(not model.encoder.weight.requires_grad)
    model.norm.train(not model.norm.training)


def toggle_first_layers(hook, runner, dataset):
    for name, parameter in runner.model.named_parameters():
        if name.startswith(('layers.0.', 'layers.1.feed_forward')):
            parameter.requires_grad_(not parameter.requires_grad)


@HOOKS.register_module()
class Plain(Hook):
    """Calls one of the functions above in that stage, after each of these numbers of updates."""

    def __init__(self, action, stage='after_train_iter', at=(2, 4)):
        self.action, self.stage, self.at = globals()[action], stage, at

    def _act(self, runner, stage):
        if stage == self.stage and runner.iter in self.at:
            self.action(self, runner, runner.loader.datasets.get(None))

    def before_train_epoch(self, runner):
        self._act(runner, 'before_train_epoch')

    def before_train_iter(self, runner):
        self._act(runner, 'before_train_iter')

    def after_train_iter(self, runner):
        self._act(runner, 'after_train_iter')

    def after_train_epoch(self, runner):
        self._act(runner, 'after_train_epoch')
