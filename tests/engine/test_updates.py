"""Precision, clipping, and updates that are not finite."""

import copy

import pytest
import torch
from torch import nn

from imoe.builder import build_runner
from imoe.checkpoint import Checkpoint
from imoe.errors import RunError
from imoe.registry import MODELS
from tests.engine.probes import assert_identical, probe, spoil, weights
from tests.toys import ToyData, ToyModel, checkpoints, records, toy_config, train


@MODELS.register_module()
class SparseToy(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.table = nn.Embedding(3, 4, sparse=sparse)

    def forward(self, inputs, labels):
        return (self.table(labels) - inputs).square().mean()


@MODELS.register_module()
class Remembering(ToyModel):
    """Its buffer starts as None, and grows."""

    def __init__(self):
        super().__init__()
        self.register_buffer('seen', None)

    def forward(self, inputs, labels):
        self.seen = labels if self.seen is None else torch.cat([self.seen, labels])
        return super().forward(inputs, labels)


def gradients(runner):
    return [parameter.grad.clone() for parameter in runner.model.parameters()]


@pytest.mark.parametrize(
    'fp16',
    [
        dict(init_scale=2.0**20, growth_interval=3),
        dict(init_scale=2.0**16, growth_factor=8.0, backoff_factor=0.25, growth_interval=2),
    ],
)
def test_fp16_equals_a_loop_with_grad_scaler(tmp_path, fp16):
    changes = dict(
        total_epochs=4,
        train_data__shuffle=False,
        optimizer=dict(type='SGD', lr=0.1, momentum=0.9),
        optimizer_config=dict(grad_clip=dict(max_norm=0.5), max_nonfinite=1),
    )
    runner = build_runner(toy_config(tmp_path, fp16=fp16, **changes))
    model = copy.deepcopy(runner.model)
    runner.train()

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler, scales = torch.amp.GradScaler('cpu', **fp16), []
    for batch in [*torch.utils.data.DataLoader(ToyData(), 4)] * 4:
        optimizer.zero_grad()
        with torch.autocast('cpu', torch.float16):
            loss = model(**batch)['loss']
        scales.append(scaler.get_scale())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    assert [line['loss_scale'] for line in records(tmp_path, 'train')] == scales
    assert scales not in (sorted(scales), sorted(scales, reverse=True))
    torch.testing.assert_close(weights(runner.model), weights(model), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ('changes', 'dtype'),
    [({}, torch.float32), (dict(fp16={}), torch.float16), (dict(bf16=True), torch.bfloat16)],
)
def test_products_run_in_the_chosen_type_and_weights_stay_fp32(tmp_path, changes, dtype):
    runner, seen = build_runner(toy_config(tmp_path, total_iters=1, **changes)), set()
    runner.model.head.register_forward_hook(
        lambda module, _, output: seen.add((module.training, output.dtype))
    )
    runner.train()
    assert seen == {(True, dtype), (False, dtype)} and runner.model.head.weight.dtype == torch.float32


@pytest.mark.parametrize(
    ('fp16', 'scales'), [(dict(init_scale=16, min_scale=4), [16, 8, 4, 4]), (dict(loss_scale=16), [16, 16])]
)
def test_overflows_count_as_failures_only_at_the_least_scale(tmp_path, fp16, scales):
    with pytest.raises(RunError, match='2 updates in a row'):
        train(tmp_path, fp16=fp16, optimizer_config__max_nonfinite=2, custom_hooks=[spoil(*range(13))])
    assert [line['loss_scale'] for line in records(tmp_path, 'train')] == scales


@pytest.mark.parametrize(
    ('grad_clip', 'clip'),
    [
        (dict(max_norm=0.1), lambda p: nn.utils.clip_grad_norm_(p, 0.1)),
        (dict(max_norm=0.1, norm_type=1), lambda p: nn.utils.clip_grad_norm_(p, 0.1, 1)),
        (dict(max_norm=0.1, norm_type='inf'), lambda p: nn.utils.clip_grad_norm_(p, 0.1, 'inf')),
        (dict(clip_norm_mode='all', max_grad_l2_norm=0.1), lambda p: nn.utils.clip_grad_norm_(p, 0.1)),
        (dict(clip_value=0.05), lambda p: nn.utils.clip_grad_value_(p, 0.05)),
    ],
)
def test_clipping_equals_torchs_once_per_update(tmp_path, grad_clip, clip):
    seen = []
    hooks = [probe(at, after_backward=lambda r: seen.append(gradients(r))) for at in ('VERY_HIGH', 'NORMAL')]
    changes = dict(total_iters=1, gradient_accumulation_steps=2, optimizer_config__grad_clip=grad_clip)
    parameters = list(train(tmp_path, **changes, custom_hooks=hooks).model.parameters())
    for parameter, gradient in zip(parameters, seen[0], strict=True):
        parameter.grad = gradient.clone()
    clip(parameters)
    torch.testing.assert_close(seen[1], [parameter.grad for parameter in parameters])
    assert not seen[1][0].equal(seen[0][0])


@pytest.mark.parametrize('grad_clip', [dict(max_norm=0.1), dict(clip_value=0.1)])
def test_sparse_gradients_are_unscaled_and_clipped_like_dense_ones(tmp_path, grad_clip):
    changes = dict(optimizer=dict(type='SGD', lr=0.5), optimizer_config__grad_clip=grad_clip, fp16={})
    sparse, dense = (
        train(tmp_path / str(flag), model=dict(type='SparseToy', sparse=flag), **changes)
        for flag in (True, False)
    )
    torch.testing.assert_close(weights(sparse.model), weights(dense.model))


@pytest.mark.parametrize('cause', ['loss', 'gradient', 'overflow'])
def test_a_skipped_update_moves_no_weight_buffer_moment_average_or_rate(tmp_path, cause):
    states = []

    def look(runner):
        (ema,) = (hook for hook in runner.hooks if hook.name == 'EMAHook')
        states.append(
            copy.deepcopy([weights(runner.model), runner.optimizer.state_dict()['state'], ema.averages])
        )

    train(
        tmp_path,
        total_iters=4,
        model__batch_norm=True,
        train_data__shuffle=False,
        train_data__dataset__nan_at=[9] if cause == 'loss' else [],
        fp16=dict(init_scale=8) if cause == 'overflow' else None,
        lr_config=dict(policy='ExponentialLR', gamma=0.5),
        custom_hooks=[dict(type='EMAHook'), probe(after_train_iter=look), spoil(0 if cause == 'loss' else 3)],
    )
    assert_identical(states[2], states[1])
    lines = records(tmp_path, 'train')
    assert [line['lr'] for line in lines] == [0.05, 0.025, 0.0125, 0.0125]
    assert [line.get('skipped') for line in lines] == [None, None, 1, 1] and lines[2]['grad_norm'] is None


def test_the_schedule_can_advance_on_a_skip(tmp_path):
    policy = dict(policy='ExponentialLR', gamma=0.5, advance_on_skip=True)
    assert train(tmp_path, total_iters=2, lr_config=policy, custom_hooks=[spoil(1)]).metrics['lr'] == 0.025


def test_a_skip_restores_a_buffer_that_was_replaced(tmp_path):
    runner = train(
        tmp_path, total_iters=4, model__type='Remembering', val_data=None, custom_hooks=[spoil(1, 3)]
    )
    assert len(runner.model.seen) == 8


def test_a_run_of_nan_stops_and_pushes_out_no_good_checkpoint(tmp_path):
    changes = dict(
        train_data__shuffle=False,
        train_data__dataset=dict(type='ToyData', size=48, nan_at=[4, *range(16, 48)]),
        optimizer_config__max_nonfinite=3,
        checkpoint_config=dict(iter_period=2, max_num_checkpoints=1),
    )
    with pytest.raises(RunError, match=r'after iteration 7: 3 updates in a row.*max_nonfinite'):
        train(tmp_path, **changes)
    assert checkpoints(tmp_path) == {'iter_4', 'iter_6', 'iter_7'}
    good, last = (
        dict(Checkpoint(tmp_path / 'checkpoints' / name).weights()) for name in ('iter_4', 'iter_7')
    )
    assert_identical(last, good)


def test_weights_that_are_not_finite_reach_no_checkpoint(tmp_path):
    hook = probe(after_train_iter=lambda r: r.iter == 4 and r.model.head.bias.data.fill_(torch.nan))
    with pytest.raises(RunError, match=r'head\.bias.*contains nan'):
        train(tmp_path, checkpoint_config=dict(iter_period=2, max_num_checkpoints=1), custom_hooks=[hook])
    assert checkpoints(tmp_path) == {'iter_2'}
