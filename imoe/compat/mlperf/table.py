"""Every key of the format. The defaults are the values of the reference's own files."""

from typing import Annotated, Literal

from imoe.arguments import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, satisfies
from imoe.compat.table import REQUIRED, Table, copied, mapped, no_effect, only

_Period = Annotated[int, satisfies(lambda n: n >= 1 or n == -1, 'an integer of 1 or more, or -1')]
_Step = Annotated[int, satisfies(lambda n: n >= -1, 'an integer of 0 or more, or -1')]
_Length = Annotated[int, satisfies(lambda n: n >= 2, 'an integer of 2 or more')]

_DEAD = no_effect('the original never uses it')
_NOT_IN_RUN_DIR = 'run_dir is given, and does not mention it'
_C4_ONLY = 'only c4_mlperf uses it'
_HOLD_ONLY = 'only WarmupHoldPolicy uses it'
_RECOMPUTED = 'the GPU backend computes it again'
_GLOBAL_WINS = 'the global batch size is given, and does not mention it'

TABLE: Table = {
    'exp_name': mapped(str | int, 'moe_trial', 'work_dir', _NOT_IN_RUN_DIR),
    'output_dir': mapped(str, '/tmp', 'work_dir', _NOT_IN_RUN_DIR),
    'run_dir': mapped(str | None, None, 'work_dir'),
    'hydra': no_effect("Hydra's own files are not written"),
    'seed': copied(NonNegativeInt, 0, 'seed'),
    'per_device_train_batch_size': mapped(PositiveInt, 1, 'train_data.batch_size', _GLOBAL_WINS),
    'global_train_batch_size': mapped(PositiveInt | None, None, 'train_data.batch_size', _RECOMPUTED),
    'per_device_eval_batch_size': mapped(PositiveInt, 1, 'val_data.batch_size', _GLOBAL_WINS),
    'global_eval_batch_size': mapped(PositiveInt | None, None, 'val_data.batch_size', _RECOMPUTED),
    'gradient_accumulation_steps': copied(PositiveInt, 1, 'gradient_accumulation_steps', omit=1),
    'max_steps': copied(PositiveInt, REQUIRED, 'total_iters'),
    'max_length': mapped(_Length, 512, 'seq_len of both datasets'),
    'lr': copied(PositiveFloat, REQUIRED, 'optimizer.lr'),
    'weight_decay': mapped(NonNegativeFloat, 0.1, 'optimizer.weight_decay, on every parameter'),
    'optimizer': mapped(str, 'ADAMW_TORCH_XLA', 'optimizer.type'),
    'max_grad_norm': mapped(float, 1.0, 'optimizer_config.grad_clip'),
    'pad_token_id': only(-100, because='the label that the loss ignores is always -100'),
    'eval_frequency': mapped(_Period, -1, 'eval_iter_period, checkpoint_config.iter_period'),
    'n_eval_examples': mapped(PositiveInt | None, None, 'val_data.dataset.max_documents', _C4_ONLY),
    'do_first_eval': mapped(bool, False, 'InitialEvalHook'),
    'target_eval_loss': mapped(float, 0, 'EarlyStoppingHook.target'),
    'checkpoint_manager_path': mapped(str | None, None, 'load_from'),
    'shuffle': copied(bool, True, 'train_data.shuffle', omit=True),
    'log_frequency': copied(PositiveInt, 1, 'log_config.period'),
    'xla_profile_step': mapped(_Step, -1, 'ProfilerHook.start'),
    'tensor_parallelism': copied(PositiveInt, 1, 'parallel.tensor', omit=1),
    'context_parallelism': copied(PositiveInt, 1, 'parallel.context', omit=1),
    'pipeline_parallelism': copied(PositiveInt, 1, 'parallel.pipeline', omit=1),
    'virtual_pipeline_parallelism': _DEAD,
    'config_path': no_effect('the original reads only model.config_path'),
    'dry_run': _DEAD,
    'full_precision': mapped(bool, False, 'bf16', 'float32 matmuls always run in full precision'),
    'local_compile_cache_dir': no_effect("it is XLA's cache, and the model is not compiled"),
    'cache_local_dir': no_effect('HF_HOME and IMOE_CACHE_DIR place the caches'),
    # model
    'model.name_or_path': mapped(str, REQUIRED, 'tokenizer; without config_path also model and load_from'),
    'model.config_path': mapped(str | None, None, 'model'),
    'model.dtype': mapped(Literal['bfloat16', 'float16', 'float32'], 'bfloat16', 'bf16, fp16'),
    'model.capacity_factor': mapped(NonNegativeFloat, 0, 'model.moe.capacity_factor, model.moe.normalize'),
    'model.flash_attention': no_effect('torch picks a fused kernel wherever it has one'),
    'model.max_sequence_length': _DEAD,
    'model.fsdp_config.xla_fsdp_grad_ckpt': copied(bool, False, 'recompute', omit=False),
    'model.fsdp_config.min_num_params': no_effect('each layer is one unit of FSDP; the results are the same'),
    'model.fsdp_config.fsdp_transformer_layer_cls_to_wrap': _DEAD,
    # sched
    'sched.name': mapped(Literal['WarmupHoldPolicy', 'CosineAnnealing'], REQUIRED, 'lr_config.policy'),
    'sched.warmup_ratio': mapped(Fraction | None, None, 'lr_config.warmup_ratio'),
    'sched.warmup_steps': mapped(NonNegativeInt | None, None, 'lr_config.warmup_steps'),
    'sched.hold_ratio': mapped(NonNegativeFloat | None, None, 'lr_config.hold_ratio', _HOLD_ONLY),
    'sched.hold_steps': mapped(NonNegativeInt | None, None, 'lr_config.hold_steps', _HOLD_ONLY),
    'sched.min_lr': mapped(NonNegativeFloat | None, None, 'lr_config.min_lr'),
    'sched.max_steps': mapped(PositiveInt | None, None, 'lr_config.max_steps'),
    # dataset
    'dataset.dataset_name': mapped(str, REQUIRED, 'files of both datasets'),
    'dataset.dataset_config_name': mapped(str | None, None, 'files of both datasets', 'c4_mlperf has none'),
    'dataset.train_dataset_path': mapped(str, REQUIRED, 'train_data.dataset.files', _C4_ONLY),
    'dataset.eval_dataset_path': mapped(str, REQUIRED, 'val_data.dataset.files', _C4_ONLY),
    'dataset.streaming': mapped(bool, False, 'train_data.dataset.type'),
    'dataset.shuffle_buffer_size': no_effect('a seeded order replaces the buffer'),
    'dataset.num_proc': no_effect('text is tokenised on all cores'),
    'dataset.load_from_cache_file': no_effect('tokens are always cached, and made again when stale'),
}
