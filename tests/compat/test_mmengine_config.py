"""What becomes of each key of an MMEngine config. test_mmengine_projects.py trains whole projects."""

import importlib
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.hooks import EMAHook, Hook

from imoe.api.training import _read
from imoe.checkpoint import Checkpoint
from imoe.cli import main
from imoe.compat import load_config, translate_file
from imoe.compat.loading import load_either
from imoe.compat.writer import write_source
from imoe.errors import UserError
from tests.compat.checks import assert_every_mapped_key_matters

MINIMAL = """
model = dict(type='Net')
train_dataloader = dict(batch_size=4, sampler=dict(type='DefaultSampler'), dataset=dict(type='Rows'))
val_dataloader = dict(sampler=dict(type='DefaultSampler', shuffle=False), dataset=dict(type='Rows'))
val_evaluator = dict(type='Score')
val_cfg = dict()
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.1))
train_cfg = dict(by_epoch=True, max_epochs=6)
"""
BY_ITER = dict(train_cfg=dict(_delete_=True, type='IterBasedTrainLoop', max_iters=8e4))
SAVER = 'default_hooks.checkpoint'


@pytest.fixture(scope='module')
def minimal(tmp_path_factory):
    path = tmp_path_factory.mktemp('mmengine') / 'minimal.py'
    path.write_text(MINIMAL)
    return path


@pytest.fixture
def write(tmp_path):
    def write(*texts, name='cfg.py'):
        (tmp_path / name).write_text('\n'.join(map(textwrap.dedent, texts)), encoding='utf-8')
        return tmp_path / name

    return write


def saver(**arguments):
    return {SAVER: dict(type='CheckpointHook', **arguments)}


def test_absent_keys_take_mmengines_defaults(minimal):
    reading = dict(dataset=dict(type='Rows'), collate_fn=dict(type='pseudo_collate'))
    assert translate_file(minimal).config == dict(
        model=dict(type='Net'),
        train_data=dict(**reading, batch_size=4),
        val_data=dict(**reading, batch_size=1, metrics=[dict(type='Score')]),
        optimizer=dict(type='SGD', lr=0.1),
        total_epochs=6,
        log_config=dict(period=10, tensorboard=False),
        checkpoint_config=dict(best_metric=None),
    )


@pytest.mark.parametrize(
    ('overrides', 'expected'),
    [
        (BY_ITER, dict(by_iter=True, total_iters=80_000, eval_iter_period=1000)),
        ({'train_cfg.val_interval': 2, 'train_cfg.val_begin': 3}, dict(eval_epoch_period=2, eval_begin=3)),
        ({'optim_wrapper.type': 'AmpOptimWrapper'}, dict(fp16={})),
        ({'optim_wrapper': dict(type='AmpOptimWrapper', loss_scale=512.0)}, dict(fp16=dict(loss_scale=512))),
        (
            {'optim_wrapper': dict(type='AmpOptimWrapper', loss_scale=dict(init_scale=8.0))},
            dict(fp16=dict(init_scale=8)),
        ),
        ({'optim_wrapper': dict(type='AmpOptimWrapper', dtype=torch.bfloat16)}, dict(bf16=True, fp16=None)),
        (
            {'optim_wrapper.clip_grad': dict(max_norm=1, norm_type=1, error_if_nonfinite=True)},
            dict(optimizer_config=dict(grad_clip=dict(max_norm=1, norm_type=1), max_nonfinite=1)),
        ),
        ({'auto_scale_lr.base_batch_size': 16}, dict(auto_scale_lr=None)),
        (dict(load_from='a.pth'), dict(load_from='a.pth', resume_from=None)),
        (dict(load_from='run', resume=True), dict(load_from=None, resume_from='run')),
        (dict(resume=True), dict(resume_from=True)),
        (saver(), dict(checkpoint_config=dict(epoch_period=6, best_metric=None))),
        ({SAVER: None}, dict(checkpoint_config=dict(epoch_period=6, best_metric=None))),
        (
            saver(interval=2, max_keep_ckpts=3, save_best='coco/bbox_mAP'),
            dict(
                checkpoint_config=dict(
                    epoch_period=2, max_num_checkpoints=3, best_metric='coco/bbox_mAP', best_mode='max'
                )
            ),
        ),
        (
            saver(interval=50, by_epoch=False, save_best='mse', less_keys=['mse']) | BY_ITER,
            dict(checkpoint_config=dict(iter_period=50, best_metric='mse', best_mode='min')),
        ),
        ({'default_hooks.visualization': dict(type='VisualizationHook')}, dict(custom_hooks=None)),
        ({'default_hooks.mine': dict(type='Mine')}, dict(custom_hooks=[dict(type='Mine')])),
        (
            dict(
                custom_hooks=[dict(type='EMAHook'), dict(type='ExpertUseHook'), dict(type='InitialEvalHook')]
            ),
            dict(
                custom_hooks=[
                    dict(type='mmengine.EMAHook'),
                    dict(type='ExpertUseHook'),
                    dict(type='InitialEvalHook'),
                ]
            ),
        ),
        (
            {
                'visualizer.vis_backends': [
                    dict(type='TensorboardVisBackend'),
                    dict(type='WandbVisBackend', init_kwargs=dict(project='p')),
                    dict(type='MLflowVisBackend', exp_name='e'),
                ]
            },
            dict(
                log_config=dict(period=10),
                custom_hooks=[
                    dict(type='WandbLoggerHook', init_kwargs=dict(project='p')),
                    dict(type='MLflowLoggerHook', exp_name='e'),
                ],
            ),
        ),
        (
            dict(env_cfg=dict(cudnn_benchmark=True, dist_cfg=dict(backend='gloo', timeout=90))),
            dict(CUDNN_BENCHMARK=True, dist_params=dict(backend='gloo', timeout=90)),
        ),
        ({'model_wrapper_cfg.find_unused_parameters': True}, dict(find_unused_parameters=True)),
        (dict(val_dataloader=None, val_cfg=None, val_evaluator=None), dict(val_data=None)),
        (
            dict(train_dataloader=None, train_cfg=None, optim_wrapper=None) | saver(interval=1),
            dict(train_data=None, checkpoint_config=None),
        ),
        ({'optimizer.lr': 3, 'parallel.fsdp': True}, dict(optimizer=dict(type='SGD', lr=3))),
    ],
)
def test_keys_of_either_kind_can_be_overridden(minimal, overrides, expected):
    config = load_config(minimal, overrides).to_dict()
    assert {key: config.get(key) for key in expected} == expected


