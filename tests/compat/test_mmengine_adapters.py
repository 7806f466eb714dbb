"""MMEngine's classes in native configs, against MMEngine's own Runner."""

import copy
import json
import math
import pickle
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from mmengine import registry
from mmengine.hooks import Hook
from mmengine.visualization import Visualizer
from PIL import Image

import imoe
from imoe import scopes
from imoe.builder import build_runner, evaluate_checkpoint
from imoe.builder.checking import check_config
from imoe.checkpoint import Checkpoint
from imoe.data.vision.pipeline import Pipeline
from imoe.engine.hooks import OptimizerHook
from imoe.errors import ConfigError, UserError
from imoe.registry import DATASETS, HOOKS, METRICS
from tests.compat import mm_classes as mm
from tests.parallel.runs import assert_identical_run, assert_same_run, on_ranks, train_all
from tests.toys import records, toy_config

current_visualizer = Visualizer.get_current_instance
SCOPED_MODELS = registry.Registry('model', parent=registry.MODELS, scope='blotlab')

SCOPED_MODELS.register_module('ScopedModel', module=mm.BlotModel)


@SCOPED_MODELS.register_module('ImgDataPreprocessor')
class ScopedPreprocessor(registry.MODELS.get('ImgDataPreprocessor')):
    pass


@pytest.fixture(autouse=True)
def _root_scope():
    yield
    scopes.set_scope('mmengine')


def run(config, resume=False):
    runner = build_runner(copy.deepcopy(config), resume=resume)
    runner.train()
    return runner


def run_mmengine(config, monkeypatch):
    from mmengine.runner import Runner

    monkeypatch.setattr(Runner, '_log_env', lambda *_: None)  # It starts compilers to ask for their versions.
    monkeypatch.setattr('mmengine.Config.pretty_text', '')  # And this formats the config with yapf.
    runner = Runner.from_cfg(copy.deepcopy(config))
    runner.train()
    return runner


def calls_in(runner):
    hooks = [getattr(hook, 'wrapped', hook) for hook in runner.hooks]
    return next(hook.calls for hook in hooks if isinstance(hook, mm.Witness))


def assert_same_calls(ours, theirs):
    assert [call[:3] for call in ours] == [call[:3] for call in theirs]
    for own, other in zip(ours, theirs, strict=True):
        assert own == pytest.approx(other, abs=1e-5)


def with_hook(work_dir, priority='NORMAL', **methods):
    cls = type('Probe', (Hook,), {'priority': priority, **methods})
    registry.HOOKS.register_module(module=cls, force=True)
    return toy_config(work_dir, total_iters=2, custom_hooks=[dict(type='Probe')])


@pytest.fixture(scope='module')
def trained(tmp_path_factory):
    config = mm.native_config(tmp_path_factory.mktemp('run'), default_scope='blotlab')
    config['model'] = mm.MODEL | dict(type='ScopedModel')
    return run(config), config


def test_a_hook_sees_all_that_it_would_in_mmengine(trained, tmp_path, monkeypatch):
    own = trained[0]
    other = run_mmengine(mm.mmengine_config(tmp_path), monkeypatch)
    assert_same_calls(calls_in(own), calls_in(other))
    torch.testing.assert_close(own.model.state_dict(), other.model.state_dict())


def test_and_so_it_does_in_a_run_by_iteration(tmp_path, monkeypatch):
    ours = mm.native_config(
        tmp_path / 'a', by_iter=True, total_iters=5, total_epochs=None, eval_iter_period=2
    )
    ours['train_data']['dataset'] = mm.blots(24)
    loop = dict(by_epoch=False, max_iters=5, val_interval=2)
    other = run_mmengine(mm.mmengine_config(tmp_path / 'b', size=24, train_cfg=loop), monkeypatch)
    assert_same_calls(calls_in(run(ours)), calls_in(other))


