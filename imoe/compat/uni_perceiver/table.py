"""Every key of Uni-Perceiver's configs. The misspelt ones are spelt so in the original.

The defaults are those of its ``config/defaults.py``. A key is required where the default there is an empty
placeholder.
"""

from typing import Annotated, Literal

from imoe.arguments import (
    Fraction,
    LayerCount,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    satisfies,
)
from imoe.compat.table import REQUIRED, Rule, Table, alike, assumed, mapped, no_effect, only, under
from imoe.compat.uni_perceiver.other_keys import DEAD, OF_A_TASK, OF_THE_RUN, ROUNDING, VQA

TEMPERATURES = (
    *('img_cls', 'video_cls', 'text_mlm', 'text_caption', 'caption', 'mlm', 'retrieve'),
    *('tqa_mlm', 'tqa_caption', 'tqa_retrieve', 'downstream'),
)

_MEMORY = no_effect('it only saves memory in the original')
_NOT_EVALUATED = 'the task is not evaluated'
_NO_MIXING = 'MIXUP and CUTMIX are off'
_NO_PROMPT = 'that prompt is off'
_DATASET = 'the type of the dataset'
_WIDTH = mapped(PositiveInt, 1024, 'model.hidden_size')
_BETAS = Annotated[list[Fraction], satisfies(lambda betas: len(betas) == 2, 'two numbers')]


def _named(name: str, default: str = '') -> Rule:
    return assumed(name, default, because=f'imoe has only {name}')


def _plain(what: str) -> dict[str, Rule]:
    return {
        'ACTIVATION': only('none', because=f'{what} have no activation'),
        'DROPOUT': only(0, because=f'{what} have no dropout'),
    }