@settings(max_examples=15)
@given(st.integers(1, 8), st.integers(1, 100), st.integers(1, 30))
def test_accumulation_keeps_the_samples_and_the_scaled_learning_rate(minimal, counts, iterations, interval):
    overrides = {
        'train_cfg': dict(_delete_=True, by_epoch=False, max_iters=iterations, val_interval=interval),
        'optim_wrapper.accumulative_counts': counts,
        'auto_scale_lr': dict(enable=True, base_batch_size=16),
    }
    config, translation = load_either(minimal, overrides, (), 1)
    steps = [step for step in range(1, iterations + 1) if step % counts == 0 or step == iterations]
    assert config.total_iters == len(steps)
    assert config.eval_iter_period * counts in range(interval, interval + counts)
    assert ('train_cfg.max_iters is rounded' in str(translation.report)) == bool(iterations % counts)
    assert 4 * counts / config.auto_scale_lr.base_batch_size == 4 / 16


@pytest.mark.parametrize(
    ('overrides', 'message'),
    [
        ({'train_dataloader.batchsize': 2}, "train_dataloader.batchsize: unknown key. .*'batch_size'"),
        ({'train_dataloadr.batch_size': 2}, "train_dataloadr: unknown key. .*'train_dataloader'"),
        ({'train_dataloader.batch_size': 0}, 'train_dataloader.batch_size: found 0'),
        ({'train_dataloader.sampler.type': 'RepeatAugSampler'}, "sampler.type: 'RepeatAugSampler' is not"),
        ({'train_dataloader.sampler.type': 'InfiniteSampler'}, 'its epoch never ends'),
        ({'train_dataloader.batch_sampler': dict(type='ByAspect')}, 'batch_sampler: .* Set it to None'),
        ({'train_cfg.type': 'MyLoop'}, "train_cfg.type: 'MyLoop' is not supported"),
        ({'train_cfg.max_epochs': 2.5}, 'train_cfg.max_epochs: found 2.5'),
        ({'train_cfg.max_epochs': float('inf')}, 'train_cfg.max_epochs: found inf'),
        ({'train_cfg': None}, 'train_cfg.by_epoch: is required'),
        ({'optim_wrapper.type': 'ApexOptimWrapper'}, 'optim_wrapper.type'),
        (
            {'optim_wrapper.generator': dict(optimizer={})},
            'optim_wrapper.generator: .* several optimizer.*own-step',
        ),
        ({'val_evaluator': ['Score']}, 'val_evaluator: found'),
        ({'custom_hooks': dict(type='Mine')}, 'custom_hooks'),
        ({'custom_hooks': ['Mine']}, 'custom_hooks.0: found'),
        ({'visualizer.vis_backends': ['LocalVisBackend']}, 'visualizer.vis_backends.0: found'),
        ({'runner_type': 'FlexibleRunner'}, 'runner_type'),
        (saver(save_best='mse'), f'{SAVER}.rule'),
        (saver(intervall=1), f"{SAVER}.intervall: unknown key. .*'interval'"),
        (saver() | dict(custom_hooks=[dict(type='CheckpointHook')]), f'{SAVER} is one already'),
    ],
)
def test_what_cannot_carry_over_is_named(minimal, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(minimal, overrides)


def test_every_mapped_key_changes_the_native_config(write):
    more = """
        optim_wrapper.update(
            type='AmpOptimWrapper', loss_scale=4.0, accumulative_counts=2, clip_grad=dict(max_norm=1.0),
            paramwise_cfg=dict(norm_decay_mult=0.0), constructor='Layerwise')
        train_dataloader.update(num_workers=2, pin_memory=True, drop_last=True, collate_fn=dict(type='f'))
        train_cfg.update(val_interval=2, val_begin=2)
        param_scheduler = [dict(type='StepLR', step_size=2)]
        auto_scale_lr = dict(enable=True, base_batch_size=8)
        data_preprocessor = dict(type='ImgDataPreprocessor')
        default_hooks = dict(
            logger=dict(type='LoggerHook', interval=4),
            checkpoint=dict(type='CheckpointHook', interval=2, by_epoch=True,
                            max_keep_ckpts=2, save_best='a', rule='less'))
        custom_hooks = [dict(type='Mine')]
        randomness, default_scope, work_dir, log_level = dict(seed=1), 'mine', 'w', 'DEBUG'
        load_from, resume, compile, find_unused_parameters = 'w', True, True, True
    """
    others = {
        'optim_wrapper.type': 'OptimWrapper',
        'train_cfg.by_epoch': None,
        f'{SAVER}.rule': 'greater',
    }
    assert_every_mapped_key_matters(write(MINIMAL, more), alternatives=others)


def test_variables_that_the_runner_does_not_read(write):
    more = """
        optimizer = dict(type='Adam')
        lora = dict(r=2)
        optim_wrapper = dict(optimizer=optimizer)
        model = dict(type='Net', adapters=lora)
        tta_model = dict(type='Mean')
        lr_config = dict(policy='step')
        param_schedulers = []
        parallel = dict(fsdp=True)
    """
    path = write(MINIMAL, more)
    config, report, name = translate_file(path)
    assert name == 'MMEngine' and config['parallel'] == dict(fsdp=True)
    assert not config.keys() & {'lora', 'lr_config', 'tta_model'}
    reasons = {entry.key: entry.detail for entry in report.having('without effect')}
    assert reasons['optimizer'] == reasons['lora'] == 'a helper variable'
    assert 'does not read it' in reasons['tta_model']
    stale, misspelt = report.warnings
    assert stale.startswith('lr_config has no effect') and misspelt.endswith("mean 'param_scheduler'?")
    with pytest.raises(UserError, match='tta_model: setting it has no effect'):
        load_config(path, {'tta_model.type': 'Max'})


def test_a_config_is_recognised_by_its_keys_and_not_by_its_helpers(write):
    native = "train_dataloader = dict(batch_size=2)\ntrain_data = train_dataloader\nmodel = dict(type='Net')"
    assert load_either(write(native), {}, (), 1)[1] is None
    with pytest.raises(UserError, match='need no translation'):
        translate_file(write(native))
    foreign = write(MINIMAL, "train_data = dict(type='Own')\ntrain_dataloader['dataset'] = train_data")
    assert load_config(foreign).train_data.dataset == dict(type='Own')


def test_a_file_from_windows_and_a_loaded_config_give_the_same(minimal, write):
    expected = load_config(minimal).to_dict()
    assert load_config(write('\ufeff' + MINIMAL.replace('\n', '\r\n'))).to_dict() == expected
    for loaded in (Config.fromfile(minimal), Config.fromfile(minimal).to_dict()):
        assert _read(loaded, {}).to_dict() == expected
        assert _read(loaded, dict(train_cfg=dict(max_epochs=2))).total_epochs == 2


def test_a_base_may_be_named_in_parts(minimal, write):
    write(MINIMAL, name='base.py')
    assert load_config(write("_base_ = ['ba' + 'se.py']")).to_dict() == load_config(minimal).to_dict()


def test_read_base_keeps_classes_and_they_can_be_written(write):
    write(MINIMAL, name='base.py')
    path = write("""
        from mmengine.config import read_base
        from mmengine.hooks import EMAHook, LoggerHook
        with read_base():
            from .base import *
        train_cfg.max_epochs = 9
        custom_hooks = [dict(type=EMAHook), dict(type=LoggerHook, interval=7)]
    """)
    config = translate_file(path).config
    assert (config['total_epochs'], config['log_config']['period']) == (9, 7)
    assert config['custom_hooks'] == [dict(type=EMAHook)]
    assert load_config(write(write_source(config, '', {}), name='native.py')).to_dict() == config
    write(MINIMAL, 'seed = 1 / 0', name='base.py')
    with pytest.raises(UserError, match=r'base\.py, line 10: ZeroDivisionError'):
        translate_file(path)


def test_a_base_in_an_installed_package_needs_no_pkg_resources(write, tmp_path, monkeypatch):
    named = "_base_ = 'mmseg::nets/a.py'\ntrain_cfg = dict(max_epochs={{_base_.train_dataloader.batch_size}})"
    imported = """
        from mmengine.config import read_base
        with read_base():
            from mmseg.a import *
        train_cfg.max_epochs = 4
    """
    monkeypatch.setitem(sys.modules, 'pkg_resources', None)
    monkeypatch.setattr(sys, 'path', [str(tmp_path / 'site'), *sys.path])
    with pytest.raises(UserError, match=r'package mmseg\w*, which is not installed'):
        translate_file(write(named))
    (tmp_path / 'site/mmseg/.mim/configs/nets').mkdir(parents=True)
    files = {
        '__init__.py': '',
        '.mim/model-index.yml': 'Import: []',
        '.mim/configs/nets/a.py': MINIMAL,
        'a.py': MINIMAL,
    }
    for name, text in files.items():
        write(text, name=f'site/mmseg/{name}')
    importlib.invalidate_caches()
    configs = [translate_file(write(heir)).config for heir in (named, imported)]
    sys.modules.pop('mmseg', None)
    assert [(config['total_epochs'], config['optimizer']['lr']) for config in configs] == [(4, 0.1)] * 2


@pytest.mark.parametrize(
    ('more', 'warning'),
    [
        ("optim_wrapper['accumulative_counts'] = 3", 'MMEngine accumulates into the next epoch'),
        ('train_cfg = dict(by_epoch=False, max_iters=9)', 'MMEngine has a short batch'),
    ],
)
def test_a_run_warns_where_its_updates_get_other_samples(write, more, warning):
    (found,) = translate_file(write(MINIMAL, more)).report.warnings
    assert warning in found


@pytest.mark.parametrize('key', ['val_dataloader', 'optim_wrapper.clip_grad', SAVER])
def test_switching_a_section_off_gets_no_warning(minimal, key):
    assert load_either(minimal, {key: None}, (), 1)[1].report.warnings == []


class OwnVisualizationHook(Hook):
    pass


class SwitchedVisualizationHook(Hook):
    def __init__(self, draw=True):
        pass


@pytest.mark.parametrize(
    ('hook', 'runs'),
    [
        (dict(type=OwnVisualizationHook), True),
        (dict(type=SwitchedVisualizationHook), True),
        (dict(type=SwitchedVisualizationHook, draw=False), False),
    ],
)
def test_only_a_visualization_hook_that_is_off_is_left_out(minimal, hook, runs):
    assert ('custom_hooks' in load_config(minimal, {'default_hooks.visualization': hook})) == runs


def test_habits_from_openmmlab_get_advice(minimal, capsys):
    with pytest.raises(SystemExit):
        main(['train', str(minimal), '--amp'])
    assert 'optim_wrapper.type=AmpOptimWrapper' in capsys.readouterr().err
    with pytest.raises(UserError, match='use load_from without resume'):
        Checkpoint(minimal)


def test_an_error_in_a_native_key_names_the_one_behind_it(write, capsys, monkeypatch):
    monkeypatch.chdir(write(MINIMAL).parent)
    assert main(['convert-config', 'cfg.py']) == 2
    assert 'In cfg.py, see model (--cfg-options).' in capsys.readouterr().err
    assert not Path('cfg_imoe.py').exists()
