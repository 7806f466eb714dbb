"""The loop against plain PyTorch, and the order in which it calls hooks."""

import copy

import pytest
import torch
from torch import nn

from imoe.builder import build_runner
from imoe.engine import Hook
from imoe.engine.hook import STAGES
from imoe.errors import ConfigError, RunError, UserError
from imoe.registry import DATASETS, HOOKS, MODELS
from tests.engine.probes import assert_identical, assert_same_run, probe, weights
from tests.toys import ToyData, ToyModel, checkpoints, records, toy_config, train


@DATASETS.register_module()
class RaggedRows(torch.utils.data.Dataset):
    """Rows of 2 to 12 tokens, padded to the longest of their micro-batch."""

    def __len__(self):
        return 21

    def __getitem__(self, index):
        return torch.randint(16, (2 + index * 7 % 11,))

    def collate(self, rows):
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return dict(input_ids=tokens, labels=tokens, lengths=torch.tensor([len(row) for row in rows]))


@DATASETS.register_module()
class Unreadable(ToyData):
    def __getitem__(self, index):
        if index == 9:
            raise OSError('sample 9 is unreadable')
        return super().__getitem__(index)


@MODELS.register_module()
class Returns(ToyModel):
    def __init__(self, what):
        super().__init__()
        self.what = what

    def forward(self, inputs, labels):
        output = super().forward(inputs, labels)
        statistics = output | dict(loss_scale=128.0, aux=torch.tensor(2.0))
        return dict(statistics=statistics, tensor=output['loss'], logits=output['logits'])[self.what]


@HOOKS.register_module()
class Noise(Hook):
    def __init__(self, level):
        self.level = level


TINY_LM = dict(
    type='MoELM', vocab_size=16, hidden_size=16, num_layers=1, num_heads=2, num_kv_heads=1, ffn_hidden_size=8
) | dict(init_std=0.3, moe=dict(num_experts=4, top_k=2, aux_loss='sequence', z_loss_coef=0.01))


def test_the_whole_loop_equals_a_plain_one(tmp_path):
    """An epoch ends in a batch of six. BatchNorm over a last batch of two would magnify rounding errors."""
    changes = dict(
        total_epochs=2,
        model__batch_norm=True,
        train_data__dataset__size=46,
        train_data__batch_size=8,
        train_data__shuffle=False,
        optimizer=dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=0.01),
        optimizer_config=dict(grad_clip=dict(max_norm=0.8)),
        lr_config=dict(policy='StepLR', step_size=5, gamma=0.5),
        val_data__metrics=[dict(type='Accuracy')],
    )
    runner = build_runner(toy_config(tmp_path, **changes))
    model, data, held_out = copy.deepcopy(runner.model), ToyData(46), ToyData(10, seed=1)
    runner.train()

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    scheduler, expected, done = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5), [], 0
    for epoch in (1, 2):
        model.train()
        for batch in torch.utils.data.DataLoader(data, 8):
            optimizer.zero_grad()
            loss = model(**batch)['loss']
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.8)
            optimizer.step()
            done += 1
            values = dict(loss=loss.item(), lr=scheduler.get_last_lr()[0], grad_norm=norm.item())
            expected.append(dict(mode='train', iter=done, epoch=epoch, **values))
            scheduler.step()
        output = model.eval()(held_out.inputs, held_out.labels)
        accuracy = (output['logits'].argmax(1) == held_out.labels).float().mean().item()
        expected.append(
            dict(mode='val', iter=done, epoch=epoch, loss=output['loss'].item(), accuracy=accuracy)
        )
    lines = records(tmp_path)
    assert [line.pop('mode') for line in lines] == [line.pop('mode') for line in expected]
    assert lines == [pytest.approx(line, rel=1e-5) for line in expected]
    torch.testing.assert_close(weights(runner.model), weights(model), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    'changes',
    [{}, dict(model=TINY_LM, train_data__dataset=dict(type='RaggedRows'), val_data=None)],
    ids=['mean_loss', 'rows_of_unequal_length'],
)
def test_a_batch_of_8_equals_4_accumulated_batches_of_2(tmp_path, changes):
    """The third update ends the epoch, and is not full."""
    common = dict(
        total_epochs=1,
        optimizer=dict(type='SGD', lr=0.5),
        optimizer_config=dict(grad_clip=dict(max_norm=0.5)),
        lr_config=dict(policy='ExponentialLR', gamma=0.5),
        **changes,
    )
    whole = train(tmp_path / 'whole', **common, train_data__batch_size=8)
    split = train(tmp_path / 'split', **common, train_data__batch_size=2, gradient_accumulation_steps=4)
    torch.testing.assert_close(weights(split.model), weights(whole.model), rtol=0, atol=1e-5)
    ours, theirs = (records(tmp_path / name, 'train') for name in ('split', 'whole'))
    assert [line['lr'] for line in ours] == [0.5, 0.25, 0.125]
    for key in ('loss', 'grad_norm'):
        assert [line[key] for line in ours] == pytest.approx([line[key] for line in theirs], rel=1e-5)


