"""Users' own models on several ranks, and the decisions that all ranks take together."""

import os
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from imoe.builder import build_runner, evaluate_checkpoint
from imoe.engine import Hook
from imoe.errors import ConfigError
from imoe.registry import HOOKS, MODELS
from imoe.tensors import local
from tests.parallel.runs import assert_same_run, lm_config, on_ranks, train_all
from tests.toys import checkpoints, records, toy_config

pytestmark = pytest.mark.slow
IMPORTS = dict(imports=['tests.parallel.test_agreement'])


@MODELS.register_module(force=True)
class Awkward(nn.Module):
    """Tied weights, a scalar, dropout, and with ``branch`` a layer that only some micro-batches use."""

    def __init__(self, branch=False):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.second.weight = self.first.weight
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.branch = nn.Linear(4, 4) if branch else None

    def forward(self, inputs, labels):
        hidden = self.second(F.dropout(self.first(inputs).tanh(), 0.2, self.training))
        if self.branch is not None and labels[0] == 0:
            hidden = hidden + self.branch(hidden)
        logits = self.head(hidden) * self.temperature
        return {'loss': F.cross_entropy(logits, labels), 'logits': logits}


@HOOKS.register_module(force=True)
class OnLastRank(Hook):
    """Does something on the last rank alone, in the third update."""

    priority = 'HIGHEST'

    def __init__(self, action):
        self.action = action

    def after_backward(self, runner):
        if runner.iter == 2 and runner.rank == runner.world.size - 1:
            if self.action == 'overflow':
                local(next(runner.model.parameters()).grad).view(-1)[0] = torch.inf
            elif self.action == 'signal':
                os.kill(os.getpid(), signal.SIGTERM)
            else:
                runner.stop()


def own_config(work_dir, **changes):
    base = dict(
        custom_imports=IMPORTS,
        train_data=dict(dataset=dict(type='ToyData', size=21, noise=0.1), batch_size=2, global_batch_size=8),
        val_data=dict(dataset=dict(type='ToyData', size=7), batch_size=2, metrics=[dict(type='Accuracy')]),
        optimizer=dict(type='SGD', lr=0.1, momentum=0.9),
        optimizer_config=dict(grad_clip=dict(max_norm=0.3)),
        total_epochs=2,
        log_level='ERROR',
    )
    return toy_config(work_dir, **base | changes)


@pytest.mark.parametrize(
    ('changes', 'layouts'),
    [
        (dict(model=dict(type='Awkward')), [{}, dict(fsdp=True)]),
        (dict(model=dict(type='Awkward'), recompute=True), [{}, dict(fsdp=True)]),
        (dict(model=dict(type='Awkward', branch=True), find_unused_parameters=True), [{}, dict(fsdp=True)]),
        (
            dict(model=dict(type='ToyMoE', top_k=1, normalize=False, bias=True, bias_update_rate=0.01)),
            [{}, dict(expert=2), dict(expert=2, fsdp=True), dict(expert=4)],
        ),
    ],
    ids=['awkward', 'recomputed', 'unused', 'experts'],
)
def test_a_users_model_matches_one_process(tmp_path, changes, layouts):
    """The epochs and the validation set leave some ranks without samples."""
    train_all([own_config(tmp_path / 'one', **changes)])
    configs = [own_config(tmp_path / str(i), parallel=layout, **changes) for i, layout in enumerate(layouts)]
    on_ranks(4, train_all, configs)
    for config in configs:
        assert_same_run(config['work_dir'], tmp_path / 'one')


def refusal(config):
    with pytest.raises(ConfigError) as caught:
        train_all([config])
    return str(caught.value)


@MODELS.register_module(force=True)
class Idle(Awkward):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(1, 1)


def test_unused_parameters_without_the_flag_are_named_before_any_update(tmp_path):
    for message in on_ranks(2, refusal, own_config(tmp_path, model=dict(type='Idle'))):
        assert 'find_unused_parameters' in message and 'spare.weight' in message
    assert not records(tmp_path)


def test_running_statistics_evaluate_as_they_are_saved(tmp_path):
    changes = dict(model=dict(type='ToyModel', batch_norm=True), train_data__drop_last=True)
    configs = [
        own_config(tmp_path / str(fsdp), parallel=dict(fsdp=fsdp), **changes) for fsdp in (False, True)
    ]
    on_ranks(2, train_all, configs)
    for config in configs:
        saved = evaluate_checkpoint(config, config['work_dir'])
        assert saved['loss'] == pytest.approx(records(config['work_dir'], 'val')[-1]['loss'], 1e-6)


def outcomes(configs):
    results = []
    for config in configs:
        runner = build_runner(config)
        runner.train()
        results.append((runner.iter, runner.metrics.get('skipped'), runner.loss_scale, runner.stop_signal))
    return results


@pytest.mark.parametrize('layout', [dict(fsdp=True, expert=2), dict(pipeline=2)], ids=str)
def test_what_one_rank_meets_holds_for_all(tmp_path, layout):
    def config(name, hook, **changes):
        return lm_config(
            tmp_path / name, parallel=layout, custom_imports=IMPORTS, custom_hooks=[hook], **changes
        )

    configs = [
        config('overflow', dict(type='OnLastRank', action='overflow'), fp16=dict(init_scale=64.0)),
        config('signal', dict(type='OnLastRank', action='signal')),
        config('stop', dict(type='OnLastRank', action='stop')),
        config('early', dict(type='EarlyStoppingHook', target=100)),
    ]
    expected = [(5, 1, 32.0, 0), (3, None, 1.0, signal.SIGTERM), (3, None, 1.0, 0), (2, None, 1.0, 0)]
    assert on_ranks(2, outcomes, configs) == [expected, expected]
    assert 'iter_3' in checkpoints(tmp_path / 'signal')
