"""What a plainly written hook does to the data or to frozen weights takes effect, and survives a resume."""

import shutil

import pytest
import torch
from torch.utils.data import Subset

from imoe.builder import build_runner
from imoe.checkpoint import Checkpoint
from imoe.engine import Hook
from imoe.engine.prefetch import Prefetcher
from imoe.errors import UserError
from imoe.registry import HOOKS
from tests.engine.plain_hooks import Augmented, Scale
from tests.engine.probes import assert_identical, probe, weights
from tests.engine.task_toys import tasks_config
from tests.parallel import runs
from tests.toys import ToyModel, records, toy_config

slow = pytest.mark.slow


def plain(action, stage='after_train_iter', at=(2, 4), **more):
    return dict(type='Plain', action=action, stage=stage, at=list(at), **more)


def config(work_dir, *hooks, **changes):
    """Three epochs of three updates, each of which is saved."""
    base = dict(
        custom_imports=dict(imports=['tests.engine.plain_hooks']),
        train_data__dataset=dict(type='Augmented'),
        total_epochs=3,
        checkpoint_config=dict(iter_period=1, best_metric=None),
        custom_hooks=list(hooks),
    )
    return toy_config(work_dir, **base | changes)


def run(settings, resume=False):
    runner = build_runner(settings, resume)
    runner.train()
    return runner


def resumed(settings, iteration, **changes):
    """The finished run of ``settings``, continued in a copy from that iteration."""
    copy = f'{settings["work_dir"]}_from_{iteration}'
    shutil.copytree(settings['work_dir'], copy)
    return run(settings | dict(work_dir=copy) | changes, f'{copy}/checkpoints/iter_{iteration}')


def assert_resumes(settings, *iterations):
    """Each resume starts from the run of the one before, so that their checkpoints are tried too."""
    for iteration in iterations:
        copy = str(resumed(settings, iteration).work_dir)
        runs.assert_identical_run(copy, settings['work_dir'])
        settings = settings | dict(work_dir=copy)


@pytest.fixture
def read_ahead(monkeypatch):
    """A function after whose call a run on the CPU reads ahead, as one on a GPU does."""

    def read(self, original=Prefetcher.read_ahead):
        with monkeypatch.context() as patch:
            patch.setattr(self._uploads, 'stream', 'some')
            patch.setattr(self._uploads, 'start', lambda batches: None)
            return original(self)

    return lambda: monkeypatch.setattr(Prefetcher, 'read_ahead', read)


def test_augmentation_that_a_hook_changes_at_an_epoch_reaches_the_workers(tmp_path):
    def strengthen(runner):
        if runner.epoch == 1:
            runner.loader.dataset.transforms[0].factor = 0.0

    blank = []
    watch = probe(
        before_train_iter=lambda runner: blank.append(not runner.micro_batches[0].data['inputs'].any())
    )
    run(config(tmp_path, probe(before_train_epoch=strengthen), watch, train_data__num_workers=1))
    assert blank == [False] * 3 + [True] * 6


def test_weights_that_the_config_froze_train_once_a_hook_unfreezes_them(tmp_path):
    """Against a plain loop, with a learning rate of their own, a schedule and an average."""
    seen = []

    def unfreeze(runner):
        seen.append((runner.micro_batches[0].data, weights(runner.model)))
        runner.model.encoder.requires_grad_(runner.iter >= 4)

    rules = dict(custom_keys=dict(encoder=dict(lr_mult=0.1)))
    optimizer = dict(type='AdamW', lr=0.05, frozen=['encoder'], paramwise_cfg=rules)
    hooks = probe(before_train_iter=unfreeze), dict(type='EMAHook', decay=0.5)
    settings = config(tmp_path / 'run', *hooks, optimizer=optimizer)
    settings['lr_config'] = dict(policy='ExponentialLR', gamma=0.9)
    runner = run(settings)

    model = ToyModel()
    model.load_state_dict(seen[0][1])
    average = model.encoder.weight.detach().clone()
    groups = [dict(params=model.head.parameters()), dict(params=model.encoder.parameters(), lr=0.005)]
    reference = torch.optim.AdamW(groups, lr=0.05)
    schedule = torch.optim.lr_scheduler.ExponentialLR(reference, 0.9)
    for step, (batch, _) in enumerate(seen):
        model.encoder.requires_grad_(step >= 4)
        model(**batch)['loss'].backward()
        reference.step()
        reference.zero_grad()
        schedule.step()
        average.lerp_(model.encoder.weight.detach(), 0.5)
    assert not model.encoder.weight.equal(seen[0][1]['encoder.weight'])
    torch.testing.assert_close(weights(runner.model), weights(model))
    averages = Checkpoint(tmp_path / 'run').state(at='hooks')['EMAHook']['averages']
    torch.testing.assert_close(averages['encoder.weight'], average)
    assert_resumes(settings, 2, 7)


