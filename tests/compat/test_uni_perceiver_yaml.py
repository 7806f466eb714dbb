"""Uni-Perceiver's YAML files become the native configs that they mean."""

import json

import pytest
import torch
import yaml
from safetensors.torch import load_file

from imoe.builder.plan import describe_run
from imoe.cli import main
from imoe.compat import translate_file
from imoe.errors import UserError
from imoe.models.uni_perceiver import weights
from imoe.registry import MODELS
from imoe.solver import build_optimizer, build_schedule, plan_groups
from tests.compat.checks import assert_every_mapped_key_matters

KINETICS = 'moe_finetuning/k400_training.yaml'
PROMPTS = 'moe_prompt_tuning/k400_prompt_tuning_0.01data.yaml'
SIXTEEN = '16tasks_training_basemoe_stage2_56gpu.yaml'
SHIPPED = [
    KINETICS,
    'moe_finetuning/in1k_training.yaml',
    'moe_finetuning/mscoco_caption_finetuning.yaml',
    'moe_finetuning/flickr30k_retrieval_finetuning.yaml',
    'moe_finetuning/GLUE_finetuning_experiments/GLUE_SST2_mlm_finetune.yaml',
    PROMPTS,
    SIXTEEN,
]

OWN = """
SHARED_TARGETS:
  - {NAME: Pets, SHARED_TARGETS_CFG: {FILE_PATH: pets.pkl, DISTRIBUTED: True}}
  - {NAME: Vocab_Word, SHARED_TARGETS_CFG: {FILE_PATH: words.pkl, DISTRIBUTED: True}}
TASKS:
  - NAME: pets
    DATASETS:
      {TRAIN: ImageNetDataset, VAL: ImageNetDataset, TASK_TYPE: image_classification, TARGET_SET: [Pets]}
    MODEL: {TEMP_NAME: logit_scale_img_cls}
DATALOADER: {TRAIN_BATCH_SIZE: 6, TEST_BATCH_SIZE: 3, FEATS_FOLDER: pictures, ANNO_FOLDER: /lists}
LOSSES: {NAMES: [CrossEntropy]}
MODEL:
  VOCAB_SIZE: 300
  MAEParamsInit: True
  LAYER_SCALE: True
  LEARN_TEMP: True
  BERT: {HIDDEN_SIZE: 16, NUM_HIDDEN_LAYERS: 5, NUM_ATTENTION_HEADS: 2, INTERMEDIATE_SIZE: 24,
    HIDDEN_DROPOUT_PROB: 0.}
MOE: {MOE: True, NUM_EXPERTS: 4, TOP_K: 2, MOE_EXPERT_TYPE: 'FFN,SA', MOE_EXPERT_LOCATION: odd}
SOLVER: {MAX_ITER: 10, BASE_LR: 1e-3, WEIGHT_DECAY: 0.1}
LR_SCHEDULER: {WARMUP: 2, MIN_LR: 1e-5}
"""
SOFT = ['LOSSES.NAMES=[SoftTargetCrossEntropy]', 'DATALOADER.MIXUP=0.8', 'DATALOADER.CUTMIX=1.0']
SOFT += ['DATALOADER.MIXUP_PROB=0.9', 'DATALOADER.MIXUP_SWITCH_PROB=0.4', 'DATALOADER.MIXUP_MODE=elem']
SOFT += ['DATALOADER.MIXUP_LABEL_SMOOTHING=0.2']
EVERY_PROMPT = ['MODEL.PROMPT=True', 'MODEL.PROMPT_PARAM=[s_token_bias, prompt]', 'MODEL.FC_PROMPT=True']
EVERY_PROMPT += ['MODEL.FC_PROMPT_OUT=7', 'MODEL.PROMPT_EMBED.LABEL_SIZE=7']
EVERY_PROMPT += [f'MODEL.PROMPT_EMBED.{n}_PROMPT=True' for n in ('INPUT', 'TARGET', 'DEEP', 'TARGET_DEEP')]
ALTERNATIVES = {
    **dict.fromkeys(['MODEL.ENCODER_DIM', 'MODEL.TOKEN_EMBED.DIM', 'MODEL.BERT.HIDDEN_SIZE'], 32),
    **dict.fromkeys(['MODEL.VIDEO_EMBED.OUT_DIM', 'MODEL.VIDEO_EMBED.IN_DIM', 'MODEL.PATCH_SIZE'], 32),
    **dict.fromkeys([f'TASKS.*.DATASETS.{name}' for name in ('TRAIN', 'VAL', 'TEST')], ''),
    'MODEL.MAEParamsInit': False,
    'MODEL.PROMPT_PARAM': ['norm'],
    'MOE.MOE_EXPERT_TYPE': 'SA',
    'MOE.MOE_EXPERT_LOCATION': 'four',
    'SOLVER.NAME': 'LAMB',
    'SHARED_TARGETS.*.NAME': 'Other',
    'TASKS.*.DATASETS.TASK_TYPE': 'vqa',
    'TASKS.*.DATASETS.DATASET_NAME': 'Other',
    'TASKS.*.DATASETS.TARGET_SET': ['Other'],
    'TASKS.*.DATASETS.VERSION': 'v1',
    'TASKS.*.DATALOADER.MULTI_VEIW': 'v1',
    'TASKS.*.DATALOADER.MIXUP': 0.8,
    'TASKS.*.DATALOADER.CUTMIX': 0.8,
    'TASKS.*.MODEL.TEMP_NAME': 'logit_scale_downstream',
    'TASKS.*.LOSSES.NAMES': ['SoftTargetCrossEntropy'],
}