def test_with_gradient_accumulation_an_iteration_is_a_micro_batch(tmp_path, monkeypatch):
    ours = mm.native_config(tmp_path / 'a', gradient_accumulation_steps=2)
    ours['train_data']['dataset'] = mm.blots(16)
    other = run_mmengine(mm.mmengine_config(tmp_path / 'b', accumulation=2, size=16), monkeypatch)
    own, expected = calls_in(run(ours)), calls_in(other)
    assert sorted(call[:6] for call in own if 'train_iter' in call[0]) == sorted(
        call[:6] for call in expected if 'train_iter' in call[0]
    )
    # These are of the averaged weights, so the average has seen the weights before each step too.
    assert_same_calls(*([call for call in calls if 'val' in call[0]] for calls in (own, expected)))


def test_scalars_of_the_model_and_of_hooks_reach_the_log(trained):
    lines = records(trained[0].work_dir, 'train')
    losses = [line['loss'] for line in lines]
    assert losses[0] == pytest.approx(math.log(3))
    assert lines[-1]['loss'] == pytest.approx(lines[-1]['loss_cls'] + lines[-1]['reg_loss'])
    assert lines[-1]['total'] == pytest.approx(sum(losses))
    assert lines[-1]['recent'] == pytest.approx(np.mean(losses[-3:]))
    assert set(trained[0].val_metrics) == {'blot/score', 'blot/classes'}