# What a task reads from its own entry, or else from the top level.
_TASK = {
    **OF_A_TASK,
    **under(
        'DATASETS',
        TRAIN=mapped(str, '', f'train_data: {_DATASET}'),
        VAL=mapped(str, '', f'val_data: {_DATASET}'),
        TEST=mapped(str, '', f'val_data or test_data: {_DATASET}'),
        TASK_TYPE=mapped(str, REQUIRED, "the task's type"),
        DATASET_NAME=mapped(str, REQUIRED, 'the layout of the files', 'the class of the dataset decides'),
        TARGET_SET=mapped(list[str], [], "the task's candidates", "retrieval reads the batch's captions"),
        VERSION=mapped(Literal['v1', 'v2'], 'v1', 'dataset.files'),
    ),
    **under(
        'DATALOADER',
        alike('SEQ_PER_SAMPLE MIN_SEQ_PER_SAMPLE RANDOM_MASK ONE_STREAM CACHE_ORIGIN_IMAGE TASK_TYPE', DEAD)
        | alike('AS_NUMPY_AS_POSSIBLE CLASS_NAME_FILE CIRCULAR_CACHE_MODE PADDING_TO_MAX', DEAD)
        | alike('CACHE_MODE SAMPLER', _MEMORY)
        | alike('DO_AS_GEN SINGLE_CLASS MAX_FEAT_NUM', VQA),
        USE_WEIGHTED_SAMPLER=DEAD,
        UNIFIED_DATASET=assumed(True, False, because='the original aborts without it'),
        TRAIN_BATCH_SIZE=mapped(PositiveInt, 64, 'train_data: batch_size, for each process'),
        TEST_BATCH_SIZE=mapped(PositiveInt, 64, 'val_data: batch_size, for each process', _NOT_EVALUATED),
        NUM_WORKERS=mapped(NonNegativeInt, 4, 'num_workers', _NOT_EVALUATED),
        SAMPLING_WEIGHT=mapped(PositiveFloat, 1.0, "the task's weight", 'no tasks are drawn at random'),
        FEATS_FOLDER=mapped(str, REQUIRED, 'dataset.root'),
        ANNO_FOLDER=mapped(str, REQUIRED, 'dataset.files'),
        ANNO_FILE=mapped(str, 'annotation.json', 'dataset.files'),
        ANNO_FILENAME=mapped(str, REQUIRED, 'dataset.files'),
        USE_CEPH=mapped(bool, False, 'dataset.root'),
        S3_PATH=mapped(str, '', 'dataset.root', 'USE_CEPH is off'),
        S3_ANNO_FOLDER=mapped(str | None, None, 'dataset.files', 'USE_CEPH is off'),
        FILE_EXTENSION=mapped(str, '', 'dataset.extension'),
        DATA_PERCENTAGE=mapped(PositiveFloat, 1.0, 'dataset.fraction', 'this dataset is always read whole'),
        FRAMES_PER_CLIP=mapped(PositiveInt, 4, 'dataset.frames'),
        STRIDE=mapped(PositiveInt, 5, 'dataset.stride'),
        MULTI_VEIW=mapped(
            Literal['v0', 'v1', 'v2'], 'v0', 'dataset.views.interleave', 'no clips are dealt out'
        ),
        MULTI_VEIW_NUM=mapped(PositiveInt, 1, 'dataset.views.clips', _NOT_EVALUATED),
        TIMESFORMER_AUG=assumed(True, False, because='the original aborts without it'),
        TRANSFORM=mapped(str, '', 'dataset.transforms'),
        RANDOM_CAPTION=mapped(bool, True, 'dataset.caption_key', 'only YFCC has titles and descriptions'),
        ZIP_MODE=only(False, because='images are not read from zip archives'),
        APPEND_EOS=mapped(bool, True, 'dataset.append_eos'),
        MIXUP=mapped(NonNegativeFloat, 0.0, 'dataset.mixup.alpha'),
        CUTMIX=mapped(NonNegativeFloat, 0.0, 'dataset.mixup.cutmix_alpha'),
        MIXUP_PROB=mapped(Fraction, 0.0, 'dataset.mixup.prob', _NO_MIXING),
        MIXUP_SWITCH_PROB=mapped(Fraction, 0.0, 'dataset.mixup.switch_prob', 'it needs MIXUP and CUTMIX'),
        MIXUP_MODE=mapped(str, '', 'dataset.mixup.mode', _NO_MIXING),
        MIXUP_LABEL_SMOOTHING=mapped(Fraction, 0.0, "the task's label_smoothing", _NO_MIXING),
    ),
    **under(
        'MODEL',
        MAX_SEQ_LEN=mapped(int, 17, "the task's max_length", 'the task has no text in its input'),
        EVAL_MAX_SEQ_LEN=mapped(PositiveInt, 17, "the task's max_steps", 'the task writes no captions'),
        TEMP_NAME=mapped(str, '', "the task's temperature"),
        LABELS_NUM=no_effect('the classes are counted in the candidate file'),
    ),
    **under(
        'LOSSES',
        NAMES=mapped(list[str], REQUIRED, "the form of the task's loss", 'the task is not trained'),
        LOSS_WEIGHT=mapped(PositiveFloat | None, 1.0, "the task's loss_weight", 'the task is not trained'),
        LABELSMOOTHING=mapped(Fraction, 0.1, "the task's label_smoothing", 'no loss in NAMES reads it'),
        REDUCTION=only('mean', because='losses are means'),
        LOSS_FP32=ROUNDING,
    ),
    **under(
        'DECODE_STRATEGY',
        NAME=_named('CaptionBeamSearcherV3', 'none'),
        BEAM_SIZE=mapped(PositiveInt, 1, "the task's beam_size", 'the task writes no captions'),
        LEN_PENALTY=mapped(NonNegativeFloat, 0, "the task's length_penalty", 'the task writes no captions'),
    ),
    **under(
        'INFERENCE',
        alike('ID_KEY VALUE', no_effect('no file of predictions is written'))
        | alike('VAL_ANNFILE TEST_ANNFILE', no_effect('the answers are those of the evaluated dataset')),
        NAME=no_effect("the metrics follow from the task's type and dataset"),
        EVAL_BS=no_effect('recall counts every query, however many there are'),
        VOCAB=only('CLIP', because='the original has no other tokenizer'),
        ITER_BASED=only(True, because='the schedule counts updates, not epochs'),
        GENERATION_MODE=mapped(bool, True, 'whether evaluation writes captions', _NOT_EVALUATED),
        NUM_VIEWS=mapped(PositiveInt, 1, 'dataset.views.starts', _NOT_EVALUATED),
    ),
}