@pytest.fixture(autouse=True)
def _nothing_at_hand(monkeypatch, tmp_path):
    monkeypatch.delenv('DATA_PATH', raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shipped(shared):
    return shared / 'upstream-configs/uni-perceiver'


@pytest.fixture
def own(tmp_path):
    (tmp_path / 'own.yaml').write_text(OWN)
    return tmp_path / 'own.yaml'


def with_tasks(own, *tasks):
    values = yaml.safe_load(OWN)
    values['TASKS'] = [values['TASKS'][0] if task is None else task for task in tasks]
    own.write_text(yaml.safe_dump(values))
    return own


def text_task(name, kind, dataset, data_name, targets='Vocab_Word', **splits):
    datasets = dict(TRAIN=dataset, TASK_TYPE=kind, DATASET_NAME=data_name, TARGET_SET=[targets], **splits)
    return dict(NAME=name, DATASETS=datasets, MODEL=dict(MAX_SEQ_LEN=20))


def meta_model(config):
    with torch.device('meta'):
        return MODELS.build(config['model'], 'model')


def counts(translation):
    """The original's parameters by the report, and those of imoe's model with the ones it leaves out."""
    words = (
        next(line for line in translation.report.differences if 'parameters.' in line)
        .replace(',', '')
        .split()
    )
    total, spare = (int(word) for word in words if word.isdigit())
    return total, spare + sum(p.numel() for p in meta_model(translation.config).parameters())


def schedule(config, optimizer):
    policy = {key: value for key, value in config['lr_config'].items() if key != 'advance_on_skip'}
    return build_schedule(policy, optimizer, config['total_iters'])


def settings_by_name(config):
    groups = plan_groups(meta_model(config), config['optimizer'])
    return {name: config['optimizer'] | group.settings for group in groups for name in group.names}


@pytest.mark.parametrize('name', SHIPPED)
def test_shipped_files_pass_a_dry_run_with_the_original_count(shipped, name, capsys):
    assert main(['train', str(shipped / name), '--dry-run']) == 0
    prompts = 768 * (1 + 12 * 10 + 400) + 400 + 1 if name == PROMPTS else 0
    assert counts(translate_file(shipped / name)) == (422_668_811 + prompts,) * 2
    assert f'{422_668_811 + prompts:,}' in capsys.readouterr().out


def test_the_dense_count(shipped):
    assert counts(translate_file(shipped / KINETICS, ['MOE.MOE=False'])) == (124_757_003,) * 2


@pytest.mark.parametrize('name', [*SHIPPED[:-1], pytest.param(SIXTEEN, marks=pytest.mark.slow)])
def test_every_mapped_key_matters(shipped, name):
    generates = {'TASKS.*.INFERENCE.GENERATION_MODE': 'caption' not in name}
    assert_every_mapped_key_matters(shipped / name, alternatives=ALTERNATIVES | generates)


def test_rates_are_the_originals(shipped, golden_dir):
    config = translate_file(shipped / KINETICS).config
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=config['optimizer']['lr'])
    rates = schedule(config, optimizer)
    for step, rate in json.loads((golden_dir / 'uni_perceiver_data.json').read_text())['lr']['at'].items():
        rates.apply(int(step))
        assert optimizer.param_groups[0]['lr'] == pytest.approx(rate, rel=1e-12, abs=0)
    assert config['lr_config']['advance_on_skip']
    assert config['fp16'] == dict(init_scale=8192, growth_interval=200)