def test_the_shared_project_starts_at_the_loss_of_a_zero_head(shared, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(shared / 'cases/mmengine_project')
    monkeypatch.setattr(sys, 'dont_write_bytecode', True)
    rng = np.random.default_rng(0)
    for index in range(6):
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(tmp_path / f'{index}.png')
    samples = [dict(img_path=f'{index}.png', gt_label=index % 3) for index in range(6)]
    (tmp_path / 'all.json').write_text(json.dumps(dict(metainfo={}, data_list=samples)))
    pipeline = [dict(type='LoadImageFromFile'), dict(type='Pack')]
    dataset = dict(type='MyDataset', data_root=str(tmp_path), ann_file='all.json', pipeline=pipeline)
    config = toy_config(
        tmp_path / 'run',
        custom_imports=dict(imports=['proj']),
        model=mm.MODEL | dict(type='mmengine.MyModel', num_classes=3),
        train_data=dict(dataset=dataset, batch_size=6),
        val_data=None,
        total_iters=1,
    )
    runner = build_runner(config)
    seen = []
    runner.model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    runner.train()
    assert runner.metrics['loss'] == pytest.approx(1.0986, abs=1e-4)
    assert seen[0].abs().max() < 4


def test_a_test_and_a_prediction_use_the_scope_and_the_average(trained, tmp_path, monkeypatch):
    runner, config = trained
    monkeypatch.setattr(mm.BlotModel, 'init_weights', None)  # It might download weights.
    out = tmp_path / 'out.jsonl'
    assert evaluate_checkpoint(config, runner.work_dir, out) == runner.val_metrics
    first = json.loads(out.read_text().splitlines()[0])
    assert (first['file'], first['label']) == ('0.png', 'blue')

    scopes.set_scope('mmengine')
    predictor = imoe.Predictor(runner.work_dir)
    assert type(predictor.model.data_preprocessor) is ScopedPreprocessor
    assert scopes.current_scope() == 'mmengine'
    sample = mm.DrawBlot()(dict(img_path='x.png', gt_label=0))
    (expected,) = runner.model.val_step({key: [value] for key, value in sample.items()})
    answer = predictor.predict('x.png')
    assert answer['probabilities'] == pytest.approx(expected.pred_score.sort(descending=True).values.tolist())


def test_an_mmengine_checkpoint_loads_by_the_models_own_names(trained, tmp_path):
    weights = trained[0].model.state_dict()
    torch.save(dict(meta={}, state_dict=weights), tmp_path / 'epoch_2.pth')
    runner = build_runner(mm.native_config(tmp_path / 'run', load_from=str(tmp_path / 'epoch_2.pth')))
    runner.resources.close()
    torch.testing.assert_close(runner.model.state_dict(), weights)


@pytest.mark.parametrize(
    'changes',
    [
        dict(model=dict(type='planted.Thing')),
        dict(model=dict(type='BlotModel', data_preprocessor=dict(type='planted.Thing'))),
        dict(model=dict(type='BlotModel', data_preprocessor=dict(type='planted'))),
        dict(model=dict(type='BlotModel', data_preprocessor=dict(type='Thing', _scope_='planted'))),
        dict(model=dict(type='BlotModel', data_preprocessor=dict(type='Thing')), default_scope='planted'),
        dict(model=dict(type='BlotModel', data_preprocessor=dict(type='builtins.dict'))),
        dict(val_data=dict(dataset=dict(type='Blots', pipeline=[dict(type='planted.Thing')]))),
    ],
)
def test_a_saved_config_imports_nothing(trained, tmp_path, monkeypatch, changes):
    (tmp_path / 'planted').mkdir()
    (tmp_path / 'planted/__init__.py').write_text('class Thing: pass')
    monkeypatch.syspath_prepend(tmp_path)
    read = Checkpoint.state

    def state(self, at=None, **options):
        return read(self, at=at, **options) | (changes if at == 'config' else {})

    monkeypatch.setattr(Checkpoint, 'state', state)
    with pytest.raises(UserError, match=r'is not (built in|in the)'):
        imoe.Predictor(trained[0].work_dir).predict('x.png')
    assert 'planted' not in sys.modules


def test_imoes_names_win_and_a_scope_forces_mmengines():
    assert HOOKS.get('EMAHook').__module__.startswith('imoe.')
    assert HOOKS.get('mmengine.EMAHook') is registry.HOOKS.get('EMAHook')
    assert HOOKS.get('SyncBuffersHook') is registry.HOOKS.get('SyncBuffersHook')
    assert HOOKS.get('os.system') is None


def test_a_class_is_adapted_wherever_it_comes_from():
    assert DATASETS.build(dict(type=mm.Blots, size=2, lazy_init=True))._fully_initialized
    metric = METRICS.build(dict(type='Evaluator', metrics=[dict(type=mm.BlotScore, prefix=p) for p in 'ab']))
    metric.bind_dataset(DATASETS.build(dict(type='RepeatDataset', dataset=mm.blots(2), times=2)))
    collected = metric.collect([dict(pred_score=torch.tensor([0.25]), gt_label=0)], None)
    assert metric.compute([collected]) == {'a/score': 0.25, 'a/classes': 3, 'b/score': 0.25, 'b/classes': 3}


def test_a_spawned_worker_gets_the_scope():
    scopes.set_scope('blotlab')
    sent = pickle.dumps(DATASETS.build(mm.blots(2)))
    scopes.set_scope('mmengine')
    assert len(pickle.loads(sent)) == 2
    assert scopes.current_scope() == 'blotlab'


def test_a_model_can_be_pickled(trained):
    model = trained[0].model
    restored = pickle.loads(pickle.dumps(model))
    assert type(restored) is type(model)
    torch.testing.assert_close(restored.state_dict(), model.state_dict())


def test_an_mmcv_transform_treats_all_frames_alike():
    frames = np.random.default_rng(0).integers(0, 256, (1, 4, 6, 3), np.uint8).repeat(8, 0)
    pipeline = Pipeline([dict(type='mmengine.RandomFlip', prob=0.5)])
    np.random.seed(0)
    results = {pipeline.transform(frames).tobytes() for _ in range(10)}
    assert results == {frames.tobytes(), frames[:, :, ::-1].tobytes()}


class OwnStep(mm.BlotModel):
    def train_step(self, data, optim_wrapper):
        pass


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        (
            dict(model=dict(type=OwnStep)),
            r'model\.type: OwnStep overrides train_step.*update_weights.*own-step',
        ),
        (dict(model=dict(type='BlotModle')), "Did you mean 'BlotModel'"),
        (dict(model=dict(type='BlotModel', init=1)), r'model\.init: unknown key'),
        (dict(default_scope='absentlab'), "default_scope: no registry has the scope 'absentlab'"),
        (
            dict(val_data=dict(dataset=mm.blots(2), batch_size=1, collate_fn=dict(type='x'))),
            r'collate_fn\.type: .*Accepted: .*pseudo_collate',
        ),
    ],
)
def test_a_mistake_is_named_before_anything_is_built(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        check_config(mm.native_config(tmp_path, **changes))


@pytest.mark.parametrize(
    ('methods', 'message'),
    [
        (
            dict(before_train=lambda _, r: r.save_checkpoint),
            r'Probe\.before_train asks for runner\.save_check',
        ),
        (dict(before_run=lambda _, r: r.optim_wrapper.step), r'asks for runner\.optim_wrapper\.step'),
        (dict(before_run=lambda _, r: setattr(r.train_loop, '_max_iters', 9)), r'train_loop\._max_iters'),
        (
            dict(before_run=lambda _, r: r.cfg.train_dataloader),
            r'before_run asks for runner\.cfg\.train_data',
        ),
        (dict(before_run=lambda _, r: r.cfg.get('train_cfg')), r'asks for runner\.cfg\.train_cfg'),
        (dict(__init__=lambda _: current_visualizer().add_image('a', None)), 'outside the run'),
        (dict(before_run=lambda *_: current_visualizer().add_datasample), r'visualizer\.add_datasample'),
        (dict(after_test_epoch=lambda *_: None), r'Probe\.after_test_epoch would never run'),
        (dict(after_epoch=lambda *_: None), r'Probe\.after_epoch is no stage'),
        (dict(before_train=lambda _, r: r.optim_wrapper.param_groups[0].update(lr=1)), 'a learning rate'),
    ],
)
def test_what_a_hook_cannot_do_is_refused_by_name(tmp_path, monkeypatch, methods, message):
    monkeypatch.setattr(
        'mmengine.MessageHub._instance_dict', OrderedDict()
    )  # As before a process's first run.
    with pytest.raises(UserError, match=message):
        run(with_hook(tmp_path, **methods) | dict(lr_config=dict(policy='CosineAnnealingLR', T_max=2)))


def test_a_hook_draws_with_the_current_visualizer_and_reads_the_config(tmp_path, monkeypatch):
    def draw(visualizer):
        visualizer.set_image(np.zeros((16, 16, 3), np.uint8))
        return visualizer.draw_bboxes(np.array([[2, 2, 12, 12]]), edge_colors='r').get_image()

    def after_train_iter(self, runner, **_):
        self.visualizer.add_image('box', draw(self.visualizer))
        self.visualizer.add_scalar('iterations', copy.deepcopy(runner.cfg).total_iters)
        assert (
            runner.cfg.work_dir
            == runner.cfg.copy()['work_dir']
            == runner.cfg.get('work_dir')
            == str(tmp_path)
        )

    images = []
    monkeypatch.setattr('imoe.engine.Runner.log', lambda _, name, image: images.append(image))
    keep = dict(__init__=lambda self: setattr(self, 'visualizer', current_visualizer()))
    run(with_hook(tmp_path, after_train_iter=after_train_iter, **keep))
    assert [line['iterations'] for line in records(tmp_path, 'train')] == [2, 2]
    assert images[0].any() and np.array_equal(images, [draw(Visualizer())] * 2)


@pytest.mark.slow
@pytest.mark.parametrize('precision', [dict(bf16=True), dict(fp16=dict(loss_scale=512.0))])
def test_mixed_precision_trains_close_to_float32_and_validates_in_it(trained, tmp_path, precision):
    runner = run(mm.native_config(tmp_path, **precision))
    losses = [[line['loss'] for line in records(each.work_dir, 'train')] for each in (runner, trained[0])]
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], abs=0.02)
    in_float32 = evaluate_checkpoint(mm.native_config(tmp_path), tmp_path)
    assert evaluate_checkpoint(mm.native_config(tmp_path, **precision), tmp_path) == in_float32