_MODEL = {
    **alike('DECODER DECODER_DIM CLS_TOKEN QUEUE_LEN MAX_LABEL_LEN VISUAL_EMBED IN_TUNING', DEAD),
    **alike('GATE_FP32 TAG_TRANSFORM_FP32 LAYER_SCALE_FP32', ROUNDING),
    'CHECKPOINT_FILETER': mapped(bool, True, 'model.interpolate_positions'),
    'META_ARCHITECTURE': _named('MultiTaskTransformerEncoder'),
    'ENCODER': _named('UnifiedBertEncoder'),
    'PREDICTOR': _named('EmbedClsAsRetrievalPredictor'),
    'WEIGHTS': mapped(str, '', 'load_from'),
    'VOCAB_SIZE': mapped(PositiveInt, 1000, 'model.vocab_size'),
    'ENCODER_DIM': _WIDTH,
    'IMG_INPUT_SIZE': mapped(PositiveInt, 224, 'model.image_size, and the transforms'),
    'PATCH_SIZE': mapped(PositiveInt, 16, 'model.patch_size'),
    'SHARE_LAYERNORM': mapped(bool, False, 'model.share_norm'),
    'OLD_CHECKPONT': only(True, because='every sequence is led by <|spe|>'),
    'MAEParamsInit': mapped(bool, False, "the model's first weights"),
    'BertParamsInit': no_effect('MAEParamsInit or WEIGHTS takes its place'),
    'POSEMBEDFIX': mapped(bool, False, 'model.learn_spatial_positions', 'MAEParamsInit is off'),
    'POSEMBED_SCALE': mapped(PositiveFloat, 1.0, 'model.position_scale', 'MAEParamsInit is off'),
    'LAYER_SCALE': mapped(bool, False, 'model.layer_scale'),
    'LAYER_SCALE_INIT': mapped(PositiveFloat, 1e-5, 'model.layer_scale', 'LAYER_SCALE is off'),
    'OUTPUT_PROJ': assumed(True, False, because='the head always has its projection'),
    'PRED_USE_NORM': only(True, because='logits are always cosines'),
    'LEARN_TEMP': mapped(bool, False, 'model.learn_temperature'),
    'PRED_TEMPERATURE': mapped(PositiveFloat, 1.0, 'model.temperature'),
    'FEATURE_GATHER': mapped(
        bool, False, "the task's gather", "it needs a retrieval task alone, or forced under STRATEGY 'turn'"
    ),
    'FEATURE_GATHER_FORCE': mapped(
        bool, False, "the task's gather", "it needs retrieval and STRATEGY 'turn'"
    ),
    'MODEL_EMA': mapped(bool, False, 'custom_hooks: EMAHook'),
    'MODEL_EMA_DECAY': mapped(Fraction, 0.9999, "EMAHook's decay", 'MODEL_EMA is off'),
    'PROMPT': mapped(bool, False, 'model.prompts, optimizer.trainable'),
    'PROMPT_PARAM': mapped(list[str], [], 'optimizer.trainable', 'PROMPT is off'),
    'FC_PROMPT': mapped(bool, False, 'model.prompts.fc'),
    'FC_PROMPT_OUT': mapped(int, -1, 'model.prompts.fc', _NO_PROMPT),
    **under(
        'TOKEN_EMBED',
        _plain('embeddings'),
        NAME=_named('TokenBaseEmbedding'),
        DIM=_WIDTH,
        USE_NORM=assumed(True, False, because='embeddings are always normalised'),
        POSITION=_named('NNEmbeddingEncoding', 'none'),
        POSITION_MAX_LEN=mapped(PositiveInt, 5000, 'model.max_text_length'),
        TYPE_VOCAB_SIZE=assumed(2, 0, because='text always has its type vector'),
    ),
    **under(
        'VIDEO_EMBED',
        _plain('embeddings') | alike('PATCH_SIZE_S USE_VISUAL_TOKENIZER USE_VISUAL_POS', DEAD),
        POSITION=DEAD,
        MAX_LENGTH=DEAD,
        NAME=_named('VideoBaseEmbedding'),
        IN_DIM=mapped(PositiveInt, 2048, 'the three channels of a patch'),
        OUT_DIM=_WIDTH,
        USE_NORM=assumed(True, False, because='embeddings are always normalised'),
        TYPE_SIZE=assumed(1, 0, because='patches have one type'),
        PATCH_SIZE_T=assumed(1, 8, because='a patch lies in one frame'),
        DIVIDE_ST_POS=assumed(True, False, because='frames and patches have a position table each'),
        MAX_FRAMES=mapped(PositiveInt, 8, 'model.max_frames'),
        POS_RANDOM=mapped(bool, True, 'model.random_time_offset'),
        ADD_TYPE_EMBED=mapped(bool, False, 'model.visual_type'),
    ),
    **under(
        'BERT',
        alike('NORMALIZE_DECISION INTERMEDIATE_DROP FFN_DROPOUT_PROB ATTENTION_PROBS_DROPOUT_PROB', DEAD),
        NUM_GENERATION_LAYERS=DEAD,
        SCALE_MULTI_BEFORE=ROUNDING,
        UNIFY_QKV=only(True, because='the original aborts without it'),
        HIDDEN_SIZE=mapped(PositiveInt, 512, 'model.hidden_size'),
        NUM_HIDDEN_LAYERS=mapped(LayerCount, 12, 'model.num_layers'),
        NUM_ATTENTION_HEADS=mapped(PositiveInt, 8, 'model.num_heads'),
        INTERMEDIATE_SIZE=mapped(PositiveInt, 2048, 'model.ffn_hidden_size'),
        HIDDEN_ACT=_named('gelu', 'gelu'),
        HIDDEN_DROPOUT_PROB=mapped(Fraction, 0.1, 'model.dropout'),
        DROP_PATH_PROB=mapped(Fraction, 0.0, 'model.drop_path'),
        DROP_PATH_PROB_FIXED=mapped(bool, False, 'model.drop_path_rises', 'DROP_PATH_PROB is 0'),
    ),
    **under(
        'PROMPT_EMBED',
        _plain('prompts') | alike('WITH_POS', DEAD),
        NAME=assumed('PrefixPromptEmbedding', 'none', because='imoe has no other prompts'),
        ELU_ALPHA=no_effect('prompts have no activation'),
        USE_NORM=only(False, because='prompts have no norm'),
        INPUT_PROMPT=mapped(bool, False, 'model.prompts.inputs', 'PROMPT is off'),
        PROMPT_LENGTH=mapped(NonNegativeInt, 10, 'model.prompts.inputs', _NO_PROMPT),
        TARGET_PROMPT=mapped(bool, False, 'model.prompts.targets', 'PROMPT is off'),
        TARGET_PROMPT_LENGTH=mapped(NonNegativeInt, 10, 'model.prompts.targets', _NO_PROMPT),
        LABLE_PROMPT=mapped(bool, False, 'model.prompts.labels', 'TARGET_PROMPT is off'),
        LABEL_SIZE=mapped(NonNegativeInt, 0, 'model.prompts.labels', _NO_PROMPT),
        DEEP_PROMPT=mapped(bool, False, 'model.prompts.deep'),
        INPUT_DEEP_PROMPT_LENGTH=mapped(NonNegativeInt, 10, 'model.prompts.deep', _NO_PROMPT),
        SHARE_DEEP_PROMPT=mapped(bool, False, 'model.prompts.deep_targets', _NO_PROMPT),
        TARGET_DEEP_PROMPT=mapped(
            bool, False, 'model.prompts.deep_targets', 'targets have none of their own'
        ),
        TARGET_DEEP_PROMPT_LENGTH=mapped(NonNegativeInt, 10, 'model.prompts.deep_targets', _NO_PROMPT),
    ),
}

