"""Keys that a Uni-Perceiver file leaves out take the values of the original's ``config/defaults.py``."""

import json

import pytest

from imoe.compat import translate_file
from imoe.compat.reader import parse_yaml
from imoe.compat.table import REQUIRED
from imoe.compat.uni_perceiver.table import TABLE
from imoe.config import load_config
from imoe.errors import UserError
from tests.compat.test_uni_perceiver_yaml import settings_by_name
from tests.models.uni_perceiver.tiny import RECIPES

# Read from github.com/fundamentalvision/Uni-Perceiver, for each key that has an effect.
ORIGINAL = """
DATALOADER: {FAKE_DATA: false, DATA_K_SAMPLE: -1, LOAD_INLABEL: true, UNIFIED_DATASET: false,
  TRAIN_BATCH_SIZE: 64, TEST_BATCH_SIZE: 64, NUM_WORKERS: 4, SAMPLING_WEIGHT: 1.0,
  ANNO_FILE: "annotation.json", USE_CEPH: false, S3_PATH: "", S3_ANNO_FOLDER: null, FILE_EXTENSION: "",
  DATA_PERCENTAGE: 1.0, FRAMES_PER_CLIP: 4, STRIDE: 5, MULTI_VEIW: "v0", MULTI_VEIW_NUM: 1,
  TIMESFORMER_AUG: false, TRANSFORM: "", RANDOM_CAPTION: true, ZIP_MODE: false, APPEND_EOS: true,
  MIXUP: 0.0, CUTMIX: 0.0, MIXUP_PROB: 0.0, MIXUP_SWITCH_PROB: 0.0, MIXUP_MODE: "",
  MIXUP_LABEL_SMOOTHING: 0.0, STRATEGY: ""}
INFERENCE: {VAL_EVAL_START: -1, TEST_EVAL_START: -1, VOCAB: "CLIP", ITER_BASED: true, GENERATION_MODE: true,
  NUM_VIEWS: 1}
DATASETS: {TRAIN: "", VAL: "", TEST: "", VERSION: "v1"}
MODEL: {MAX_SEQ_LEN: 17, EVAL_MAX_SEQ_LEN: 17, TEMP_NAME: "", SwitchParamsInit: false,
  TimmParamsInit: false, MOCOv3ParamsInit: false, POS_BEFORE: true, FC_PROMPT_WEIGHTS: "learn",
  FC_PROMPT_INDEX: -1, BW_WORD_ALONE: false, BW_OWD_EMBED: false, CHECKPOINT_FILETER_VIDEO: true,
  UniformTokenEmbed: false, CHECKPOINT_FILETER: true, META_ARCHITECTURE: "", ENCODER: "", PREDICTOR: "",
  WEIGHTS: "", VOCAB_SIZE: 1000, ENCODER_DIM: 1024, IMG_INPUT_SIZE: 224, PATCH_SIZE: 16,
  SHARE_LAYERNORM: false, OLD_CHECKPONT: true, MAEParamsInit: false, POSEMBEDFIX: false,
  POSEMBED_SCALE: 1.0, LAYER_SCALE: false, LAYER_SCALE_INIT: 1e-05, OUTPUT_PROJ: false, PRED_USE_NORM: true,
  LEARN_TEMP: false, PRED_TEMPERATURE: 1.0, FEATURE_GATHER: false, FEATURE_GATHER_FORCE: false,
  MODEL_EMA: false, MODEL_EMA_DECAY: 0.9999, PROMPT: false, PROMPT_PARAM: [], FC_PROMPT: false,
  FC_PROMPT_OUT: -1}
LOSSES: {LOSS_WEIGHT: 1.0, LABELSMOOTHING: 0.1, REDUCTION: "mean"}
DECODE_STRATEGY: {NAME: "none", BEAM_SIZE: 1, LEN_PENALTY: 0.0}
MODEL.TOKEN_EMBED: {TYPE_SEG_SIZE: 0, ACTIVATION: "none", DROPOUT: 0.0, NAME: "", DIM: 1024,
  USE_NORM: false, POSITION: "none", POSITION_MAX_LEN: 5000, TYPE_VOCAB_SIZE: 0}
MODEL.BERT: {SKIP_TARGET_ENCODE: false, QKV_BIAS: true, UNIFY_QKV: true, HIDDEN_SIZE: 512,
  NUM_HIDDEN_LAYERS: 12, NUM_ATTENTION_HEADS: 8, INTERMEDIATE_SIZE: 2048, HIDDEN_ACT: "gelu",
  HIDDEN_DROPOUT_PROB: 0.1, DROP_PATH_PROB: 0.0, DROP_PATH_PROB_FIXED: false}
SOLVER: {LAYER_LR_DECAY: 1.0, WEIGHT_DECAY_NORMBIAS_WEIGHT: true, OUTPUTPROJ_NOWD: false, BF16: false,
  RESUME_OPTIMIZER: false, RESUME_TAU: true, CHECKPOINT_CEPH_SAVE: false, WORD_BALANCE_LOSSESS: false,
  AUGLOSS: false, NAME: "Adam", MAX_ITER: 10000, BASE_LR: 0.0005, BETAS: [0.9, 0.999], EPS: 1e-08,
  WEIGHT_DECAY: 0.0, WEIGHT_DECAY_NORM: 0.0, WEIGHT_DECAY_BIAS: 0.0, WEIGHT_DECAY_EMBEDDING: 0.05,
  WEIGHT_DECAY_WG: 0.0, WG_LR_FACTOR: 1.0, BIAS_LR_FACTOR: 1.0, GRAD_CLIP: 0.1, ACCUM_ITER: 0,
  AMP_FP16: false, LOSS_SCALE_WINDOW: 500, APEX_FP16: false, WRITE_PERIOD: 20, EVAL_PERIOD: 1,
  CHECKPOINT_PERIOD: 1, CHECKPOINT_MAX_SAVE: 1000, CHECKPOINT_MAPPING: []}
MOE: {USE_RTS: true, GATE_TYPE: "deepspeed", MOE: false, MOE_TYPE: "attribute", TAG_Transform: false,
  TAG_Transform_ACT: false, ATTRIBUTE_LENGTH: 8, NUM_EXPERTS: 1, TOP_K: 1, NOISY_GATE_POLICY: "RSample",
  NOISE_STD: 1.0, MOE_EXPERT_TYPE: "FFN", MOE_EXPERT_LOCATION: "odd", MOE_LAYER_START_IDX: -1,
  MOE_LAYER_END_IDX: 999, FFN_SHARE_GATE_DECISION: false}
top: {VERSION: 1, ENCODERS: [], find_unused_parameters: true, OUTPUT_DIR: "./output", SEED: -1}
MODEL.VIDEO_EMBED: {ACTIVATION: "none", DROPOUT: 0.0, NAME: "", IN_DIM: 2048, OUT_DIM: 1024,
  USE_NORM: false, TYPE_SIZE: 0, PATCH_SIZE_T: 8, DIVIDE_ST_POS: false, MAX_FRAMES: 8, POS_RANDOM: true,
  ADD_TYPE_EMBED: false}
MODEL.PROMPT_EMBED: {ACTIVATION: "none", DROPOUT: 0.0, NAME: "none", USE_NORM: false, INPUT_PROMPT: false,
  PROMPT_LENGTH: 10, TARGET_PROMPT: false, TARGET_PROMPT_LENGTH: 10, LABLE_PROMPT: false, LABEL_SIZE: 0,
  DEEP_PROMPT: false, INPUT_DEEP_PROMPT_LENGTH: 10, SHARE_DEEP_PROMPT: false, TARGET_DEEP_PROMPT: false,
  TARGET_DEEP_PROMPT_LENGTH: 10}
LR_SCHEDULER: {NAME: "StepLR", WARMUP: 1000, MIN_LR: 1e-06}
ENGINE: {NAME: ""}
"""
BARE = """
SHARED_TARGETS:
  - {NAME: Sports, SHARED_TARGETS_CFG: {FILE_PATH: sports.pkl}}
  - {NAME: Vocab_Word, SHARED_TARGETS_CFG: {FILE_PATH: words.pkl}}
TASKS:
  - NAME: sports
    DATASETS: {TRAIN: VideoDataSet, VAL: VideoDataSet, TASK_TYPE: video_classification, TARGET_SET: [Sports]}
  - NAME: captions
    DATASETS: {TRAIN: MSVDDataset, TEST: MSVDDataset, TASK_TYPE: video_caption, TARGET_SET: [Vocab_Word]}
DATALOADER: {FEATS_FOLDER: clips, ANNO_FOLDER: lists}
LOSSES: {NAMES: [CrossEntropy]}
MODEL: {MAEParamsInit: True}
MOE: {MOE: True, NUM_EXPERTS: 2}
SOLVER: {AMP_FP16: True}
"""