@pytest.mark.parametrize('case', ['video_cls', 'prompt_video_cls'])
def test_the_same_parameters_decay_and_are_frozen_as_in_the_original(shipped, golden_dir, case):
    facts = json.loads((golden_dir / f'uni_perceiver_{case}.json').read_text())
    overrides = {key: value for key, value in facts['config_overrides'].items() if key != 'TASKS'}
    sets = [f'{key}={json.dumps(value)}' for key, value in overrides.items()]
    config = translate_file(shipped / KINETICS, [*sets, 'TASKS.0.DATALOADER.FRAMES_PER_CLIP=4']).config
    tensors = load_file(golden_dir / f'uni_perceiver_{case}.safetensors')
    model = meta_model(config)
    names = {name for name, _ in model.named_parameters()}

    def renamed(originals):
        stored = {name: tensors[f'weights.{name}'] for name in originals}
        return set(weights.UniPerceiverAdapter().from_stored(stored, model)) & names

    settings = settings_by_name(config)
    assert names - set(settings) == renamed(facts['frozen'])
    if 'decayed' in facts:
        assert {name for name in settings if settings[name]['weight_decay']} == renamed(facts['decayed'])


@pytest.mark.parametrize(('rest', 'tables'), [(0.1, 0.4), (0.0, 0.4), (0.0, 0.5), (0.1, 0.0)])
def test_each_kind_of_parameter_has_its_rate_and_decay(own, rest, tables):
    given = {'': rest, '_NORM': 0.2, '_BIAS': 0.3, '_EMBEDDING': tables, '_WG': 0.5}
    sets = [f'SOLVER.WEIGHT_DECAY{kind}={decay}' for kind, decay in given.items()]
    sets += [*EVERY_PROMPT, 'MODEL.PROMPT_PARAM=[_]', 'SOLVER.BIAS_LR_FACTOR=2.0', 'SOLVER.WG_LR_FACTOR=3.0']
    for name, found in settings_by_name(translate_file(own, sets).config).items():
        if 'scale' in name:
            wanted = 1, 0
        elif 'gate.' in name and name.endswith(('projection.weight', 'router.weight')):
            wanted = 3, 0.5
        elif any(word in name for word in ('words', 'positions', 'type', 'deep', 'inputs', 'targets')):
            wanted = 1, tables
        else:
            wanted = (1, 0.2) if 'norm' in name else (2, 0.3) if 'bias' in name else (1, rest)
        assert (found['lr'] / 1e-3, found['weight_decay']) == pytest.approx(wanted), name


@pytest.mark.parametrize('factor', [0.0, 0.001])
def test_no_base_rate_is_below_the_floor(own, factor):
    config = translate_file(own, [f'SOLVER.BIAS_LR_FACTOR={factor}', 'LR_SCHEDULER.WARMUP=0']).config
    optimizer = build_optimizer(MODELS.build(config['model'], 'model'), config['optimizer'])
    schedule(config, optimizer).apply(0)
    assert sorted({group['lr'] for group in optimizer.param_groups}) == pytest.approx([1e-5, 1e-3])