_MOE = {
    **alike('CAPACITY_FACTOR EVAL_MIN_CAPACITY MIN_CAPACITY BATCH_PRIO USE_TUTEL EP_WORLD_SIZE', DEAD),
    **alike('MOE_PARAM_GROUP SA_LINEAR_OUT_MOE', DEAD),
    'MOE': mapped(bool, False, 'model.moe'),
    'MOE_TYPE': only('attribute', because='the original has no other; model.moe.condition has more'),
    'TAG_Transform': assumed(True, False, because='the original crashes without it'),
    'TAG_Transform_ACT': only(False, because='gates have no activation'),
    'ATTRIBUTE_LENGTH': only(8, because='there are eight attributes'),
    'NUM_EXPERTS': mapped(PositiveInt, 1, 'model.moe.num_experts'),
    'TOP_K': mapped(PositiveInt, 1, 'model.moe.top_k'),
    'NOISY_GATE_POLICY': mapped(str | None, 'RSample', 'model.moe.noise'),
    'NOISE_STD': mapped(NonNegativeFloat, 1.0, 'model.moe.noise_scale', 'that noise has no scale'),
    'MOE_EXPERT_TYPE': mapped(str, 'FFN', 'model.moe.branches'),
    'MOE_EXPERT_LOCATION': mapped(Literal['odd', 'four', 'all', 'none'], 'odd', 'model.moe.layers'),
    'MOE_LAYER_START_IDX': mapped(int, -1, 'model.moe.layers'),
    'MOE_LAYER_END_IDX': mapped(int, 999, 'model.moe.layers'),
    'FFN_SHARE_GATE_DECISION': mapped(bool, False, 'model.moe.share_gate', 'only attention has experts'),
}

