"""The tutorial's SAM and GAN, other ways to write a step, and the plain loops that they must equal."""

import copy

import torch
from torch import nn

from imoe.builder import build_runner
from imoe.engine import Hook
from imoe.engine.hooks import OptimizerHook
from imoe.registry import DATASETS, HOOKS, MODELS, OPTIMIZERS
from imoe.seeding import derive_seed, seed_all
from tests.docs.pages import blocks, read
from tests.toys import toy_config

TUTORIAL = {}
for block in blocks(read('tutorials/own-step.md')):
    if block['lead'].endswith(('`sam.py`:', '`gan.py`:')):
        TUTORIAL['__name__'] = __name__
        exec(block['code'], TUTORIAL)

UPDATES, ROWS, SLOTS = 4, 2, 4  # An update has four micro-batches of two rows.
RHO, MAX_NORM = 0.5, 0.3


@DATASETS.register_module()
class PlanePoints:
    def __init__(self):
        self.points = torch.randn(UPDATES * ROWS * SLOTS, 2, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return dict(points=self.points[index], labels=(self.points[index, 0] > 0).long())


@MODELS.register_module()
class DropoutNet(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8, bias), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2, bias))

    def forward(self, points, labels, shift=0.0):
        return nn.functional.cross_entropy(self.net(points + shift), labels)


@MODELS.register_module()
class BlockGAN(TUTORIAL['RingGAN']):
    """FSDP makes a unit of each player."""

    def blocks(self):
        return [self.generator, self.discriminator]


@OPTIMIZERS.register_module()
class WrappingSAM(torch.optim.Optimizer):
    """As SAM is usually published: around another optimizer, with a closure that only looks optional.

    It also hides its moves from torch behind ``.data``, and leaves the clearing of gradients to the closure.
    """

    def __init__(self, params, base_optimizer, rho, **kwargs):
        super().__init__(params, dict(rho=rho, **kwargs))
        self.inner = getattr(torch.optim, base_optimizer)(self.param_groups, **kwargs)
        self.param_groups = self.inner.param_groups

    def step(self, closure=None):
        assert closure is not None
        (group,) = self.param_groups
        norm = nn.utils.get_total_norm([p.grad for p in group['params']])
        for p in group['params']:
            self.state[p]['original'] = p.data.clone()
            p.data.add_(p.grad * group['rho'] / norm)
        closure()
        for p in group['params']:
            p.data.copy_(self.state[p]['original'])
        self.inner.step()


@HOOKS.register_module()
class ShiftedPass(Hook):
    """Adds the gradient of shifted inputs to the update's, as adversarial training does."""

    def __init__(self, early=False, nested=False):
        self.priority = 'ABOVE_NORMAL' if early else 'VERY_HIGH'
        self.early, self.nested = early, nested

    def before_train_iter(self, runner):
        if self.early:
            runner.forward_backward(shift=1.0)

    def after_backward(self, runner):
        if self.nested:
            runner.forward_backward(lambda points, labels: runner.model(points + 1, labels))
        elif not self.early:
            runner.forward_backward(shift=1.0)


@HOOKS.register_module()
class OwnBackward(Hook):
    """Calls ``backward`` itself: on its rank's data, or on a penalty that is the same on all ranks."""

    def __init__(self, stage, penalty=False, priority='VERY_HIGH'):
        self.stage, self.penalty, self.priority = stage, penalty, priority

    def before_train_iter(self, runner):
        self.run(runner, 'before_train_iter')

    def after_backward(self, runner):
        self.run(runner, 'after_backward')

    def after_train_iter(self, runner):
        self.run(runner, 'after_train_iter')

    def run(self, runner, stage):
        if stage == self.stage and self.penalty:
            for weight in runner.model.parameters():
                weight.square().sum().backward()
        elif stage == self.stage:
            runner.model(**runner.micro_batches[0].data).backward()


@HOOKS.register_module()
class SAMByHand(Hook):
    """Right on one process without gradient accumulation, and wrong on several ranks."""

    priority = 'VERY_HIGH'

    def after_backward(self, runner):
        moves = {weight: RHO * weight.grad for weight in runner.model.parameters()}
        self.move(moves, 1)
        runner.optimizer.zero_grad()
        runner.model(**runner.micro_batches[0].data).backward()
        self.move(moves, -1)

    @torch.no_grad()
    def move(self, moves, sign):
        for weight, move in moves.items():
            weight += sign * move


@HOOKS.register_module()
class TwoSteps(OptimizerHook):
    def update_weights(self, runner):
        self.step_optimizer(runner)
        self.step_optimizer(runner)


@HOOKS.register_module()
class StepsDirectly(OptimizerHook):
    def update_weights(self, runner):
        runner.optimizer.step()


def step_config(work_dir, **changes):
    base = dict(
        custom_imports=dict(imports=[__name__]),
        model=dict(type='DropoutNet'),
        train_data=dict(
            dataset=dict(type='PlanePoints'), batch_size=ROWS, global_batch_size=ROWS * SLOTS, shuffle=False
        ),
        val_data=None,
        optimizer=dict(type='SGD', lr=0.1, momentum=0.9),
        total_iters=UPDATES,
        checkpoint_config=dict(iter_period=2),
        log_level='ERROR',
        dist_params=dict(timeout=120),
    )
    return toy_config(work_dir, **base | changes)