@pytest.fixture
def bare(tmp_path):
    (tmp_path / 'bare.yaml').write_text(BARE)
    return tmp_path / 'bare.yaml'


def original_defaults():
    sections = parse_yaml(ORIGINAL, 'defaults').values
    top = sections.pop('top')
    return top | {f'{name}.{key}': value for name, keys in sections.items() for key, value in keys.items()}


def test_every_default_is_the_originals():
    found = {
        key: rule.default
        for key, rule in TABLE.items()
        if rule.status == 'mapped' and rule.default is not REQUIRED and '*' not in key
    }
    assert found == original_defaults() | {'DATASETS.TARGET_SET': []}  # There it is [''], which names no set.


def test_a_bare_file_gets_them(bare):
    config, report, _ = translate_file(bare)
    model, evaluation = config['model'], config['val_data']['tasks']['sports']
    assert (model['hidden_size'], model['max_text_length'], model['temperature']) == (512, 5000, 1.0)
    assert model['moe']['noise'] == 'gumbel'
    assert model['tasks']['captions'].items() >= dict(max_length=17, max_steps=17, beam_size=1).items()
    assert (evaluation['batch_size'], evaluation['dataset']['stride']) == (64, 5)
    assert (config['lr_config']['min_lr'], config['fp16']['growth_interval']) == (1e-6, 500)
    assert config['checkpoint_config'] == dict(iter_period=1, max_num_checkpoints=1000)
    decays = {name: settings['weight_decay'] for name, settings in settings_by_name(config).items()}
    assert (decays['embedding.words.weight'], decays['head.projection.weight']) == (0.05, 0)

    notes = ' '.join(report.warnings + report.assumptions)
    assert 'MODEL.OUTPUT_PROJ is True, not False' in notes
    assert "LR_SCHEDULER.NAME is 'WarmupCosine', not 'StepLR'" in notes
    assert 'CHECKPOINT_PERIOD is not set, and its default of 1 means after every update' in notes
    assert 'MODEL.ENCODER_DIM is not set, and is taken to be 512' in notes