_GROUPS = 'optimizer.paramwise_cfg'
_SOLVER = {
    **alike('TORCH_OPTIMIZER PARAMS_SEPERATE MOMENTUM DAMPENING NESTEROV GRAD_CLIP_TYPE', DEAD),
    **alike('FORCE_SOFTMAX_FP16 FORCE_LN_FP16 FORCE_NORM_FP16 FORCE_EMBED_FP16 FORCE_WG_RECAST', ROUNDING),
    'FORCE_EXPERT_ADDING_FP16': ROUNDING,
    'NAME': mapped(str, 'Adam', 'optimizer.type: LAMB, or AdamW for any other name'),
    'MAX_ITER': mapped(PositiveInt, 10000, 'total_iters'),
    'BASE_LR': mapped(PositiveFloat, 5e-4, 'optimizer.lr'),
    'BETAS': mapped(_BETAS, [0.9, 0.999], 'optimizer.betas'),
    'EPS': mapped(NonNegativeFloat, 1e-8, 'optimizer.eps'),
    'WEIGHT_DECAY': mapped(NonNegativeFloat, 0.0, 'optimizer.weight_decay'),
    **alike('WEIGHT_DECAY_NORM WEIGHT_DECAY_BIAS', mapped(NonNegativeFloat, 0.0, _GROUPS)),
    'WEIGHT_DECAY_EMBEDDING': mapped(NonNegativeFloat, 0.05, _GROUPS),
    'WEIGHT_DECAY_WG': mapped(NonNegativeFloat, 0.0, _GROUPS, 'the model has no gates'),
    'WG_LR_FACTOR': mapped(NonNegativeFloat, 1.0, _GROUPS, 'the model has no gates'),
    'BIAS_LR_FACTOR': mapped(NonNegativeFloat, 1.0, _GROUPS),
    'GRAD_CLIP': mapped(float, 0.1, 'optimizer_config.grad_clip'),
    'ACCUM_ITER': mapped(NonNegativeInt, 0, 'gradient_accumulation_steps'),
    'AMP_FP16': mapped(bool, False, 'fp16'),
    'LOSS_SCALE_WINDOW': mapped(PositiveInt, 500, 'fp16.growth_interval', 'AMP_FP16 is off'),
    'MIN_LOSS_SCLE': no_effect('the loss scale always grows after LOSS_SCALE_WINDOW good updates'),
    'APEX_FP16': only(False, because="imoe does not use Apex; AMP_FP16 gives torch's mixed precision"),
    'APEX_OPT_LEVEL': no_effect('specific to Apex'),
    'WRITE_PERIOD': mapped(PositiveInt, 20, 'log_config.period'),
    'EVAL_PERIOD': mapped(NonNegativeInt, 1, 'eval_iter_period', 'no task is evaluated'),
    'CHECKPOINT_PERIOD': mapped(PositiveInt, 1, 'checkpoint_config.iter_period'),
    'CHECKPOINT_MAX_SAVE': mapped(PositiveInt, 1000, 'checkpoint_config.max_num_checkpoints'),
    'CHECKPOINT_MAP': no_effect('it only switches CHECKPOINT_MAPPING on'),
    'CHECKPOINT_MAPPING': only([], because='tensors are not renamed on loading'),
}

# What only the top level decides.
_RUN = {
    **OF_THE_RUN,
    **under('MODEL', _MODEL),
    **under('MOE', _MOE),
    **under('SOLVER', _SOLVER),
    **under(
        'LR_SCHEDULER',
        NAME=_named('WarmupCosine', 'StepLR'),
        WARMUP=mapped(NonNegativeInt, 1000, 'lr_config.num_warmup_steps'),
        MIN_LR=mapped(NonNegativeFloat, 1e-6, 'lr_config.min_lr'),
    ),
    **under('SCHEDULED_SAMPLING', alike('START_EPOCH INC_EVERY_EPOCH INC_PROB MAX_PROB', DEAD)),
    'ENGINE.NAME': _named('UnifiedTrainer'),
    'DATALOADER.STRATEGY': mapped(
        Literal['', 'turn', 'uniform', 'uniformv2'], '', 'train_data.sampling', 'only one task is trained'
    ),
    'find_unused_parameters': mapped(bool, True, 'find_unused_parameters'),
    'OUTPUT_DIR': mapped(str, './output', 'work_dir'),
    'SEED': mapped(int, -1, 'seed'),
}

TABLE: Table = {
    **_TASK,
    **_RUN,
    **under('TASKS.*', dict.fromkeys(_RUN, no_effect('it is read from the top level only'))),
    **under('TASKS.*', _TASK, NAME=mapped(str, REQUIRED, "the task's name")),
    **under(
        'SHARED_TARGETS.*',
        {
            'SHARED_TARGETS_CFG.FILE_PATH': mapped(
                str, REQUIRED, 'dataset.class_names, or the words of a cloze'
            ),
            'SHARED_TARGETS_CFG.DISTRIBUTED': mapped(
                bool, False, "the task's split_targets", 'each process encodes the whole set, if it needs it'
            ),
        },
        NAME=mapped(str, REQUIRED, 'which tasks use these candidates'),
    ),
}