@pytest.mark.parametrize(
    ('sets', 'key', 'wanted'),
    [
        (['SOLVER.NAME=SGD'], 'optimizer.type', 'AdamW'),
        (['SOLVER.NAME=LAMB', 'SOLVER.GRAD_CLIP=5.0'], 'optimizer_config.grad_clip.max_norm', 1),
        (['SOLVER.NAME=LAMB', 'SOLVER.GRAD_CLIP=0.5'], 'optimizer_config.grad_clip.max_norm', 0.5),
        (['SOLVER.ACCUM_ITER=3'], 'gradient_accumulation_steps', 3),
        (['MODEL.MODEL_EMA=True'], 'custom_hooks', [dict(type='EMAHook', decay=0.9999)]),
        (['LOSSES.LOSS_WEIGHT=2'], 'model.tasks.pets.loss_weight', 2),
        ([], 'model.tasks.pets', dict(type='Classification', temperature='img_cls', split_targets=True)),
        ([], 'train_data.batch_size', 6),
        (['TASKS.0.DATALOADER.TRAIN_BATCH_SIZE=9'], 'train_data.batch_size', 9),
        (['TASKS.0.DATALOADER.NUM_WORKERS=9'], 'train_data.num_workers', 4),
        (['TASKS.0.MODEL.BERT.HIDDEN_SIZE=64'], 'model.hidden_size', 16),
        (SOFT, 'model.tasks.pets.label_smoothing', 0.2),
        (
            SOFT,
            'train_data.dataset.mixup',
            dict(alpha=0.8, cutmix_alpha=1, prob=0.9, switch_prob=0.4, mode='sample'),
        ),
        (
            ['MODEL.IMG_INPUT_SIZE=384'],
            'val_data.dataset.transforms',
            [dict(type='Resize', size=438), dict(type='CenterCrop', size=384)],
        ),
        (['MOE.MOE_EXPERT_LOCATION=four'], 'model.moe.layers', [0, 4]),
        (['MOE.MOE_LAYER_START_IDX=1', 'MOE.MOE_LAYER_END_IDX=4'], 'model.moe.layers', [2]),
        (
            ['MOE.MOE_EXPERT_TYPE=SA'],
            'model.moe',
            dict(num_experts=4, top_k=2, layers='even', branches=['attention'], noise='gumbel'),
        ),
        (['MOE.NOISY_GATE_POLICY=vmoe', 'MOE.NOISE_STD=2.0'], 'model.moe.noise_scale', 0.5),
        (['MOE.NOISY_GATE_POLICY=RSample', 'MOE.NOISE_STD=2.0'], 'model.moe.noise_scale', 2),
        (['MOE.MOE=False', 'MOE.MOE_TYPE=other'], 'model.num_layers', 5),
        (['MODEL.MAEParamsInit=False', 'MODEL.WEIGHTS=a.pth'], 'load_from', 'a.pth'),
        (
            EVERY_PROMPT,
            'model.prompts',
            dict(token_bias=True, inputs=10, targets=10, deep=10, deep_targets=10, fc=7),
        ),
        ([*EVERY_PROMPT, 'MODEL.PROMPT_EMBED.LABLE_PROMPT=True'], 'model.prompts.labels', 7),
        (
            ['MODEL.PROMPT=True', 'MODEL.PROMPT_PARAM=[layers.4., gamma_1]'],
            'optimizer.trainable',
            ['attention_residual', 'layers.4'],
        ),
        (
            ['DATALOADER.USE_CEPH=True', 'DATALOADER.S3_PATH=cluster2:s3://pets/'],
            'val_data.dataset.root',
            's3://pets/val',
        ),
        (['DATALOADER.S3_PATH=s3://pets/'], 'val_data.dataset.root', 'pictures/val'),
    ],
)
def test_settings(own, sets, key, wanted):
    translation = translate_file(own, sets, world_size=4)
    found = translation.config
    for name in key.split('.'):
        found = found[name]
    assert found == wanted
    assert len(set(counts(translation))) == 1
    describe_run(translation.config, 4)


@pytest.mark.parametrize(
    'options', [[], ['--load-from', 'a.pth'], ['--cfg-options', 'load_from=a.pth'], ['--resume', 'iter_2']]
)
def test_weights_are_said_to_be_random_only_if_they_are(own, options, capsys):
    assert main(['train', str(own), '--dry-run', *options]) == 0
    assert ('start at random' in capsys.readouterr().out) == (not options)


def test_a_key_that_the_task_overrides_says_so(shipped):
    key = 'DATALOADER.TEST_BATCH_SIZE'
    report = translate_file(shipped / KINETICS, [f'{key}=2', 'DATALOADER.NUM_WORKERS=2']).report
    assert report.warnings == [f'--set {key} has no effect: TASKS.0.{key} takes its place.']


def test_data_path_and_a_local_tokenizer(own, tmp_path, monkeypatch):
    assert any('bpe_simple_vocab' in line for line in translate_file(own).report.assumptions)
    merges = tmp_path / 'data/bpe_simple_vocab_16e6.txt.gz'
    merges.parent.mkdir()
    merges.touch()
    monkeypatch.setenv('DATA_PATH', str(merges.parent))
    config = translate_file(own, ['MODEL.WEIGHTS=work_dirs/a.pth']).config
    dataset = config['train_data']['dataset']
    assert (dataset['files'], dataset['root']) == ('/lists/train.txt', f'{merges.parent}/pictures/train')
    assert dataset['class_names'] == dict(path=f'{merges.parent}/pets.pkl', tokenizer=str(merges))
    assert (config['model']['tokenizer'], config['load_from']) == (str(merges), 'work_dirs/a.pth')


