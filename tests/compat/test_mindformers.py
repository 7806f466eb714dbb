"""MindFormers' configs for MAE."""

import shutil

import pytest
import torch

from imoe.builder import check_config
from imoe.cli import main
from imoe.compat import translate_file
from imoe.errors import UserError
from imoe.registry import MODELS
from imoe.solver import build_optimizer
from tests.compat.checks import assert_every_mapped_key_matters
from tests.compat.twin_runs import assert_resumes_and_converts, rates_of

SMALL = """
seed: 3
trainer: {type: masked_image_modeling}
runner_config: {epochs: 4, batch_size: 6}
model:
  arch: {type: ViTMAEForPreTraining}
  model_config: {type: ViTMAEConfig, image_size: 32, hidden_size: 24, num_hidden_layers: 1}
train_dataset: &data
  data_loader: {type: ImageFolderDataset, dataset_dir: pictures}
  transforms:
    - {type: RandomCropDecodeResize, size: 32}
    - {type: Normalize, mean: [123.675, 116.28, 103.53], std: [58.395, 57.12, 57.375]}
train_dataset_task: {type: MIMDataset, dataset_config: *data}
optimizer: {type: adamw, weight_decay: 0.1}
lr_schedule: {type: cosine, learning_rate: 1e-3, warmup_steps: 5}
callbacks:
  - {type: MFLossMonitor, per_print_times: 10}
  - {type: CheckpointMonitor, save_checkpoint_steps: 7, keep_checkpoint_max: 2, async_save: true}
  - {type: ObsMonitor}
"""
MODEL = 'model.model_config'
# These must agree with one another, so a change of one alone is refused.
TIED = {f'{MODEL}.image_size': 64, 'train_dataset.transforms.*.size': 64}
PROFILE = ['profile=true', 'profile_start_step=3', 'profile_stop_step=4']
SHARDED = ['use_parallel=true', 'parallel.parallel_mode=1']


@pytest.fixture
def small(tmp_path):
    (tmp_path / 'small.yaml').write_text(SMALL)
    return tmp_path / 'small.yaml'


@pytest.fixture
def original(shared):
    return shared / 'upstream-configs/mindformers/run_mae_vit_base_p16_224_800ep.yaml'


def test_a_small_file_gives_a_short_config(small):
    config, report, name = translate_file(small)
    assert (name, report.warnings) == ('MindFormers', [])
    assert config == dict(
        model=dict(
            type='MAE',
            image_size=32,
            hidden_size=24,
            num_layers=1,
            unbiased_variance=False,
            activation='gelu_tanh',
            init='mindformers',
        ),
        train_data=dict(
            dataset=dict(
                type='LabelledImages',
                files='pictures',
                labelled=False,
                transforms=[dict(type='RandomResizedCrop', size=32)],
            ),
            batch_size=6,
        ),
        total_epochs=4,
        optimizer=dict(
            type='AdamWeightDecay',
            lr=1e-3,
            betas=(0.9, 0.999),
            eps=1e-6,
            weight_decay=0.1,
            paramwise_cfg=dict(flat_decay_mult=0),
        ),
        fp16=dict(loss_scale=1),
        lr_config=dict(policy='MindFormersCosine', warmup_steps=5),
        work_dir='./output',
        seed=3,
        checkpoint_config=dict(iter_period=7, max_num_checkpoints=2, background=True),
        log_config=dict(period=10),
    )


def test_the_defaults_that_are_left_out_are_the_models():
    from imoe.arguments import parameters_of
    from imoe.compat.mindformers.table import TABLE
    from imoe.models.mae import MAE

    parameters = parameters_of(MAE)[0]
    rules = [rule for rule in TABLE.values() if rule.is_copied and rule.detail.startswith('model.')]
    omitted = {rule.detail.removeprefix('model.'): rule.omit for rule in rules}
    assert len(omitted) == 19
    assert omitted == {name: parameters[name].default for name in omitted}


def test_tokens_and_matrices_decay_but_no_vector(small):
    config = translate_file(small).config
    with torch.device('meta'):
        model = MODELS.build(config['model'], 'model')
    groups = build_optimizer(model, config['optimizer']).param_groups
    decayed = {name for group in groups if group['weight_decay'] for name in group['param_names']}
    assert decayed == {name for name, p in model.named_parameters() if p.ndim > 1 and p.requires_grad}
    assert {'encoder.class_token', 'decoder.mask_token'} <= decayed


