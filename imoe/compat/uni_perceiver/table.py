"""Every key of Uni-Perceiver's configs. The misspelt ones are spelt so in the original.

The defaults are those of its ``config/defaults.py``. A key is required where the default there is an empty
placeholder.
"""

from typing import Annotated, Any, Literal

from imoe.arguments import (
    Fraction,
    LayerCount,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    satisfies,
)
from imoe.compat.table import REQUIRED, Rule, Table, alike, assumed, copied, mapped, no_effect, only, under

TEMPERATURES = (
    *('img_cls', 'video_cls', 'text_mlm', 'text_caption', 'caption', 'mlm', 'retrieve'),
    *('tqa_mlm', 'tqa_caption', 'tqa_retrieve', 'downstream'),
)

_DEAD = no_effect('the original never uses it')
_ROUNDING = no_effect('it changes only rounding')
_VQA = no_effect('only VQA reads it')
_SPEED = no_effect('it only tunes the speed of the original')
_LOG = no_effect("it only adds to the original's log")
_INACTIVE = no_effect('only a part of the original that this file does not choose reads it')
_MEMORY = no_effect('it only saves memory in the original')
_NOT_EVALUATED = 'the task is not evaluated'
_NO_MIXING = 'MIXUP and CUTMIX are off'
_NO_PROMPT = 'that prompt is off'
_DATASET = 'the type of the dataset'
_WIDTH = mapped(PositiveInt, 1024, 'model.hidden_size')
_BETAS = Annotated[list[Fraction], satisfies(lambda betas: len(betas) == 2, 'two numbers')]
_NO_ACTIVATION_OR_DROPOUT = dict(ACTIVATION=only('none'), DROPOUT=only(0))
_EMBEDDING = dict(
    _NO_ACTIVATION_OR_DROPOUT,
    ELU_ALPHA=no_effect('embeddings have no activation'),
    USE_NORM=assumed(True, False, because='embeddings are always normalised'),
)


def _at_default(**defaults: Any) -> dict[str, Rule]:
    return {name: only(value) for name, value in defaults.items()}


# What a task reads from its own entry, or else from the top level.
_TASK = {
    **under(
        'DATASETS',
        alike('TRAIN_BATCH_SIZE TEST_BATCH_SIZE', _DEAD),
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
        alike('SEQ_PER_SAMPLE MIN_SEQ_PER_SAMPLE RANDOM_MASK ONE_STREAM CACHE_ORIGIN_IMAGE TASK_TYPE', _DEAD),
        alike('AS_NUMPY_AS_POSSIBLE CLASS_NAME_FILE CIRCULAR_CACHE_MODE PADDING_TO_MAX', _DEAD),
        alike('CACHE_MODE SAMPLER', _MEMORY),
        alike('DO_AS_GEN SINGLE_CLASS MAX_FEAT_NUM', _VQA),
        alike('LOCAL_PREFIX VISUAL_FEAT NEGATIVE_SIZE INF_BATCH_SIZE DO_AS_RETRIEVAL SYNC_TASK', _DEAD),
        alike('TURN_LOG NUM_GTS USE_SEG_ID MINI_BATCHES USE_WEIGHTED_SAMPLER', _DEAD),
        alike('USE_GLOBAL_V VQA_INPUT SMALL_VAL BLOCK_VQ TWO_EOT', _VQA),
        alike('RELATION_FILE GV_FEAT_FILE ATTRIBUTE_FILE', _INACTIVE),
        alike('PIN_MEM PREFETCH_FACTOR', _SPEED),
        _at_default(FAKE_DATA=False, DATA_K_SAMPLE=-1, LOAD_INLABEL=True),
        TCS_CONF_PATH=no_effect("fsspec's settings give the endpoint"),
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
        NUM_CLASSES=_DEAD,
        LABELS_NUM=no_effect('the classes are counted in the candidate file'),
    ),
    **under(
        'LOSSES',
        alike('MARGIN MAX_VIOLATION', _DEAD),
        NAMES=mapped(list[str], REQUIRED, "the form of the task's loss", 'the task is not trained'),
        LOSS_WEIGHT=mapped(PositiveFloat | None, 1.0, "the task's loss_weight", 'the task is not trained'),
        LABELSMOOTHING=mapped(Fraction, 0.1, "the task's label_smoothing", 'no loss in NAMES reads it'),
        REDUCTION=only('mean', because='losses are means'),
        LOSS_FP32=_ROUNDING,
    ),
    **under(
        'DECODE_STRATEGY',
        NAME=assumed('CaptionBeamSearcherV3', 'none'),
        BEAM_SIZE=mapped(PositiveInt, 1, "the task's beam_size", 'the task writes no captions'),
        LEN_PENALTY=mapped(NonNegativeFloat, 0, "the task's length_penalty", 'the task writes no captions'),
    ),
    **under(
        'INFERENCE',
        alike('ID_KEY VALUE', no_effect('no file of predictions is written')),
        alike('VAL_ANNFILE TEST_ANNFILE', no_effect('the answers are those of the evaluated dataset')),
        _at_default(VAL_EVAL_START=-1, TEST_EVAL_START=-1),
        NAME=no_effect("the metrics follow from the task's type and dataset"),
        EVAL_BS=no_effect('recall counts every query, however many there are'),
        VOCAB=only('CLIP', because='the original has no other tokenizer'),
        ITER_BASED=only(True, because='the schedule counts updates, not epochs'),
        GENERATION_MODE=mapped(bool, True, 'whether evaluation writes captions', _NOT_EVALUATED),
        NUM_VIEWS=mapped(PositiveInt, 1, 'dataset.views.starts', _NOT_EVALUATED),
    ),
}