def test_what_is_frozen_at_an_epoch_stays_so_after_a_resume_inside_it(tmp_path):
    def freeze(runner):
        if runner.epoch == 1:
            runner.model.encoder.requires_grad_(False)
            runner.model.norm.requires_grad_(False).eval()

    settings = config(tmp_path / 'run', probe(before_train_epoch=freeze), model__batch_norm=True)
    last = weights(run(settings).model)
    then = Checkpoint(tmp_path / 'run/checkpoints/iter_3').weights()
    assert {name for name in last if not last[name].equal(then[name])} == {'head.weight', 'head.bias'}
    assert_resumes(settings, 4, 7)


CHANGES = [
    plain('start_second_phase'),
    *(
        pytest.param(hook, marks=slow)
        for hook in (
            plain('add_transform'),
            plain('swap_datasets', at=(1, 2, 4, 5)),
            plain('relabel_by_model', 'after_train_epoch', (3, 6)),
            plain('set_number', 'before_train_epoch', (0, 3, 6)),
            plain('mutate_transform', 'before_train_iter'),
            plain('set_lambda', 'before_train_iter', range(9)),
            plain('wrap_dataset', 'before_train_epoch', (3, 6)),
            plain('change_validation'),
        )
    ),
]


@pytest.mark.parametrize('hook', CHANGES, ids=lambda hook: hook['action'])
def test_a_change_of_the_data_is_the_same_with_workers_and_reading_ahead_and_resumes(
    tmp_path, read_ahead, caplog, hook
):
    run(config(tmp_path / 'none', checkpoint_config=None))
    run(config(tmp_path / 'simple', hook, checkpoint_config=None))
    assert records(tmp_path / 'simple') != records(tmp_path / 'none')
    read_ahead()
    settings = config(tmp_path / 'ahead', hook, train_data__num_workers=1)
    run(settings)
    runs.assert_identical_run(tmp_path / 'ahead', tmp_path / 'simple')
    settings['train_data']['num_workers'] = 0
    assert_resumes(settings, 3, 7)
    assert 'has changed since' not in caplog.text


@slow
def test_a_resume_at_every_iteration_with_all_kinds_of_change(tmp_path):
    hooks = [
        plain('mutate_transform', at=(1, 5)),
        plain('add_transform', 'before_train_epoch', (0, 3)),
        plain('toggle_encoder', at=(2, 4, 7)),
        plain('swap_datasets', 'after_train_epoch', (3, 6)),
    ]
    optimizer = dict(type='Adagrad', lr=0.1, frozen=['encoder'])
    settings = config(tmp_path / 'run', *hooks, model__batch_norm=True, optimizer=optimizer)
    run(settings)
    assert_resumes(settings, *range(1, 9))


@slow
def test_the_datasets_of_tasks(tmp_path, read_ahead):
    def tasks(name, **changes):
        saving = dict(iter_period=5, best_metric=None)
        hooks = [plain('change_tasks')]
        return tasks_config(
            tmp_path / name, custom_hooks=hooks, total_iters=7, checkpoint_config=saving, **changes
        )

    run(tasks('simple'))
    read_ahead()
    run(tasks('ahead', train_data__num_workers=1))
    runs.assert_identical_run(tmp_path / 'ahead', tmp_path / 'simple')
    assert_resumes(tasks('ahead'), 5)


def test_a_hook_that_changes_nothing_costs_no_restart_and_no_record(tmp_path, monkeypatch):
    restarts = []
    monkeypatch.setattr(Prefetcher, 'restart', lambda self: restarts.append(self._end))
    validation = dict(type='Augmented')
    run(
        config(
            tmp_path, probe(after_train_iter=lambda runner: runner.evaluate()), val_data__dataset=validation
        )
    )
    assert restarts == [0]
    assert Checkpoint(tmp_path).state(at='effects')['data'] == {'calls': [], 'assignments': []}