@pytest.mark.parametrize(
    ('sets', 'expected'),
    [
        (['load_checkpoint=runs/a', 'run_mode=finetune'], dict(load_from='runs/a')),
        (['load_checkpoint=runs/a', 'resume_training=true'], dict(resume_from='runs/a')),
        ([f'{MODEL}.checkpoint_name_or_path=runs/b', 'resume_training=true'], dict(resume_from='runs/b')),
        ([f'{MODEL}.checkpoint_name_or_path=runs/b'], dict(load_from=None, resume_from=None)),
        (PROFILE, dict(custom_hooks=[dict(type='ProfilerHook', start=2, iters=2, profile_memory=True)])),
        (['runner_config.sink_mode=true', 'runner_config.sink_size=4'], dict(log_config=dict(period=20))),
        (['use_parallel=true', 'parallel.enable_parallel_optimizer=true'], dict(parallel=dict(fsdp=True))),
        (
            ['parallel.enable_parallel_optimizer=true', 'parallel_config.model_parallel=2'],
            dict(parallel=None),
        ),
        ([*SHARDED, 'parallel_config.optimizer_shard=true'], dict(parallel=dict(fsdp=True))),
        (
            [*SHARDED, 'parallel.enable_parallel_optimizer=true', 'parallel_config.optimizer_shard=false'],
            dict(parallel=None),
        ),
        (['use_parallel=true', 'parallel_config.optimizer_shard=true'], dict(parallel=None)),
        (['callbacks.2={type: SummaryMonitor, keep_default_action: true}'], dict(custom_hooks=None)),
        (['micro_batch_interleave_num=2'], dict(gradient_accumulation_steps=2)),
        (['runner_wrapper.use_clip_grad=true'], dict(optimizer_config=dict(grad_clip=dict(max_norm=1)))),
        (['recompute_config.recompute=true'], dict(recompute=True)),
        (['context.max_device_memory=31GB', 'context.ascend_config={a: 1}'], dict(model_device=None)),
        (['context.device_target=CPU'], dict(model_device='cpu')),
        (
            ['train_dataset.repeat=2', 'lr_schedule.warmup_epochs=1'],
            dict(total_epochs=8, lr_config=dict(policy='MindFormersCosine', warmup_epochs=2)),
        ),
        (
            ['lr_schedule.warmup_epochs=1', 'lr_schedule.warmup_ratio=0.1'],
            dict(lr_config=dict(policy='MindFormersCosine', warmup_ratio=0.1)),
        ),
        ([f'{MODEL}.norm_pix_loss=false'], {}),
    ],
)
def test_siblings(small, sets, expected):
    config = translate_file(small, sets).config
    assert {key: config.get(key) for key in expected} == expected
    check_config(config)


def test_a_section_that_no_longer_repeats_its_anchor_is_a_warning(small):
    small.write_text(SMALL.replace('*data}', '{repeat: 2}}'))
    assert 'differs from train_dataset' in translate_file(small).report.warnings[0]


def test_a_full_batch_in_slices(small):
    sets = [*SHARDED, 'parallel.full_batch=true', 'parallel_config.data_parallel=4']
    data = translate_file(small, [*sets, 'micro_batch_interleave_num=3']).config['train_data']
    assert (data['batch_size'], data['global_batch_size']) == (2, 24)


def test_an_obs_url_is_mirrored_over_s3_and_the_report_says_so(small):
    config, report, _ = translate_file(small, ['remote_save_url=obs://bucket/run'])
    assert config['checkpoint_config']['mirror'] == 's3://bucket/run'
    assert 'S3 interface' in report.assumptions[0]
    check_config(config)
    without = translate_file(small, ['remote_save_url=obs://bucket/run', 'callbacks=[]'])
    assert 'checkpoint_config' not in without.config


@pytest.mark.parametrize('key', ['moe_config.expert_num', 'layer_scale'])
def test_a_feature_that_the_original_ignores_is_a_warning(small, key):
    config, report, _ = translate_file(small, [f'{key}=8'])
    assert config == translate_file(small).config
    assert any(warning.startswith(f'{key}:') for warning in report.warnings)