@pytest.mark.parametrize(
    ('strategy', 'forced', 'keys', 'exchanges'),
    [
        ("''", True, {}, (False, False)),
        ('uniformv2', True, dict(sampling='round_robin'), (False, False)),
        ('turn', False, dict(sampling='round_robin', together=True), (True, False)),
        ('turn', True, dict(sampling='round_robin', together=True), (True, True)),
    ],
)
def test_processes_exchange_features_only_on_one_task(own, strategy, forced, keys, exchanges):
    search = text_task('search', 'video_retrieval', 'MSRVTTDataset', 'MSRVTTDataset', TEST='MSRVTTDataset')
    sets = [
        f'DATALOADER.STRATEGY={strategy}',
        'MODEL.FEATURE_GATHER=True',
        f'MODEL.FEATURE_GATHER_FORCE={forced}',
    ]
    config, report, _ = translate_file(
        with_tasks(own, None, search), [*sets, 'DATALOADER.SAMPLING_WEIGHT=2.0']
    )
    tasks, data = config['model']['tasks'], config['train_data']
    assert ('split_targets' in tasks['pets'], 'gather' in tasks['search']) == exchanges
    assert any('DISTRIBUTED' in line for line in report.differences) != exchanges[0]
    assert {key: data[key] for key in data.keys() - {'tasks', 'num_workers'}} == keys
    assert data['tasks']['pets'].get('weight') == (None if keys else 2)
    assert set(config['val_data']['tasks']) == {'pets', 'search'}
    describe_run(config, 4)


def test_every_glue_task_and_captioned_videos(own):
    names = ['CoLA', 'SST-2', 'MRPC', 'QQP', 'QNLI', 'RTE', 'MNLI_Match']
    tasks = [text_task(n, 'text_classification', 'GLUEDataset', n, 'Pets', VAL='GLUEDataset') for n in names]
    videos = text_task('keys', 'video_caption', 'MSVDDataset', 'MSVDDataset', TEST='MSVDDataset')
    config = translate_file(with_tasks(own, *tasks, videos)).config
    describe_run(config)
    training, evaluation = (config[key]['tasks'] for key in ('train_data', 'val_data'))
    assert list(training) == ['CoLA', 'SST_2', *names[2:], 'task_keys']
    matched = evaluation['MNLI_Match']['dataset']
    assert (matched['files'], matched['label_key']) == ('/lists/MNLI/processed/dev_matched.tsv', 15)
    assert evaluation['CoLA']['metrics'] == [dict(type='Accuracy'), dict(type='Matthews')]
    wanted = [f'/lists/caption_msvd_{split}_cocostyle.json' for split in ('train', 'val')]
    assert training['task_keys']['dataset']['files'] == wanted


def test_a_file_that_only_evaluates(own):
    config = translate_file(own, ["TASKS.0.DATASETS.TRAIN=''"]).config
    assert set(config) == {'model', 'val_data'}


@pytest.mark.parametrize(
    ('sets', 'words'),
    [
        (['TASKS.0.DATASETS.TASK_TYPE=vqa', 'MODEL.PREDICTOR=MLPClassifer'], 'TASK_TYPE.*no VQA'),
        (['TASKS.0.DATASETS.VAL=VideoDataSet'], 'DATASETS.VAL.*ImageNetDataset'),
        (['TASKS.0.DATASETS.TARGET_SET=[Cats]'], 'TARGET_SET.*Pets.*Vocab_Word'),
        (['TASKS.0.DATALOADER.ZIP_MODE=True'], 'ZIP_MODE.*zip'),
        (['TASKS.0.MODEL.TEMP_NAME=warm'], 'TEMP_NAME'),
        (['+TASKS.0.DATALOADER.STRIDES=3'], 'STRIDES: unknown'),
        (['DATALOADER.MIXUP=0.8'], 'LOSSES.NAMES.*MIXUP'),
        (['MODEL.ENCODER_DIM=32'], 'ENCODER_DIM.*16'),
        (['MODEL.MAEParamsInit=False'], 'MAEParamsInit'),
        (['MODEL.PROMPT=True', 'MODEL.PROMPT_PARAM=[LayerNorm]'], 'PROMPT_PARAM.*no parameter'),
        ([*EVERY_PROMPT, 'MODEL.PROMPT_EMBED.USE_NORM=True'], 'USE_NORM.*no norm'),
        (['SOLVER.APEX_FP16=True'], 'APEX_FP16'),
        (['SOLVER.CHECKPOINT_MAPPING=[{ORIGIN: a, DEST: b}]'], 'CHECKPOINT_MAPPING'),
        (['SOLVER.MAX_ITER=many'], 'MAX_ITER.*integer'),
    ],
)
def test_refusals_name_the_key(own, sets, words):
    with pytest.raises(UserError, match=words):
        translate_file(own, sets)


def test_tasks_need_names_of_their_own(own):
    with pytest.raises(UserError, match=r'TASKS\.1\.NAME'):
        translate_file(with_tasks(own, None, None))
