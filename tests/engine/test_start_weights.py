"""Weights that a checkpoint supplies are not drawn, and every result is as if they had been."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import imoe
from benchmarks.resume import DrawCounter
from imoe.builder import build_runner, evaluate_checkpoint
from imoe.checkpoint import Checkpoint
from imoe.engine import Hook
from imoe.layers.conversion import Conversion
from imoe.parallel.initialization import Initializer
from imoe.registry import DATASETS, HOOKS, MODELS
from tests.parallel.runs import (
    VOCABULARY,
    RaggedText,
    assert_identical_run,
    lm_config,
    on_ranks,
    train_all,
)
from tests.toys import train

IMPORTS = dict(imports=['tests.engine.test_start_weights'])
OUTSIDE_BLOCKS = 2 * VOCABULARY * 16  # The embedding and the head.
LACKING = 'layers.1.attention.k.weight', 'layers.2.feed_forward.experts.up_weight', 'head.weight'


@contextmanager
def drawing_everything():
    """As before anything was skipped."""
    with mock.patch('imoe.builder.model.Initializer', lambda model, seed, *_, **__: Initializer(model, seed)):
        yield


class Block(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer('noise', torch.empty(4), persistent=quirk != 'non-persistent buffer')

    def forward(self, x):
        return self.linear(x) + self.noise


class GrowingBlock(Block):
    def conversions(self, offered):
        """Keeps a row of its own initial weights."""
        grow = Conversion(
            ['linear.weight'], lambda old: torch.cat([old[:3], self.linear.weight[3:]]), 'grown'
        )
        return {'linear.weight': grow}


def save_a_copy(module, state, prefix, metadata):
    state[f'{prefix}noise'] = state[f'{prefix}noise'].clone()


@MODELS.register_module(force=True)
class Quirky(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        kind = GrowingBlock if quirk == 'conversion' else Block
        self.layers, self.head = nn.Sequential(kind(quirk), kind(quirk)), nn.Linear(4, 4)
        if quirk == 'tied weight':
            self.head.weight = self.layers[1].linear.weight
        if quirk == 'state dict hook':
            self.layers[0].register_state_dict_post_hook(save_a_copy)

    def blocks(self):
        return list(self.layers)

    def reset_parameters(self):
        for tensor in (*self.parameters(), *self.buffers()):
            tensor.normal_(std=0.3)

    def forward(self, inputs, labels):
        return dict(loss=nn.functional.cross_entropy(self.head(self.layers(inputs[:, :4])), labels))


@HOOKS.register_module(force=True)
class Drift(Hook):
    """Logs the distance from the initial weights, which it finds again on resuming."""

    def prepare(self, runner):
        self.start = runner.model.head.weight.detach().clone()

    def after_train_iter(self, runner):
        runner.metrics['drift'] = (runner.model.head.weight - self.start).norm().item()


@DATASETS.register_module(force=True)
class UnseededText(RaggedText):
    def __init__(self):
        super().__init__(size=4)
        self.offset = int(torch.randint(1000, ()))

    def __getitem__(self, index):
        return super().__getitem__(index + self.offset)


@pytest.fixture(scope='module')
def source(tmp_path_factory):
    """A finished run, beside a file of its weights that lacks some."""
    folder = tmp_path_factory.mktemp('source')
    train_all([lm_config(folder, total_iters=1, seed=5)])
    weights = {name: tensor for name, tensor in Checkpoint(folder).weights().items() if name not in LACKING}
    save_file(weights, folder / 'some.safetensors')
    return folder


def test_a_resume_draws_nothing_and_a_load_only_what_is_outside_the_blocks(source, tmp_path):
    def draws(work):
        with DrawCounter() as counter:
            work()
        return counter.count

    def start(**changes):
        build_runner(lm_config(tmp_path, **changes)).resources.close()

    assert draws(start) > 10 * OUTSIDE_BLOCKS
    assert draws(lambda: start(resume_from=str(source))) == 0
    assert draws(lambda: start(load_from=str(source))) == OUTSIDE_BLOCKS
    assert draws(lambda: imoe.load_model(source)) == OUTSIDE_BLOCKS


def load_both_ways(folder, source, layouts):
    def configs(name):
        shared = dict(load_from=str(source / 'some.safetensors'), total_iters=1)
        return [lm_config(folder / f'{name}{i}', parallel=each, **shared) for i, each in enumerate(layouts)]

    train_all(configs('skipped'))
    with drawing_everything():
        train_all(configs('drawn'))


def test_weights_that_a_file_lacks_get_their_usual_values(source, tmp_path):
    load_both_ways(tmp_path, source, [None])
    assert_identical_run(tmp_path / 'skipped0', tmp_path / 'drawn0')


@pytest.mark.slow
def test_they_do_so_in_every_layout(source, tmp_path):
    layouts = [None, dict(fsdp=True, expert=2), dict(tensor=2), dict(pipeline=2)]
    on_ranks(2, load_both_ways, tmp_path, source, layouts)
    for index in range(len(layouts)):
        assert_identical_run(tmp_path / f'skipped{index}', tmp_path / f'drawn{index}')


def test_what_is_drawn_after_a_load_stays_the_same(source, tmp_path):
    config = lm_config(tmp_path, custom_imports=IMPORTS, val_data__dataset=dict(type='UnseededText'))

    def results():
        values = evaluate_checkpoint(config, source)
        imoe.load_model(source)
        return values, torch.rand(3).tolist()

    with drawing_everything():
        expected = results()
    assert results() == expected


@pytest.mark.parametrize('quirk', ['non-persistent buffer', 'tied weight', 'state dict hook', 'conversion'])
def test_a_users_model_loads_and_resumes_as_if_all_were_drawn(tmp_path, quirk):
    shared = dict(custom_imports=IMPORTS, model=dict(type='Quirky', quirk=quirk), val_data=None)
    train(tmp_path / 'source', total_iters=1, seed=5, **shared)
    weights = Checkpoint(tmp_path / 'source').weights()
    some = {name: tensor.clone() for name, tensor in weights.items() if name != 'layers.1.linear.bias'}
    save_file(some, tmp_path / 'some.safetensors')
    shared['load_from'] = str(tmp_path / 'some.safetensors')

    with drawing_everything():
        train(tmp_path / 'drawn', total_iters=2, **shared)
    train(tmp_path / 'skipped', total_iters=1, **shared)
    train(tmp_path / 'skipped', resume=True, total_iters=2, **shared)
    assert_identical_run(tmp_path / 'skipped', tmp_path / 'drawn')


def test_a_hook_that_reads_the_weights_before_a_resume_finds_the_initial_ones(tmp_path):
    shared = dict(custom_imports=IMPORTS, eval_iter_period=1, custom_hooks=[dict(type='Drift')])
    train_all([lm_config(tmp_path / 'unbroken', total_iters=2, **shared)])
    train_all([lm_config(tmp_path / 'resumed', total_iters=n, **shared) for n in (1, 2)], resume=True)
    assert_identical_run(tmp_path / 'resumed', tmp_path / 'unbroken')