def test_a_change_in_every_update_leaves_a_short_record(tmp_path):
    def anneal(runner):
        runner.loader.dataset.noise = runner.iter / 10
        runner.loader.dataset.transforms = [Scale(2.0)]

    run(config(tmp_path, probe(after_train_iter=anneal), checkpoint_config=None))
    record = Checkpoint(tmp_path).state(at='effects')['data']
    assert (len(record['calls']), [each[-1] for each in record['assignments']]) == (1, [0.9])


def test_a_hook_that_only_reads_samples_resumes_whatever_the_dataset_caches(tmp_path):
    hook = probe(after_train_iter=lambda runner: (runner.loader.dataset[0], runner.micro_batches[0]))
    settings = config(tmp_path / 'run', hook)
    run(settings)
    assert_resumes(settings, 5)


@HOOKS.register_module()
class Counting(Hook):
    """It wraps the dataset when its own count says so, which no repeat of that one call can do."""

    def __init__(self, restores):
        self.restores, self.count = restores, 0

    def before_train(self, runner):
        if self.restores and self.count >= 2:
            self.wrap(runner)

    def after_train_iter(self, runner):
        self.count += 1
        if self.count == 2:
            self.wrap(runner)

    def wrap(self, runner):
        runner.loader.dataset = Subset(runner.loader.dataset, [*range(1, 12), 0])

    def state_dict(self):
        return {'count': self.count}

    def load_state_dict(self, state):
        self.count = state['count']


@slow
def test_a_hook_that_restores_its_change_itself_is_not_repeated(tmp_path):
    settings = config(tmp_path / 'run', plain('set_number', at=[1]), dict(type='Counting', restores=True))
    run(settings)
    assert_resumes(settings, 4, 7)