def test_the_policy_can_count_micro_batches(tmp_path):
    policy = dict(policy='ExponentialLR', gamma=0.5)
    train(tmp_path, total_iters=3, gradient_accumulation_steps=2, is_lr_accumulation=False, lr_config=policy)
    assert [line['lr'] for line in records(tmp_path, 'train')] == [0.05, 0.05 / 4, 0.05 / 16]


def test_a_linear_warm_up_from_zero(tmp_path):
    train(tmp_path, total_iters=3, lr_config=dict(policy='LinearLR', start_factor=0, total_iters=2))
    assert [line['lr'] for line in records(tmp_path, 'train')] == [0, 0.025, 0.05]


def test_the_data_wraps_round_without_a_pause_or_a_short_batch(tmp_path, monkeypatch):
    monkeypatch.delattr('time.sleep')
    seen = []
    hook = probe(
        before_train_iter=lambda runner: seen.extend(runner.micro_batches[0].data['inputs'].tolist())
    )
    train(tmp_path, total_iters=5, train_data__dataset__size=5, custom_hooks=[hook])
    epochs = [seen[start : start + 5] for start in range(0, 20, 5)]
    assert all(sorted(epoch) == sorted(ToyData(5).inputs.tolist()) for epoch in epochs)
    assert epochs[0] != epochs[1]


def test_statistics_are_logged_but_not_added_to_the_loss(tmp_path):
    for what in ('statistics', 'tensor'):
        train(tmp_path / what, model=dict(type='Returns', what=what))
    plain = records(tmp_path / 'tensor')
    assert records(tmp_path / 'statistics') == [line | dict(loss_scale=128, aux=2) for line in plain]
    with pytest.raises(UserError, match=r'loss of shape \[4, 3\]'):
        train(tmp_path / 'logits', model=dict(type='Returns', what='logits'))


def test_evaluation_does_not_disturb_training(tmp_path):
    noisy = dict(model__dropout=0.3, model__batch_norm=True, train_data__dataset__noise=0.3)
    alone = train(tmp_path / 'alone', **noisy, val_data=None)
    hooks = [dict(type='EMAHook', decay=0.5), dict(type='InitialEvalHook')]
    watched = train(tmp_path / 'watched', **noisy, eval_iter_period=1, custom_hooks=hooks)
    assert_identical(weights(watched.model), weights(alone.model))


@pytest.mark.parametrize(
    'changes',
    [dict(recompute=True), pytest.param(dict(compile=dict(backend='aot_eager')), marks=pytest.mark.slow)],
)
def test_recomputing_and_compiling_change_no_result(tmp_path, changes):
    plain = train(tmp_path / 'plain', model__dropout=0.2, total_iters=3)
    other = train(tmp_path / 'other', model__dropout=0.2, total_iters=3, **changes)
    torch.testing.assert_close(weights(other.model), weights(plain.model))


def test_an_unreadable_sample_loses_no_update(tmp_path):
    data = dict(dataset=dict(type='Unreadable'), batch_size=4, shuffle=False)
    with pytest.raises(OSError, match='sample 9'):
        train(tmp_path / 'mended', train_data=data, checkpoint_config__background=True)
    assert checkpoints(tmp_path / 'mended') == {'iter_2'}
    train(tmp_path / 'mended', True, train_data__shuffle=False)
    train(tmp_path / 'whole', train_data__shuffle=False)
    assert_same_run(tmp_path / 'mended', tmp_path / 'whole')


