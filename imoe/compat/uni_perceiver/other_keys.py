"""The keys of the original's ``config/defaults.py`` that none of its recipes sets."""

from typing import Any

from imoe.compat.table import Rule, alike, no_effect, only, under

DEAD = no_effect('the original never uses it')
ROUNDING = no_effect('it changes only rounding')
VQA = no_effect('only VQA reads it')
_SPEED = no_effect('it only tunes the speed of the original')
_LOG = no_effect("it only adds to the original's log")
_ELSEWHERE = no_effect('only a part of the original that this file does not choose reads it')


def _at_default(**defaults: Any) -> dict[str, Rule]:
    return {name: only(value, because=f'imoe has only {value!r}') for name, value in defaults.items()}


OF_A_TASK = {
    **under('DATASETS', alike('TRAIN_BATCH_SIZE TEST_BATCH_SIZE', DEAD)),
    **under(
        'DATALOADER',
        alike('LOCAL_PREFIX VISUAL_FEAT NEGATIVE_SIZE INF_BATCH_SIZE DO_AS_RETRIEVAL SYNC_TASK', DEAD)
        | alike('TURN_LOG NUM_GTS USE_SEG_ID MINI_BATCHES', DEAD)
        | alike('USE_GLOBAL_V VQA_INPUT SMALL_VAL BLOCK_VQ TWO_EOT', VQA)
        | alike('RELATION_FILE GV_FEAT_FILE ATTRIBUTE_FILE', _ELSEWHERE)
        | alike('PIN_MEM PREFETCH_FACTOR', _SPEED)
        | _at_default(FAKE_DATA=False, DATA_K_SAMPLE=-1, LOAD_INLABEL=True),
        TCS_CONF_PATH=no_effect("fsspec's settings give the endpoint"),
    ),
    **under('LOSSES', alike('MARGIN MAX_VIOLATION', DEAD)),
    **under('INFERENCE', _at_default(VAL_EVAL_START=-1, TEST_EVAL_START=-1)),
    'MODEL.NUM_CLASSES': DEAD,
}

_MODEL = {
    **alike('BLOCK_IMAGENET FAKE_PAD_TO_MAX SHARE_CLS_NAME_QUERY_EMBED ITM_NEG_PROB BACKBONE TWO_LOSS', DEAD),
    **alike('CENTRAL_FRAME_INIT SHARE_MODULES FC_BIAS GEN_MASK SKIP_WORD_EMB PRETRAIN SharePredictor', DEAD),
    **alike('FIX_PRETRAIN_PARAM USE_ORIGINAL_CODER BW_EMBED_SPE WORD_SEPERATE TEXT_VISUAL_SEPARATE', DEAD),
    **alike('MASK_RAND MASK_RATIO MIXUP_ALIGN LAYER_TOKEN_MASK LAYER_MASK_IDX LAYER_MASK_RATIO', DEAD),
    **alike('TOKEN_EMBED_COPY TOKEN_EMBED_VALID_END VIDEO_TOKENIZER', DEAD),
    **alike('PRED_DROPOUT V_PREDICTOR USE_PREDICTOR_BIAS SHARE_PREDICTOR_HIDDEN TRANSFORM', _ELSEWHERE),
    **alike('PRETRAINING TimmParamsInitSTD TimmParamsINIT_EMBEDDING_STD PROMPT_EMBED.DIM', _ELSEWHERE),
    **alike('TOKEN_EMBED.ELU_ALPHA VIDEO_EMBED.ELU_ALPHA', no_effect('embeddings have no activation')),
    **_at_default(SwitchParamsInit=False, TimmParamsInit=False, MOCOv3ParamsInit=False, POS_BEFORE=True),
    **_at_default(FC_PROMPT_WEIGHTS='learn', FC_PROMPT_INDEX=-1, BW_WORD_ALONE=False, BW_OWD_EMBED=False),
    **_at_default(CHECKPOINT_FILETER_VIDEO=True, UniformTokenEmbed=False),
    **under('TOKEN_EMBED', _at_default(TYPE_SEG_SIZE=0)),
    **under(
        'BERT',
        alike('V_TARGET_SIZE LAYER_DROP V_NUM_HIDDEN_LAYERS V_LAYER_DROP NUM_UNDERSTANDING_LAYERS', DEAD)
        | alike('U_LAYER_DROP G_LAYER_DROP NORMALIZE_BEFORE', DEAD)
        | _at_default(SKIP_TARGET_ENCODE=False, QKV_BIAS=True),
    ),
    'DEVICE': no_effect('a GPU is used if there is one, unless model_device says otherwise'),
    'LN_FP32': ROUNDING,
    'MODEL_EMA_FORCE_CPU': _SPEED,
}