def test_a_default_that_imoe_lacks_is_refused_where_the_file_asks_for_it(bare):
    with pytest.raises(UserError, match=r'MODEL\.OUTPUT_PROJ: False is not supported'):
        translate_file(bare, ['MODEL.OUTPUT_PROJ=False'])


def test_keys_that_no_recipe_sets_are_known(bare):
    sets = [
        'DATALOADER.PIN_MEM=False',
        'SOLVER.LAYER_LR_DECAY=1.0',
        'MOE.LN_MOE=True',
        'CUDNN_BENCHMARK=True',
    ]
    assert translate_file(bare, sets).config == translate_file(bare).config
    with pytest.raises(UserError, match=r'SOLVER\.LAYER_LR_DECAY: 0.9 is not supported'):
        translate_file(bare, ['SOLVER.LAYER_LR_DECAY=0.9'])


@pytest.mark.parametrize(
    ('interpolates', 'scale', 'expected'),
    [(True, 1.0, None), (False, 1.0, False), (True, 0.5, True), (False, 0.5, None)],
)
def test_the_checkpoint_filter_decides_whether_positions_are_interpolated(
    bare, interpolates, scale, expected
):
    given = dict(CHECKPOINT_FILETER=interpolates, POSEMBED_SCALE=scale, POSEMBEDFIX=True)
    model = translate_file(bare, [f'MODEL={json.dumps(given)}']).config['model']
    assert model.get('interpolate_positions') is expected


@pytest.mark.parametrize('recipe', sorted((RECIPES / 'glue').glob('*.py')), ids=lambda path: path.stem)
def test_the_glue_recipes_decay_their_tables_and_wait_500_updates(recipe):
    config = load_config(recipe, {'model.num_layers': 1}).to_dict()
    decays = {name: settings['weight_decay'] for name, settings in settings_by_name(config).items()}
    tables = ['words.weight', 'text_positions', 'text_type', 'temporal_positions']
    assert {name for name in decays if decays[name] == 0.05} == {f'embedding.{name}' for name in tables}
    assert set(decays.values()) == {0, 0.05, 0.1}
    assert config['fp16'] == dict(init_scale=8192, growth_interval=500)
