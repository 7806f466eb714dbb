"""The ways in which users write models and hooks, on two ranks against one process."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from imoe.builder import build_runner
from imoe.builder.plan import describe_run
from imoe.engine import Hook
from imoe.errors import ConfigError
from imoe.layers import Experts, MoE
from imoe.parallel.checks import check_layout
from imoe.parallel.layout import Layout
from imoe.registry import HOOKS, MODELS, OPTIMIZERS
from tests.parallel.runs import assert_same_run, on_ranks, train_all
from tests.parallel.test_agreement import own_config
from tests.parallel.test_planning import planned_bytes

IMPORTS = dict(imports=['tests.parallel.test_own_models'])


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.moe = nn.Linear(4, 4), MoE(4, 8, 4, 2)

    def forward(self, x):
        return x + self.moe(self.linear(x).tanh())[0]


@MODELS.register_module(force=True)
class Stack(nn.Module):
    """It has blocks but no ``reset_parameters``, reports no routing, and returns a bare loss."""

    def __init__(self, shared=None, rounds=1):
        super().__init__()
        self.first, self.head, self.rounds = nn.Linear(4, 4), nn.Linear(4, 3), rounds
        self.layers = nn.ModuleList([Mixer(), Mixer()])
        if shared == 'weight':
            self.layers[0].linear.weight = self.first.weight
        elif shared:
            setattr(self.layers[1], shared, getattr(self.layers[0], shared))

    def blocks(self):
        return list(self.layers)

    def forward(self, inputs, labels):
        hidden = self.first(inputs)
        for block in self.blocks() * self.rounds:
            hidden = block(hidden)
        return F.cross_entropy(self.head(hidden), labels)


@MODELS.register_module(force=True)
class MetaStack(Stack):
    def reset_parameters(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)


@HOOKS.register_module(force=True)
class Thaw(Hook):
    """Starts to train the first layer, which the config has frozen, in the second update."""

    def before_train_iter(self, runner):
        if runner.iter == 1:
            runner.model.first.requires_grad_(True)

    @torch.no_grad()
    def after_train_iter(self, runner):
        for parameter in runner.model.first.parameters() if runner.iter > 1 else ():
            parameter -= 0.1 * parameter.grad
            parameter.grad = None


CASES = {
    'a block called twice': dict(model__rounds=2),
    'a weight tied to the root': dict(model__shared='weight'),
    'the same from the meta device': dict(model__shared='weight', model__type='MetaStack'),
    'a layer in two blocks': dict(model__shared='linear'),
    'experts in two blocks': dict(model__shared='moe'),
    'a layer that thaws': dict(
        optimizer__frozen=['first'], optimizer_config=None, custom_hooks=[dict(type='Thaw')]
    ),
    'background saves': dict(checkpoint_config=dict(iter_period=1, background=True)),
    'Muon': dict(optimizer=dict(type='Muon', lr=0.01, ns_dtype='float32')),
}


def stack_config(work_dir, **changes):
    base = dict(model=dict(type='Stack'), val_data__metrics=[], total_epochs=1)
    return own_config(work_dir, custom_imports=IMPORTS, **base | changes)


@pytest.mark.slow
@pytest.mark.parametrize('case', CASES)
def test_two_ranks_match_one_process(tmp_path, case):
    layouts = [{}, dict(fsdp=True), dict(expert=2)]
    train_all([stack_config(tmp_path / 'one', **CASES[case])])
    configs = [stack_config(tmp_path / str(i), parallel=p, **CASES[case]) for i, p in enumerate(layouts)]
    on_ranks(2, train_all, configs)
    for config in configs:
        print(config['parallel'])
        assert_same_run(config['work_dir'], tmp_path / 'one')


@MODELS.register_module(force=True)
class Fork(Stack):
    """A micro-batch takes one of two layers of the same shape, and none takes the third."""

    def __init__(self):
        super().__init__()
        self.ways = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, inputs, labels):
        return super().forward(self.ways[int(labels[0]) % 2](inputs), labels)


@pytest.mark.slow
def test_sharded_ranks_may_use_different_parameters_and_an_unused_one_does_not_decay(tmp_path):
    changes = dict(model=dict(type='Fork'), optimizer__weight_decay=0.1)
    train_all([stack_config(tmp_path / 'one', **changes)])
    layouts = [dict(fsdp=True), dict(expert=2)]
    on_ranks(
        2, train_all, [stack_config(tmp_path / str(i), parallel=p, **changes) for i, p in enumerate(layouts)]
    )
    for name in '01':
        assert_same_run(tmp_path / name, tmp_path / 'one')


@HOOKS.register_module(force=True)
class SumInputs(Hook):
    per_rank, total = True, 0.0

    def before_train_iter(self, runner):
        self.total += sum(float(batch.data['inputs'].sum()) for batch in runner.micro_batches)

    def state_dict(self):
        return {'total': self.total}

    def load_state_dict(self, state):
        self.total = state['total']


def sums_of_inputs(configs):
    totals = []
    for config in configs:
        runner = build_runner(config, resume=True)
        runner.train()
        totals += [hook.total for hook in runner.hooks if isinstance(hook, SumInputs)]
    return totals


@pytest.mark.slow
def test_each_rank_resumes_its_own_hook_state(tmp_path):
    hook, stop = dict(type='SumInputs'), dict(type='StopAt', iteration=1)
    runs = [('unbroken', [hook]), ('broken', [hook, stop]), ('broken', [hook])]
    first, second = on_ranks(2, sums_of_inputs, [stack_config(tmp_path / n, custom_hooks=h) for n, h in runs])
    assert first[0] == first[2] != second[2] == second[0]


@MODELS.register_module(force=True)
class Eager(Stack):
    """Its constructor cannot run on the meta device."""

    def __init__(self, shared=None):
        super().__init__(shared)
        self.rates = torch.linspace(0, 1, 3).numpy()


@MODELS.register_module(force=True)
class EagerMetaStack(Eager, MetaStack):
    pass


def test_a_constructor_that_fails_on_the_meta_device_is_built_whole(tmp_path, caplog):
    train_all(
        [
            stack_config(tmp_path / name, model__type=name, log_level='WARNING')
            for name in ('EagerMetaStack', 'Stack')
        ]
    )
    assert 'built whole' in caplog.text
    assert_same_run(tmp_path / 'EagerMetaStack', tmp_path / 'Stack', tolerance=0)


def test_the_dry_run_takes_a_constructor_that_reads_its_tensors(tmp_path):
    changes = dict(model__shared='weight', parallel=dict(fsdp=True))
    plans = [describe_run(stack_config(tmp_path, model__type=t, **changes), 2) for t in ('Eager', 'Stack')]
    assert planned_bytes(plans[0]) == planned_bytes(plans[1])


@OPTIMIZERS.register_module(force=True)
class Historian(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, needs_gpu=False):
        super().__init__(params, dict(lr=lr, needs_gpu=needs_gpu))

    def step(self):
        for group in self.param_groups:
            assert not group['needs_gpu']
            for parameter in group['params']:
                self.state[parameter]['history'] = [parameter.grad.clone() for _ in range(3)]


def test_the_dry_run_measures_a_users_optimizer_or_says_that_it_cannot(tmp_path):
    weights, _, state = planned_bytes(
        describe_run(stack_config(tmp_path, optimizer=dict(type='Historian')), 2)
    )
    assert state == 3 * weights
    plan = describe_run(stack_config(tmp_path, optimizer=dict(type='Historian', needs_gpu=True)), 2)
    assert 'optimizer:  unknown' in plan


def test_experts_of_a_users_class_are_refused_rather_than_left_whole():
    class Mine(Experts):
        pass

    with pytest.raises(ConfigError, match='Mine, a subclass of Experts'):
        check_layout(Mine(4, 4, 2), Layout(expert=2))