def test_a_language_model_resumes_exactly_and_its_throughput_leaves_out_padding(tmp_path):
    data = dict(dataset=dict(type='RaggedRows'), batch_size=7)
    changes = dict(model=TINY_LM, model__moe__bias_update_rate=0.05, train_data=data, val_data=data)
    changes |= dict(total_iters=3, log_config__period=3, recompute=True, optimizer=dict(type='Muon', lr=0.02))
    timing = train(tmp_path / 'whole', **changes).timing
    mean_length = sum(len(RaggedRows()[index]) for index in range(21)) / 21
    assert timing['tokens_per_second'] / timing['samples_per_second'] == pytest.approx(mean_length)
    train(tmp_path / 'pieces', **changes, custom_hooks=[dict(type='StopAt', iteration=2)])
    train(tmp_path / 'pieces', True, **changes)
    assert_same_run(tmp_path / 'pieces', tmp_path / 'whole')


@pytest.mark.parametrize('by_epoch', [False, True])
def test_the_order_of_the_stages(tmp_path, by_epoch):
    calls = []
    stages = {stage: lambda r, stage=stage: calls.append((stage, r.iter, r.epoch)) for stage in STAGES}
    length = dict(total_epochs=1) if by_epoch else dict(total_iters=2)
    train(tmp_path, **length, train_data__dataset__size=8, custom_hooks=[probe('HIGH', **stages)])
    expected = [
        ('before_train', 0, 0),
        ('before_train_epoch', 0, 0),
        *[('before_train_iter', 0, 0), ('after_backward', 0, 0), ('after_train_iter', 1, 0)],
        *[('before_train_iter', 1, 0), ('after_backward', 1, 0), ('after_train_iter', 2, 1)],
        ('after_val', 2, 1),
        ('after_train_epoch', 2, 1),
        ('after_train', 2, 1),
    ]
    assert calls == [call for call in expected if by_epoch or 'epoch' not in call[0]]


def test_priorities_and_levels_give_the_order_that_is_printed(tmp_path, caplog):
    calls = []
    places = dict(
        g=dict(priority='LOWEST'),
        d=dict(level=30),
        e={},
        f=dict(level='LOW'),
        c=dict(priority=45),
        b=dict(level=20),
        a=dict(priority='very_high'),
    )
    hooks = [
        dict(type=probe(before_train=lambda _, name=name: calls.append(name))['type'], name=name, **place)
        for name, place in places.items()
    ]
    train(tmp_path, total_iters=1, custom_hooks=hooks)
    assert calls == sorted(places)
    assert 'OptimizerHook (30), b (30), c (45), EvalHook (50), d (50), e (50), TextLoggerHook' in caplog.text
    assert 'g (100), CheckpointHook (100)\n' in caplog.text


def test_a_level_that_the_constructor_takes_is_no_priority(tmp_path):
    runner = train(tmp_path, total_iters=1, custom_hooks=[dict(type='Noise', level=0.1)])
    (hook,) = (hook for hook in runner.hooks if isinstance(hook, Noise))
    assert (hook.level, hook.priority) == (0.1, 'NORMAL')


@pytest.mark.parametrize(
    ('members', 'entry', 'message'),
    [
        (dict(after_train_itr=lambda self, runner: None), {}, "Did you mean 'after_train_iter'"),
        (dict(after_train_iter=lambda self: None), {}, r'must take \(self, runner\)'),
        (dict(state_dict=lambda self: {}), {}, 'no load_state_dict'),
        (dict(priority='URGENT'), {}, r"Faulty\.priority: found 'URGENT'"),
        ({}, dict(level=70), r'level: found 70'),
        ({}, dict(level=20, priority='LOW'), 'only one of them'),
    ],
)
def test_a_hook_that_would_misbehave_is_refused(tmp_path, members, entry, message):
    HOOKS.register_module(module=type('Faulty', (Hook,), members), force=True)
    with pytest.raises(ConfigError, match=rf'custom_hooks\[0\].*{message}'):
        train(tmp_path, custom_hooks=[dict(type='Faulty', **entry)])


def test_a_hook_can_fail_the_run_after_a_save(tmp_path):
    hook = probe(after_backward=lambda runner: runner.stop('the oven is on fire', failed=True))
    with pytest.raises(RunError, match='after iteration 1: the oven is on fire'):
        train(tmp_path, custom_hooks=[hook])
    assert checkpoints(tmp_path) == {'iter_1'}