@pytest.mark.parametrize(
    'sets',
    [
        ['model.arch.type=ViTForImageClassification'],
        ['run_mode=predict'],
        ['context.device_targt=CPU'],
        ['load_checkpoint=mae.ckpt'],
        ['resume_training=true'],
        ['remote_save_url=bucket/run'],
        ['optimizer.type=lamb'],
        ['train_dataset.transforms.0.type=RandAugment'],
        ['train_dataset.mask_policy.mask_ratio=0.5'],
        ['micro_batch_interleave_num=4'],
        ['runner_wrapper.scale_sense.type=DynamicLossScaleUpdateCell'],
        ['profile=true', 'profile_start_step=5', 'profile_stop_step=4'],
        ['use_parallel=true', 'parallel.parallel_mode=3'],
        ['use_parallel=true', 'parallel.gradients_mean=false'],
        [*SHARDED, 'parallel_config.model_parallel=2'],
    ],
    ids=lambda sets: sets[-1],
)
def test_refused_by_name(small, sets):
    with pytest.raises(UserError, match=sets[-1].partition('=')[0]):
        translate_file(small, sets)


def test_every_mapped_key_of_a_sibling_matters(small):
    sets = [*PROFILE, *SHARDED, 'parallel.enable_parallel_optimizer=true', 'remote_save_url=s3://bucket/run']
    sets += ['runner_wrapper.use_clip_grad=true', 'runner_wrapper.max_grad_norm=2', 'lr_schedule.lr_end=1e-6']
    assert_every_mapped_key_matters(small, sets, TIED | {'parallel.parallel_mode': 3})


def test_every_mapped_key_of_the_original_matters(original):
    alternatives = TIED | {
        f'{MODEL}.patch_size': 14,
        f'{MODEL}.mask_ratio': 0.5,
        'train_dataset.mask_policy.input_size': 64,
        'train_dataset.mask_policy.patch_size': 14,
        'train_dataset.mask_policy.mask_ratio': 0.5,
        'resume_training': True,
        'train_dataset.transforms.*.interpolation': 'linear',
    }
    assert_every_mapped_key_matters(original, alternatives=alternatives)


def test_the_original(original, capsys):
    config, report, _ = translate_file(original)
    dataset = config['train_data']['dataset']
    assert (dataset['mean'], dataset['std']) == ((0.485, 0.465, 0.406), (0.229, 0.244, 0.225))
    assert (config['fp16'], config['seed']) == (dict(loss_scale=1024), 0)
    assert config['checkpoint_config'] == dict(iter_period=100, max_num_checkpoints=5)
    assert 'load_from' not in config
    assert [('mistyped' in line, 'outlasts' in line) for line in report.warnings] == [(1, 0), (1, 0), (0, 1)]
    scale = config['train_data']['batch_size'] / config['auto_scale_lr']['base_batch_size']
    rates = rates_of(config, [0, 200_179, 800_720], 20_018 * config['total_epochs'], 20_018, scale)
    assert rates == pytest.approx([0, 3.75e-5 * 200_179 / 800_720, 3.75e-5], rel=1e-12)
    assert not main(['train', str(original), '--dry-run'])
    assert '111,655,680' in capsys.readouterr().out


@pytest.mark.slow
def test_the_original_trains_resumes_and_converts(original, shared, tmp_path):
    for picture in sorted((shared / 'data/imagenet-sample').glob('*.JPEG'))[:13]:
        folder = tmp_path / 'train' / picture.name.partition('_')[0]
        folder.mkdir(parents=True)
        shutil.copy(picture, folder)
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    sets = [f'{MODEL}.{part}{name}={size}' for name, size in sizes.items() for part in ('', 'decoder_')]
    sets += [
        f'train_dataset.data_loader.dataset_dir={tmp_path}/train',
        'train_dataset.num_parallel_workers=0',
    ]
    sets += ['runner_config.batch_size=4', 'runner_config.epochs=2']
    log = assert_resumes_and_converts(original, sets, ['fp16=None'], tmp_path, middle=3)
    assert [line['iter'] for line in log] == [2, 4, 6]
    assert [line['lr'] for line in log] == pytest.approx([1.5e-4 * 4 / 256 * s / 120 for s in (1, 3, 5)])