def test_a_change_that_cannot_be_repeated_is_an_error_until_the_hook_is_renamed(tmp_path, caplog):
    settings = config(tmp_path / 'run', dict(type='Counting', restores=False))
    run(settings)
    with pytest.raises(UserError, match=r'Counting changed train_data.dataset in .* at iteration 2'):
        resumed(settings, 4)
    runner = resumed(settings, 8, custom_hooks=[dict(type='Counting', restores=False, name='Other')])
    assert isinstance(runner.loader.dataset, Augmented)
    assert 'Counting had changed the data, and is no longer among the hooks' in caplog.text


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (lambda loader: setattr(loader, 'dataset', Augmented(7)), 'length of the training set from 12 to 7'),
        (lambda loader: setattr(loader.dataset, 'labels', torch.zeros(20)), 'from 12 to 20'),
        (lambda loader: setattr(loader, 'dataset', iter([])), 'needs __len__ and __getitem__'),
    ],
)
def test_what_a_loader_cannot_follow_is_an_error(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        run(config(tmp_path, probe(after_train_iter=lambda runner: change(runner.loader))))


def test_evaluation_mode_that_prepare_sets_stays(tmp_path):
    hook = probe(prepare=lambda runner: runner.model.norm.eval())
    runner = run(config(tmp_path, hook, model__batch_norm=True, total_epochs=1))
    assert runner.model.norm.num_batches_tracked == 0


def test_a_weight_that_the_optimizer_cannot_take_is_an_error(tmp_path):
    lists = dict(policy='OneCycleLR', max_lr=[0.1])
    with pytest.raises(UserError, match=r'Plain has unfrozen encoder.weight, for which the optimizer'):
        run(config(tmp_path / 'a', plain('toggle_encoder'), optimizer__frozen=['encoder'], lr_config=lists))


@pytest.mark.parametrize('dtype', ['bf16', 'int8', pytest.param('int4', marks=slow)])
def test_unfreezing_a_compressed_weight_is_an_error(tmp_path, dtype):
    tuning = dict(lora=dict(rank=2), frozen_dtype=dtype, custom_hooks=[plain('toggle_first_layers')])
    with pytest.raises(UserError, match=r'Plain has unfrozen .*, which frozen_dtype has compressed'):
        run(runs.lm_config(tmp_path, val_data=None, eval_iter_period=None, **tuning))


@HOOKS.register_module()
class OwnOptimizer(Hook):
    """It trains the encoder itself, as a hook for a GAN trains the discriminator."""

    def before_train(self, runner):
        encoder = runner.model.encoder.requires_grad_(True)
        self.optimizers = {'encoder': torch.optim.SGD(encoder.parameters(), lr=0.01)}

    def after_backward(self, runner):
        self.optimizers['encoder'].step()


def test_weights_that_a_hook_steps_with_its_own_optimizer_are_left_to_it(tmp_path):
    optimizer = dict(type='SGD', lr=0.1, frozen=['encoder'])
    settings = config(tmp_path / 'own', dict(type='OwnOptimizer'), optimizer=optimizer, total_epochs=1)
    rules = dict(custom_keys=dict(encoder=dict(lr_mult=0.1)))
    reference = config(
        tmp_path / 'one', optimizer=dict(type='SGD', lr=0.1, paramwise_cfg=rules), total_epochs=1
    )
    torch.testing.assert_close(weights(run(settings).model), weights(run(reference).model))
    assert_resumes(settings, 2)


@HOOKS.register_module()
class AddsGroup(Hook):
    """Its flag is not saved, so after a resume it adds the group again."""

    def __init__(self, unfreeze_at=4):
        self.unfreeze_at, self.added = unfreeze_at, False

    def after_train_iter(self, runner):
        if runner.iter == self.unfreeze_at:
            runner.model.encoder.requires_grad_(True)
        if runner.iter >= 4 and not self.added:
            self.added = True
            runner.optimizer.add_param_group(dict(params=runner.model.encoder.parameters(), lr=0.02, eps=0.1))


def test_a_group_that_a_hook_adds_trains_as_in_a_plain_loop_and_resumes(tmp_path):
    seen = []
    watch = probe(
        before_train_iter=lambda runner: seen.append((runner.micro_batches[0].data, weights(runner.model)))
    )
    optimizer = dict(type='AdamW', lr=0.05, frozen=['encoder'])
    schedule = dict(policy='ExponentialLR', gamma=0.9)
    settings = config(
        tmp_path / 'run', dict(type='AddsGroup'), watch, optimizer=optimizer, lr_config=schedule
    )
    runner = run(settings)

    model = ToyModel()
    model.load_state_dict(seen[0][1])
    model.encoder.requires_grad_(False)
    reference = torch.optim.AdamW(model.head.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(reference, 0.9)
    for done, (batch, _) in enumerate(seen, 1):
        model(**batch)['loss'].backward()
        reference.step()
        reference.zero_grad()
        if done == 4:
            reference.add_param_group(
                dict(params=model.encoder.requires_grad_().parameters(), lr=0.02, eps=0.1)
            )
        scheduler.step()
    torch.testing.assert_close(weights(runner.model), weights(model))
    assert_resumes(settings, 4, 7)


@slow
@pytest.mark.parametrize(
    'schedule',
    [
        None,
        dict(policy='WarmupCosineSchedule', num_warmup_steps=6),
        dict(policy='CosineAnnealingLR', by_epoch=True),
        dict(policy='ReduceLROnPlateau', patience=0, threshold=0.9),
        dict(
            policy='SequentialLR',
            schedulers=[dict(policy='LinearLR'), dict(policy='CosineAnnealingLR')],
            milestones=[6],
        ),
        dict(policy='ParamSchedulers', schedulers=[dict(type='ExponentialLR', gamma=0.9, by_epoch=False)]),
    ],
)
def test_a_group_that_is_added_after_the_unfreezing_resumes_with_any_schedule(tmp_path, schedule):
    hooks = dict(type='AddsGroup', unfreeze_at=2), dict(type='EMAHook', decay=0.5)
    optimizer = dict(type='AdamW', lr=0.05, frozen=['encoder'])
    settings = config(tmp_path / 'run', *hooks, optimizer=optimizer, lr_config=schedule)
    groups = run(settings).optimizer.param_groups
    assert [len(group['params']) for group in groups] == [2, 2]
    assert groups[1]['lr'] < 0.02 if schedule else groups[1]['lr'] == 0.02
    assert_resumes(settings, 3, 4, 5, 7)


def test_a_group_that_the_scheduler_cannot_take_is_an_error_at_once(tmp_path):
    schedule = dict(policy='OneCycleLR', max_lr=0.1)
    with pytest.raises(UserError, match='OneCycleLR cannot schedule a group from add_param_group'):
        run(config(tmp_path, dict(type='AddsGroup'), optimizer__frozen=['encoder'], lr_config=schedule))


def test_weights_put_into_a_group_by_hand_are_warned_of_and_not_resumed(tmp_path, caplog):
    def insert(runner):
        if runner.iter == 1:
            runner.optimizer.param_groups[0]['params'] += runner.model.encoder.requires_grad_().parameters()

    settings = config(
        tmp_path / 'a', probe(after_train_iter=insert), optimizer__frozen=['encoder'], total_epochs=1
    )
    run(settings)
    assert 'has put encoder.weight into optimizer.param_groups by hand' in caplog.text
    with pytest.raises(UserError, match='by hand, so the run cannot be resumed'):
        resumed(settings, 2)


def test_a_checkpoint_can_name_no_method_but_a_stage(tmp_path):
    settings = config(tmp_path / 'run', plain('add_transform', at=[1]), total_epochs=1)
    runner = run(settings)
    state = Checkpoint(tmp_path / 'run').state(at='effects')
    for name in '_act', '__init__', 'action', 'prepare', 'after_train', 'load_state_dict', None:
        state['data']['calls'][0]['stage'] = name
        with pytest.raises(UserError, match=f'asks to call Plain.{name}, which is no stage'):
            runner._effects.load_state_dicts(runner, state, None, None, ())


@slow
def test_a_tuned_only_checkpoint_holds_a_weight_once_it_has_been_unfrozen(tmp_path):
    run(config(tmp_path / 'base', total_epochs=1))
    changes = dict(optimizer__frozen=['encoder'], load_from=str(tmp_path / 'base'))
    settings = config(
        tmp_path / 'run', plain('toggle_encoder'), checkpoint_config__tuned_only=True, **changes
    )
    run(settings)
    left_out = [Checkpoint(tmp_path / f'run/checkpoints/iter_{n}').base() for n in (1, 5)]
    assert [sorted(base.tensors) if base else [] for base in left_out] == [
        ['encoder.bias', 'encoder.weight'],
        [],
    ]
    assert_resumes(settings, 1, 5)


def sharded_config(work_dir, parallel, **changes):
    hooks = [
        plain('toggle_first_layers', at=(1, 4)),
        plain('wrap_dataset', at=[2]),
        dict(type='EMAHook', decay=0.5),
    ]
    return runs.lm_config(
        work_dir,
        custom_imports=dict(imports=['tests.parallel.runs', 'tests.engine.plain_hooks']),
        custom_hooks=hooks,
        model__num_layers=2,
        train_data__global_batch_size=4,
        optimizer__frozen=['layers.0.'],
        optimizer__paramwise_cfg=dict(layer_decay=0.9),
        checkpoint_config=dict(iter_period=3, best_metric=None),
        eval_iter_period=None,
        parallel=parallel,
        **changes,
    )


def train_and_resume(configs):
    runs.train_all(configs)
    for settings in configs:
        start = f'{settings["work_dir"]}/checkpoints/iter_3'
        run(settings | dict(work_dir=f'{settings["work_dir"]}_resumed'), start)


@slow
def test_two_ranks_match_one_process_and_resume(tmp_path):
    layouts = [{}, dict(fsdp=True), dict(expert=2), dict(pipeline=2)]
    configs = [sharded_config(tmp_path / str(index), layout) for index, layout in enumerate(layouts)]
    configs.append(sharded_config(tmp_path / 'half', dict(fsdp=True), bf16=True))
    configs.append(config(tmp_path / 'by_rank', plain('scale_by_rank'), train_data__batch_size=2))
    run(sharded_config(tmp_path / 'one', {}))
    runs.on_ranks(2, train_and_resume, configs)
    for index in range(len(layouts)):
        runs.assert_same_run(tmp_path / str(index), tmp_path / 'one')
    for settings in configs:
        ends = (Checkpoint(settings['work_dir'] + suffix) for suffix in ('', '_resumed'))
        assert_identical(*([dict(end.weights()), end.state(at='hooks').get('EMAHook')] for end in ends))
    with pytest.raises(UserError, match='differently on each rank'):
        resumed(configs[-1], 3)