_MODEL = {
    **under(
        'BERT',
        alike('NORMALIZE_DECISION INTERMEDIATE_DROP FFN_DROPOUT_PROB ATTENTION_PROBS_DROPOUT_PROB', _DEAD),
        alike('V_TARGET_SIZE LAYER_DROP V_NUM_HIDDEN_LAYERS V_LAYER_DROP NUM_UNDERSTANDING_LAYERS', _DEAD),
        alike('U_LAYER_DROP G_LAYER_DROP NORMALIZE_BEFORE NUM_GENERATION_LAYERS', _DEAD),
        _at_default(SKIP_TARGET_ENCODE=False, QKV_BIAS=True),
        SCALE_MULTI_BEFORE=_ROUNDING,
        UNIFY_QKV=only(True, because='the original aborts without it'),
        HIDDEN_SIZE=copied(PositiveInt, 512, 'model.hidden_size'),
        NUM_HIDDEN_LAYERS=copied(LayerCount, 12, 'model.num_layers'),
        NUM_ATTENTION_HEADS=copied(PositiveInt, 8, 'model.num_heads'),
        INTERMEDIATE_SIZE=copied(PositiveInt, 2048, 'model.ffn_hidden_size'),
        HIDDEN_ACT=assumed('gelu', 'gelu'),
        HIDDEN_DROPOUT_PROB=copied(Fraction, 0.1, 'model.dropout', omit=0),
        DROP_PATH_PROB=copied(Fraction, 0.0, 'model.drop_path', omit=0),
        DROP_PATH_PROB_FIXED=mapped(bool, False, 'model.drop_path_rises', 'DROP_PATH_PROB is 0'),
    ),
    **alike(
        'BLOCK_IMAGENET FAKE_PAD_TO_MAX SHARE_CLS_NAME_QUERY_EMBED ITM_NEG_PROB BACKBONE TWO_LOSS', _DEAD
    ),
    **alike('CENTRAL_FRAME_INIT SHARE_MODULES FC_BIAS GEN_MASK SKIP_WORD_EMB PRETRAIN SharePredictor', _DEAD),
    **alike('FIX_PRETRAIN_PARAM USE_ORIGINAL_CODER BW_EMBED_SPE WORD_SEPERATE TEXT_VISUAL_SEPARATE', _DEAD),
    **alike('MASK_RAND MASK_RATIO MIXUP_ALIGN LAYER_TOKEN_MASK LAYER_MASK_IDX LAYER_MASK_RATIO', _DEAD),
    **alike('TOKEN_EMBED_COPY TOKEN_EMBED_VALID_END VIDEO_TOKENIZER', _DEAD),
    **alike('PRED_DROPOUT V_PREDICTOR USE_PREDICTOR_BIAS SHARE_PREDICTOR_HIDDEN TRANSFORM', _INACTIVE),
    **alike('PRETRAINING TimmParamsInitSTD TimmParamsINIT_EMBEDDING_STD PROMPT_EMBED.DIM', _INACTIVE),
    **_at_default(SwitchParamsInit=False, TimmParamsInit=False, MOCOv3ParamsInit=False, POS_BEFORE=True),
    **_at_default(FC_PROMPT_WEIGHTS='learn', FC_PROMPT_INDEX=-1, BW_WORD_ALONE=False, BW_OWD_EMBED=False),
    **_at_default(CHECKPOINT_FILETER_VIDEO=True, UniformTokenEmbed=False),
    'DEVICE': no_effect('a GPU is used if there is one, unless model_device says otherwise'),
    'MODEL_EMA_FORCE_CPU': _SPEED,
    **alike('DECODER DECODER_DIM CLS_TOKEN QUEUE_LEN MAX_LABEL_LEN VISUAL_EMBED IN_TUNING', _DEAD),
    **alike('LN_FP32 GATE_FP32 TAG_TRANSFORM_FP32 LAYER_SCALE_FP32', _ROUNDING),
    'CHECKPOINT_FILETER': mapped(bool, True, 'model.interpolate_positions'),
    'META_ARCHITECTURE': assumed('MultiTaskTransformerEncoder'),
    'ENCODER': assumed('UnifiedBertEncoder'),
    'PREDICTOR': assumed('EmbedClsAsRetrievalPredictor'),
    'WEIGHTS': mapped(str, '', 'load_from'),
    'VOCAB_SIZE': copied(PositiveInt, 1000, 'model.vocab_size'),
    'ENCODER_DIM': _WIDTH,
    'IMG_INPUT_SIZE': copied(PositiveInt, 224, 'model.image_size', omit=224),
    'PATCH_SIZE': copied(PositiveInt, 16, 'model.patch_size', omit=16),
    'SHARE_LAYERNORM': copied(bool, False, 'model.share_norm', omit=True),
    'OLD_CHECKPONT': only(True, because='every sequence is led by <|spe|>'),
    'MAEParamsInit': mapped(bool, False, "the model's first weights"),
    'BertParamsInit': no_effect('MAEParamsInit or WEIGHTS takes its place'),
    'POSEMBEDFIX': mapped(bool, False, 'model.learn_spatial_positions', 'MAEParamsInit is off'),
    'POSEMBED_SCALE': mapped(PositiveFloat, 1.0, 'model.position_scale', 'MAEParamsInit is off'),
    'LAYER_SCALE': mapped(bool, False, 'model.layer_scale'),
    'LAYER_SCALE_INIT': mapped(PositiveFloat, 1e-5, 'model.layer_scale', 'LAYER_SCALE is off'),
    'OUTPUT_PROJ': assumed(True, False, because='the head always has its projection'),
    'PRED_USE_NORM': only(True, because='logits are always cosines'),
    'LEARN_TEMP': copied(bool, False, 'model.learn_temperature', omit=True),
    'PRED_TEMPERATURE': copied(PositiveFloat, 1.0, 'model.temperature', omit=0.07),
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
        _EMBEDDING,
        _at_default(TYPE_SEG_SIZE=0),
        NAME=assumed('TokenBaseEmbedding'),
        DIM=_WIDTH,
        POSITION=assumed('NNEmbeddingEncoding', 'none'),
        POSITION_MAX_LEN=copied(PositiveInt, 5000, 'model.max_text_length', omit=512),
        TYPE_VOCAB_SIZE=assumed(2, 0, because='text always has its type vector'),
    ),
    **under(
        'VIDEO_EMBED',
        _EMBEDDING,
        alike('PATCH_SIZE_S USE_VISUAL_TOKENIZER USE_VISUAL_POS POSITION MAX_LENGTH', _DEAD),
        NAME=assumed('VideoBaseEmbedding'),
        IN_DIM=mapped(PositiveInt, 2048, 'the three channels of a patch'),
        OUT_DIM=_WIDTH,
        TYPE_SIZE=assumed(1, 0, because='patches have one type'),
        PATCH_SIZE_T=assumed(1, 8, because='a patch lies in one frame'),
        DIVIDE_ST_POS=assumed(True, False, because='frames and patches have a position table each'),
        MAX_FRAMES=copied(PositiveInt, 8, 'model.max_frames', omit=8),
        POS_RANDOM=copied(bool, True, 'model.random_time_offset', omit=False),
        ADD_TYPE_EMBED=copied(bool, False, 'model.visual_type', omit=False),
    ),
    **under(
        'PROMPT_EMBED',
        _NO_ACTIVATION_OR_DROPOUT,
        WITH_POS=_DEAD,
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
    **alike('KV_SHARED TASK_MOE CUSTOM_MOE GATE_SOURCE LAUX_CONFIG LAUX_ONEHOT LAUX_TYPE WORD_LAUX', _DEAD),
    **alike('ATTENTION_OUT WORD_EXPERT_REGULARIZER LN_MOE FFN_SA_SHARE_GATE FFN_MOE_SEPARATE', _DEAD),
    **_at_default(USE_RTS=True, GATE_TYPE='deepspeed'),
    **alike('CAPACITY_FACTOR EVAL_MIN_CAPACITY MIN_CAPACITY BATCH_PRIO USE_TUTEL EP_WORLD_SIZE', _DEAD),
    **alike('MERGE_EXPERTS TAG_Transform_ALONE MOE_PARAM_GROUP SA_LINEAR_OUT_MOE', _DEAD),
    'MOE': mapped(bool, False, 'model.moe'),
    'MOE_TYPE': only('attribute', because='the original has no other; model.moe.condition has more'),
    'TAG_Transform': assumed(True, False, because='the original crashes without it'),
    'TAG_Transform_ACT': only(False, because='gates have no activation'),
    'ATTRIBUTE_LENGTH': only(8, because='there are eight attributes'),
    'NUM_EXPERTS': copied(PositiveInt, 1, 'model.moe.num_experts'),
    'TOP_K': copied(PositiveInt, 1, 'model.moe.top_k'),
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
    **alike('DEEPSPEED PARAMS_GROUP LR_DECAY INITIAL_ACCUMULATOR_VALUE ALPHA CENTERED ZEROSTAGE FP16', _DEAD),
    **alike('GradHistogramPeriod COMPUTE_MOE_DECISION LOG_GRAD LOG_GRAD_ITER FLOPS_PROFILER', _DEAD),
    **alike('BALANCE_LOSSESS BALANCE_LOSSESS_WEIGHT CONSISTENCE_LOSSESS DIVEGENCE_LOSSESS', _DEAD),
    **alike('IMPORTANCE_LOSS CROSS_LOSS AUGLOSS_ENDITER', _DEAD),
    **alike('EPOCH AMSGRAD NORM_TYPE APEX_MASTER_WEIGHTS AUGLOSS_START AUGLOSS_INTERVAL', _INACTIVE),
    **alike('GradHistogram GRAD_PRINT', _LOG),
    **alike('FUSED_LAYERNORM FORCE_TEMP_FP16 FORCE_EXPERT_ADDING_FP16', _ROUNDING),
    **_at_default(LAYER_LR_DECAY=1.0, WEIGHT_DECAY_NORMBIAS_WEIGHT=True, OUTPUTPROJ_NOWD=False, BF16=False),
    **_at_default(RESUME_OPTIMIZER=False, RESUME_TAU=True, CHECKPOINT_CEPH_SAVE=False),
    **_at_default(WORD_BALANCE_LOSSESS=False, AUGLOSS=False),
    **alike('TORCH_OPTIMIZER PARAMS_SEPERATE MOMENTUM DAMPENING NESTEROV GRAD_CLIP_TYPE', _DEAD),
    **alike('FORCE_SOFTMAX_FP16 FORCE_LN_FP16 FORCE_NORM_FP16 FORCE_EMBED_FP16 FORCE_WG_RECAST', _ROUNDING),
    'NAME': mapped(str, 'Adam', 'optimizer.type: LAMB, or AdamW for any other name'),
    'MAX_ITER': copied(PositiveInt, 10000, 'total_iters'),
    'BASE_LR': copied(PositiveFloat, 5e-4, 'optimizer.lr'),
    'BETAS': copied(_BETAS, [0.9, 0.999], 'optimizer.betas', omit=[0.9, 0.999]),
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
    'LOSS_SCALE_WINDOW': copied(PositiveInt, 500, 'fp16.growth_interval', 'AMP_FP16 is off', omit=2000),
    'MIN_LOSS_SCLE': no_effect('the loss scale always grows after LOSS_SCALE_WINDOW good updates'),
    'APEX_FP16': only(False, because="imoe does not use Apex; AMP_FP16 gives torch's mixed precision"),
    'APEX_OPT_LEVEL': no_effect('specific to Apex'),
    'WRITE_PERIOD': copied(PositiveInt, 20, 'log_config.period', omit=50),
    'EVAL_PERIOD': mapped(NonNegativeInt, 1, 'eval_iter_period', 'no task is evaluated'),
    'CHECKPOINT_PERIOD': copied(PositiveInt, 1, 'checkpoint_config.iter_period'),
    'CHECKPOINT_MAX_SAVE': copied(PositiveInt, 1000, 'checkpoint_config.max_num_checkpoints'),
    'CHECKPOINT_MAP': no_effect('it only switches CHECKPOINT_MAPPING on'),
    'CHECKPOINT_MAPPING': only([], because='tensors are not renamed on loading'),
}