_SOLVER = {
    **alike('DEEPSPEED PARAMS_GROUP LR_DECAY INITIAL_ACCUMULATOR_VALUE ALPHA CENTERED ZEROSTAGE FP16', DEAD),
    **alike('GradHistogramPeriod COMPUTE_MOE_DECISION LOG_GRAD LOG_GRAD_ITER FLOPS_PROFILER', DEAD),
    **alike('BALANCE_LOSSESS BALANCE_LOSSESS_WEIGHT CONSISTENCE_LOSSESS DIVEGENCE_LOSSESS', DEAD),
    **alike('IMPORTANCE_LOSS CROSS_LOSS AUGLOSS_ENDITER', DEAD),
    **alike('EPOCH AMSGRAD NORM_TYPE APEX_MASTER_WEIGHTS AUGLOSS_START AUGLOSS_INTERVAL', _ELSEWHERE),
    **alike('GradHistogram GRAD_PRINT', _LOG),
    **alike('FUSED_LAYERNORM FORCE_TEMP_FP16', ROUNDING),
    **_at_default(LAYER_LR_DECAY=1.0, WEIGHT_DECAY_NORMBIAS_WEIGHT=True, OUTPUTPROJ_NOWD=False, BF16=False),
    **_at_default(RESUME_OPTIMIZER=False, RESUME_TAU=True, CHECKPOINT_CEPH_SAVE=False),
    **_at_default(WORD_BALANCE_LOSSESS=False, AUGLOSS=False),
}

_MOE = {
    **alike('KV_SHARED TASK_MOE CUSTOM_MOE GATE_SOURCE LAUX_CONFIG LAUX_ONEHOT LAUX_TYPE WORD_LAUX', DEAD),
    **alike('ATTENTION_OUT WORD_EXPERT_REGULARIZER LN_MOE FFN_SA_SHARE_GATE FFN_MOE_SEPARATE', DEAD),
    **alike('MERGE_EXPERTS TAG_Transform_ALONE', DEAD),
    **_at_default(USE_RTS=True, GATE_TYPE='deepspeed'),
}

OF_THE_RUN = {
    **under('MODEL', _MODEL),
    **under('SOLVER', _SOLVER),
    **under('MOE', _MOE),
    **under('LR_SCHEDULER', alike('STEP_SIZE MODEL_SIZE FACTOR WARMUPTYPE MILESTONES', DEAD)),
    **under('LR_SCHEDULER', alike('GAMMA STEPS WARMUP_FACTOR WARMUP_METHOD', _ELSEWHERE)),
    **under('ENGINE', alike('MIXUP CUTMIX MIXUP_PROB MIXUP_SWITCH_PROB', DEAD)),
    **under('ENGINE', alike('MIXUP_MODE MIXUP_LABEL_SMOOTHING', DEAD)),
    **alike('NAME SHARED_TARGETS_CFG', no_effect('it counts only in an entry of TASKS or SHARED_TARGETS')),
    **_at_default(VERSION=1, ENCODERS=[]),
    'SCORER': DEAD,
    'CUDNN_BENCHMARK': _SPEED,
}