class PlainLoop:
    """A model with the run's first weights, and passes over the same data with the same random draws."""

    def __init__(self, config):
        runner = build_runner(config)
        runner.resources.close()
        self.model = copy.deepcopy(runner.model)
        self.weights = list(self.model.parameters())
        self.data = list(torch.utils.data.DataLoader(PlanePoints(), ROWS))
        self.sgd = torch.optim.SGD(self.weights, lr=0.1, momentum=0.9)

    def backward(self, update, function=None, clear=True, **kwargs):
        if clear:
            self.model.zero_grad()
        total = 0.0
        for slot in range(SLOTS):
            seed_all(derive_seed(0, 'forward', update), slot)
            loss = (function or self.model)(**self.data[update * SLOTS + slot], **kwargs) / SLOTS
            loss.backward()
            total += loss.item()
        return total


def sam(loop, max_norm=MAX_NORM):
    for update in range(UPDATES):
        loss = loop.backward(update)
        originals = copy.deepcopy(loop.model.state_dict())
        norm = nn.utils.get_total_norm([weight.grad for weight in loop.weights])
        for weight in loop.weights:
            weight.data += RHO * weight.grad / norm
        sam_loss = loop.backward(update)
        loop.model.load_state_dict(originals)
        norm = nn.utils.clip_grad_norm_(loop.weights, max_norm)
        loop.sgd.step()
        yield dict(loss=loss, sam_loss=sam_loss, grad_norm=norm.item())


def wrapping_sam(loop):
    for values in sam(loop, max_norm=torch.inf):
        yield dict(loss=values['loss'])


def gan(loop):
    players = loop.model.discriminator, loop.model.generator
    first = torch.optim.Adam(players[0].parameters(), lr=0.01)
    second = torch.optim.SGD(players[1].parameters(), lr=0.3, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(second, 3)
    for update in range(UPDATES):
        loss = loop.backward(update)
        nn.utils.clip_grad_norm_(players[0].parameters(), MAX_NORM)
        first.step()
        generator_loss = loop.backward(update, loop.model.generator_loss)
        nn.utils.clip_grad_norm_(players[1].parameters(), MAX_NORM)
        second.step()
        scheduler.step()
        yield dict(loss=loss, generator_loss=generator_loss)


def lbfgs(loop):
    optimizer = torch.optim.LBFGS(loop.weights, lr=0.1, max_iter=2, history_size=3)
    for update in range(UPDATES):
        yield dict(loss=optimizer.step(lambda: loop.backward(update)))  # noqa: B023


def shifted(loop):
    for update in range(UPDATES):
        loss = loop.backward(update)
        loop.backward(update, clear=False, shift=1.0)
        loop.sgd.step()
        yield dict(loss=loss)


def penalised(loop):
    for update in range(UPDATES):
        loss = loop.backward(update)
        sum(weight.square().sum() for weight in loop.weights).backward()
        loop.sgd.step()
        yield dict(loss=loss)


def plain(loop, steps=1):
    for update in range(UPDATES):
        loss = loop.backward(update)
        for _ in range(steps):
            loop.sgd.step()
        yield dict(loss=loss)


def own_backward(stage, **arguments):
    return dict(custom_hooks=[dict(type='OwnBackward', stage=stage, **arguments)])


CLIP = dict(max_norm=MAX_NORM)
GENERATOR = dict(
    params=['generator.*'], type='SGD', lr=0.3, momentum=0.5, lr_config=dict(policy='StepLR', step_size=3)
)
GAN = dict(
    model=dict(type='RingGAN', width=8),
    optimizer=dict(type='Adam', lr=0.01, groups=dict(generator=GENERATOR)),
    lr_config=dict(policy='ConstantSchedule'),
    optimizer_config=dict(type='GANHook', grad_clip=CLIP),
    find_unused_parameters=True,
)
WRAPPING_SAM = dict(type='WrappingSAM', base_optimizer='SGD', rho=RHO, lr=0.1, momentum=0.9)
CASES = {  # The plain loop, and the changes to the config.
    'sam': (sam, dict(optimizer_config=dict(type='SAMHook', rho=RHO, grad_clip=CLIP))),
    'gan': (gan, GAN),
    'gan_in_blocks': (gan, GAN | dict(model__type='BlockGAN')),
    'gan_recomputed': (gan, GAN | dict(recompute=True)),
    'sam_optimizer': (wrapping_sam, dict(optimizer=WRAPPING_SAM)),
    'lbfgs': (lbfgs, dict(optimizer=dict(type='LBFGS', lr=0.1, max_iter=2, history_size=3))),
    'added_pass': (shifted, dict(custom_hooks=[dict(type='ShiftedPass')])),
    'early_pass': (shifted, dict(custom_hooks=[dict(type='ShiftedPass', early=True)])),
    'nested_call': (shifted, dict(custom_hooks=[dict(type='ShiftedPass', nested=True)])),
    'two_steps': (lambda loop: plain(loop, steps=2), dict(optimizer_config=dict(type='TwoSteps'))),
    'own_penalty': (penalised, own_backward('after_backward', penalty=True)),
    'own_early_penalty': (penalised, own_backward('before_train_iter', penalty=True, priority='NORMAL')),
    'own_unused_gradient': (plain, own_backward('after_train_iter')),
}