# What only the top level decides.
_RUN = {
    **under('MODEL', _MODEL),
    **under('MOE', _MOE),
    **under('SOLVER', _SOLVER),
    **under(
        'LR_SCHEDULER',
        alike('STEP_SIZE MODEL_SIZE FACTOR WARMUPTYPE MILESTONES', _DEAD),
        alike('GAMMA STEPS WARMUP_FACTOR WARMUP_METHOD', _INACTIVE),
        NAME=assumed('WarmupCosine', 'StepLR'),
        WARMUP=copied(NonNegativeInt, 1000, 'lr_config.num_warmup_steps'),
        MIN_LR=copied(NonNegativeFloat, 1e-6, 'lr_config.min_lr', omit=0),
    ),
    **under('SCHEDULED_SAMPLING', alike('START_EPOCH INC_EVERY_EPOCH INC_PROB MAX_PROB', _DEAD)),
    **under('ENGINE', alike('MIXUP CUTMIX MIXUP_PROB MIXUP_SWITCH_PROB MIXUP_MODE', _DEAD)),
    'ENGINE.MIXUP_LABEL_SMOOTHING': _DEAD,
    **alike('NAME SHARED_TARGETS_CFG', no_effect('it counts only in an entry of TASKS or SHARED_TARGETS')),
    **_at_default(VERSION=1, ENCODERS=[]),
    'SCORER': _DEAD,
    'CUDNN_BENCHMARK': _SPEED,
    'ENGINE.NAME': assumed('UnifiedTrainer'),
    'DATALOADER.STRATEGY': mapped(
        Literal['', 'turn', 'uniform', 'uniformv2'], '', 'train_data.sampling', 'only one task is trained'
    ),
    'find_unused_parameters': copied(bool, True, 'find_unused_parameters', omit=False),
    'OUTPUT_DIR': mapped(str, './output', 'work_dir'),
    'SEED': mapped(int, -1, 'seed'),
}

TABLE: Table = {
    **_TASK,
    **_RUN,
    **under('TASKS.*', dict.fromkeys(_RUN, no_effect('it is read from the top level only'))),
    **under('TASKS.*', _TASK, NAME=mapped(str, REQUIRED, "the task's name")),
    'SHARED_TARGETS.*.NAME': mapped(str, REQUIRED, 'which tasks use these candidates'),
    **under(
        'SHARED_TARGETS.*.SHARED_TARGETS_CFG',
        FILE_PATH=mapped(str, REQUIRED, 'dataset.class_names, or the words of a cloze'),
        DISTRIBUTED=mapped(bool, False, "the task's split_targets", 'each process encodes the whole set'),
    ),
}