class TwoSteps(OptimizerHook):
    def update_weights(self, runner):
        self.step_optimizer(runner)
        runner.forward_backward()
        self.step_optimizer(runner)


class StepsTwice(mm.BlotModel):
    def train_step(self, data, optim_wrapper):
        super().train_step(data, optim_wrapper)
        return super().train_step(data, optim_wrapper)


def test_an_optimizer_hook_takes_the_place_of_a_train_step(tmp_path, monkeypatch):
    theirs = mm.mmengine_config(tmp_path / 'a', model=mm.MODEL | dict(type=StepsTwice), custom_hooks=[])
    ours = mm.native_config(tmp_path / 'b', optimizer_config=dict(type=TwoSteps), custom_hooks=[])
    expected = run_mmengine(theirs, monkeypatch).model.state_dict()
    torch.testing.assert_close(run(ours).model.state_dict(), expected)


class OwnTestStep(mm.BlotModel):
    def test_step(self, data):
        pass


def test_what_would_be_ignored_gets_a_warning(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr('imoe.logs.logger.warning', warnings.append)
    config = mm.native_config(tmp_path, model=mm.MODEL | dict(type=OwnTestStep), total_epochs=1)
    config['optimizer']['paramwise_cfg'] = mm.PARAMWISE | dict(bais_decay_mult=0)
    run(config)
    step, misspelt, unmatched = warnings
    assert 'OwnTestStep.test_step is never called' in step
    assert 'bais_decay_mult has no effect' in misspelt and "mean 'bias_decay_mult'" in misspelt
    assert "'absent' has no effect" in unmatched


def test_early_stopping_keeps_count_across_a_resume(tmp_path):
    stopping = dict(type='mmengine.EarlyStoppingHook', monitor='loss', min_delta=100, patience=2)
    hooks = [stopping, dict(type='EmptyCacheHook', after_iter=True)]
    config = toy_config(tmp_path, eval_iter_period=1, custom_hooks=hooks)
    run(config | dict(total_iters=2))
    assert run(config, resume=True).iter == 3


def changing_config(work_dir, workers=0):
    config = mm.native_config(work_dir, total_epochs=3, checkpoint_config=dict(iter_period=1))
    config['custom_hooks'] += [dict(type='ChangesThings'), dict(type='SetsTemperature')]
    config['train_data']['num_workers'] = workers
    return config


@pytest.mark.slow
def test_a_hooks_changes_hold_with_workers_and_after_a_resume_anywhere(tmp_path, monkeypatch):
    theirs = mm.mmengine_config(tmp_path / 'theirs', train_cfg=dict(by_epoch=True, max_epochs=3))
    theirs['custom_hooks'] += [dict(type='ChangesThings'), dict(type='SetsTemperature')]
    whole = run(changing_config(tmp_path / 'whole'))
    assert_same_calls(calls_in(whole), calls_in(run_mmengine(theirs, monkeypatch)))
    run(changing_config(tmp_path / 'workers', workers=1))
    assert_identical_run(tmp_path / 'workers', whole.work_dir)
    lines = records(whole.work_dir)
    for done in range(1, 12):
        part = run(changing_config(tmp_path / str(done)), whole.work_dir / f'checkpoints/iter_{done}')
        assert records(part.work_dir) == [line for line in lines if line['iter'] > done], done


@pytest.mark.slow
def test_two_ranks_match_one_process(tmp_path):
    def config(name, hooks, batch_size, **changes):
        made = mm.native_config(tmp_path / name, **changes)
        made['custom_hooks'] = hooks
        made['train_data']['batch_size'] = batch_size
        return made

    plain = [dict(type='Witness'), dict(type='SyncBuffersHook'), dict(type='ChangesThings')]
    averaged = [dict(type='mmengine.EMAHook', momentum=0.3), *plain]
    model = mm.MODEL | dict(type='BlotModelWithMLP', init_cfg=dict(type='Xavier', layer='Linear'))
    moe = dict(model=model, upcycle=dict(targets=['backbone.mlp'], num_experts=2, top_k=2, aux_loss_coef=0))
    train_all([config('one', averaged, 4), config('plain', plain, 4), config('moe', [], 4, **moe)])
    configs = [
        config('ddp', averaged, 2),
        config('fsdp', plain, 2, parallel=dict(fsdp=True)),
        config('expert', [], 2, parallel=dict(expert=2), **moe),
        config('half', plain, 2, parallel=dict(fsdp=True), bf16=True),
    ]
    on_ranks(2, train_all, configs)
    assert_same_run(tmp_path / 'expert', tmp_path / 'moe')
    assert_same_run(tmp_path / 'ddp', tmp_path / 'one')
    assert_same_run(tmp_path / 'fsdp', tmp_path / 'plain')
    half, whole = (records(tmp_path / name, 'val')[-1]['blot/score'] for name in ('half', 'plain'))
    assert half == pytest.approx(whole, abs=0.02)
