"""Every key of fairseq's format."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from imoe.arguments import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, satisfies
from imoe.compat.table import REQUIRED, Rule, Table, alike, mapped, no_effect, only, under

TEXT = 'model.modalities.text'

# Each key of fairseq: the native key under ``model``, its type, fairseq's default, and imoe's.
MODEL_KEYS: dict[str, tuple[str, Any, Any, Any]] = {
    'model.embed_dim': ('hidden_size', PositiveInt, 768, 768),
    'model.depth': ('num_layers', PositiveInt, 8, 12),
    'model.num_heads': ('num_heads', PositiveInt, 12, 12),
    f'{TEXT}.max_source_positions': ('max_positions', PositiveInt, 512, 512),
    'model.norm_eps': ('norm_eps', PositiveFloat, 1e-6, 1e-5),
    'model.clone_batch': ('num_masks', PositiveInt, 1, 8),
    f'{TEXT}.mask_prob': ('mask_ratio', Fraction, 0.7, 0.5),
    'model.loss_beta': ('loss_beta', NonNegativeFloat, 0, 0),
    'model.loss_scale': ('loss_scale', PositiveFloat | None, None, 1),
    f'{TEXT}.dropout': ('dropout.embedding', Fraction, 0.1, 0.1),
    'model.dropout_input': ('dropout.input', Fraction, 0, 0),
    'model.attention_dropout': ('dropout.attention', Fraction, 0.1, 0.1),
    'model.encoder_dropout': ('dropout.attention_output', Fraction, 0.1, 0.1),
    'model.activation_dropout': ('dropout.activation', Fraction, 0, 0),
    'model.post_mlp_drop': ('dropout.feed_forward', Fraction, 0.1, 0.1),
    'model.layerdrop': ('dropout.layer', Fraction, 0, 0),
    f'{TEXT}.decoder.decoder_dim': ('decoder.hidden_size', PositiveInt, 384, 768),
    f'{TEXT}.decoder.decoder_layers': ('decoder.num_layers', PositiveInt, 5, 5),
    f'{TEXT}.decoder.decoder_kernel': ('decoder.kernel_size', PositiveInt, 5, 9),
    f'{TEXT}.decoder.decoder_groups': ('decoder.groups', PositiveInt, 16, 1),
    f'{TEXT}.decoder.decoder_residual': ('decoder.residual', bool, True, False),
    f'{TEXT}.decoder.projection_layers': ('decoder.projection_layers', PositiveInt, 1, 2),
    f'{TEXT}.decoder.projection_ratio': ('decoder.projection_ratio', PositiveFloat, 2, 2),
    f'{TEXT}.decoder.input_dropout': ('decoder.input_dropout', Fraction, 0.1, 0.1),
    f'{TEXT}.mask_noise_std': ('decoder.noise_std', NonNegativeFloat, 0.01, 0.01),
    'model.ema_decay': ('ema.decay', Fraction, 0.999, 0.9999),
    'model.ema_end_decay': ('ema.end_decay', Fraction, 0.9999, 0.99999),
    'model.min_target_var': ('guards.min_target_var', NonNegativeFloat, 0.1, 0.1),
    'model.min_pred_var': ('guards.min_pred_var', NonNegativeFloat, 0.01, 0.01),
}


_filled = satisfies(bool, 'a list of one or more')
_Rates = NonNegativeFloat | Annotated[Sequence[NonNegativeFloat], _filled]
_Counts = PositiveInt | Annotated[Sequence[PositiveInt], _filled]

_NO_FP16 = 'common.fp16 is off'
_NO_VALIDATION = 'validation is off'
_MODEL_MASKS = no_effect('the model does the masking')
_FIXED_INPUTS = no_effect("d2v2_multi fixes the model's inputs")
_BY_UPDATES = no_effect('the run goes by updates, not by epochs')
_BY_LAUNCH = no_effect('the launcher starts and connects the processes')
_SPEED = no_effect("it only tunes the original's speed or memory")
_NO_DROP_PATH = only(0, because='the text encoder has no drop path')
_ONE_PERIOD = "the cosine has one period, of the run's length"

_MODEL = {
    **{key: mapped(kind, default, f'model.{to}') for key, (to, kind, default, _) in MODEL_KEYS.items()},
    **under(
        'model',
        _name=only('data2vec_multi', because='the model is Data2VecText', default=None),
        supported_modality=only('TEXT', because='imoe has data2vec 2.0 for text only', default=None),
        mlp_ratio=mapped(PositiveFloat, 4, 'model.ffn_hidden_size'),
        layer_norm_first=only(False, because="blocks are post-norm; the original's others lose a residual"),
        start_drop_path_rate=_NO_DROP_PATH,
        end_drop_path_rate=_NO_DROP_PATH,
        ema_encoder_only=only(True, because='the teacher has blocks only'),
        ema_anneal_end_step=mapped(PositiveInt | None, None, 'model.ema.anneal_iters'),
        average_top_k_layers=mapped(PositiveInt, 8, 'model.targets.top_layers'),
        end_of_block_targets=mapped(bool, False, 'model.targets.source'),
        batch_norm_target_layer=mapped(bool, False, 'model.targets.layer_norms'),
        instance_norm_target_layer=mapped(bool, False, 'model.targets.layer_norms'),
        layer_norm_target_layer=mapped(bool, False, 'model.targets.layer_norms'),
        layer_norm_targets=mapped(bool, False, 'model.targets.final_norms'),
        instance_norm_targets=mapped(bool, False, 'model.targets.final_norms'),
        decoder_group=mapped(bool, False, 'optimizer.groups', 'the optimizer is not composite'),
    ),
    **under(
        TEXT,
        mask_length=only(1, because='single tokens are hidden, never spans', default=5),
        prenet_depth=only(0, because='all blocks are shared ones', default=4),
    ),
    **dict.fromkeys(('model.modalities.audio', 'model.modalities.image'), no_effect('only text is built')),
    'criterion._name': only('model', because='the model computes the loss', default='cross_entropy'),
    'criterion.log_keys': no_effect("all of the model's values are logged"),
}

_DATA = {
    **under(
        'task',
        _name=only('masked_lm', because='the dataset is TextBlocks', default=None),
        data=mapped(str, REQUIRED, 'train_data.dataset.files, model.vocab_size'),
        sample_break_mode=mapped(
            Literal['none', 'complete', 'complete_doc', 'eos'] | None, 'none', 'train_data.dataset.mode'
        ),
        tokens_per_sample=mapped(PositiveInt, 1024, 'train_data.dataset.seq_len'),
        skip_masking=only(True, because='the model does the masking', default=False),
        d2v2_multi=only(True, because='the model takes tokens and no target', default=False),
        include_target_tokens=_FIXED_INPUTS,
        include_index=_FIXED_INPUTS,
        mask_prob=_MODEL_MASKS,
        random_token_prob=_MODEL_MASKS,
        leave_unmasked_prob=_MODEL_MASKS,
    ),
    **under(
        'dataset',
        batch_size=mapped(PositiveInt, REQUIRED, 'train_data.batch_size'),
        max_tokens=only(None, because='a batch has a fixed number of rows: give dataset.batch_size instead'),
        required_batch_size_multiple=no_effect('batch_size is never rounded'),
        data_buffer_size=_SPEED,
        num_workers=mapped(NonNegativeInt, 1, 'train_data.num_workers'),
        train_subset=mapped(str, 'train', 'train_data.dataset.files'),
        disable_validation=mapped(bool, False, 'val_data'),
        valid_subset=mapped(str, 'valid', 'val_data.dataset.files', _NO_VALIDATION),
        batch_size_valid=mapped(PositiveInt | None, None, 'val_data.batch_size', _NO_VALIDATION),
        validate_interval_updates=mapped(NonNegativeInt, 0, 'eval_iter_period', _NO_VALIDATION),
        validate_interval=_BY_UPDATES,
        ignore_unused_valid_subsets=no_effect('other splits in the folder are never an error'),
        skip_invalid_size_inputs_valid_test=no_effect('a line that fits no row is always left out'),
    ),
    **under(
        'distributed_training',
        alike('distributed_port distributed_init_method distributed_backend distributed_rank', _BY_LAUNCH)
        | alike('nprocs_per_node distributed_no_spawn device_id', _BY_LAUNCH),
        find_unused_parameters=mapped(bool, False, 'find_unused_parameters'),
        bucket_cap_mb=_SPEED,
        distributed_world_size=mapped(PositiveInt | None, None, 'train_data.global_batch_size'),
        ddp_backend=no_effect("imoe uses torch's DDP, unless its own parallel says otherwise"),
    ),
}


def _adam(section: str) -> dict[str, Rule]:
    return under(
        section,
        adam_betas=mapped(str | Sequence[float], (0.9, 0.999), 'optimizer.betas'),
        adam_eps=mapped(PositiveFloat, 1e-8, 'optimizer.eps'),
        weight_decay=mapped(NonNegativeFloat, 0, 'optimizer.weight_decay'),
    )


def _cosine(section: str) -> dict[str, Rule]:
    return under(
        section,
        warmup_updates=mapped(NonNegativeInt, 0, 'lr_config.warmup_updates'),
        min_lr=mapped(NonNegativeFloat, 0, 'lr_config.min_lr'),
        warmup_init_lr=only(-1, because='the warm-up starts at min_lr'),
        lr_period_updates=only(-1, because=_ONE_PERIOD),
        t_mult=only(1, because=_ONE_PERIOD),
        lr_shrink=no_effect(_ONE_PERIOD),
    )


_GROUP = 'optimizer.groups.*'
_OPTIMIZER = only('adam', 'composite', because='the optimizer is FairseqAdam')
_POLICY = only('cosine', 'pass_through', because='the policy is FairseqCosine')

_SOLVER = {
    **under(
        'optimization',
        max_update=mapped(PositiveInt, REQUIRED, 'total_iters'),
        max_epoch=only(0, because='the run goes by updates, not by epochs'),
        clip_norm=mapped(NonNegativeFloat, 0, 'optimizer_config.grad_clip'),
        update_freq=mapped(_Counts, 1, 'train_data.global_batch_size'),
        lr=mapped(_Rates, REQUIRED, 'optimizer.lr', "each group's lr_float overrides it"),
    ),
    # Either of these is a section with a _name, or just that name.
    'optimizer': _OPTIMIZER,
    'lr_scheduler': _POLICY,
    'optimizer._name': _OPTIMIZER,
    'lr_scheduler._name': _POLICY,
    'optimizer.dynamic_groups': no_effect('the groups that it would make all have the same settings'),
    f'{_GROUP}.lr_float': mapped(NonNegativeFloat | None, None, 'optimizer.lr'),
    f'{_GROUP}.optimizer._name': _OPTIMIZER,
    f'{_GROUP}.lr_scheduler._name': _POLICY,
    **_adam('optimizer'),
    **_adam(f'{_GROUP}.optimizer'),
    **_cosine('lr_scheduler'),
    **_cosine(f'{_GROUP}.lr_scheduler'),
}

_RUNTIME = {
    **under(
        'common',
        seed=mapped(NonNegativeInt, 1, 'seed'),
        cpu=mapped(bool, False, 'model_device'),
        bf16=mapped(bool, False, 'bf16'),
        fp16=mapped(bool, False, 'fp16', 'common.bf16 wins'),
        fp16_init_scale=mapped(PositiveFloat, 128, 'fp16.init_scale', _NO_FP16),
        fp16_scale_window=mapped(PositiveInt | None, None, 'fp16.growth_interval', _NO_FP16),
        min_loss_scale=mapped(PositiveFloat, 1e-4, 'fp16.min_scale', _NO_FP16),
        fp16_no_flatten_grads=no_effect('each weight has its own fp32 tensor anyway'),
        log_interval=mapped(PositiveInt, 100, 'log_config.period'),
        log_file=no_effect('the log is train.log, in the work directory'),
        no_progress_bar=no_effect('there is no progress bar'),
        empty_cache_freq=_SPEED,
        wandb_project=only(None, because='logs go to text, JSON and TensorBoard'),
        log_format=no_effect('the log is always written as text and as JSON'),
        tensorboard_logdir=mapped(str | None, None, 'log_config.tensorboard, in the work directory'),
        user_dir=no_effect('data2vec is built in, and a YAML file imports no code'),
    ),
    **under(
        'checkpoint',
        save_dir=mapped(str | None, None, 'work_dir'),
        finetune_from_model=mapped(str | None, None, 'load_from'),
        restore_file=only('checkpoint_last.pt', because='use --resume, or --load-from for weights alone'),
        save_interval_updates=mapped(NonNegativeInt, 0, 'checkpoint_config.iter_period'),
        keep_interval_updates=mapped(int, -1, 'checkpoint_config.max_num_checkpoints'),
        best_checkpoint_metric=only('loss', because='validation gives only the loss'),
        maximize_best_checkpoint_metric=only(False, because='the best checkpoint has the lowest loss'),
        no_epoch_checkpoints=_BY_UPDATES,
        save_interval=_BY_UPDATES,
    ),
    'hydra': no_effect("sets up Hydra's launcher and folders"),
}

TABLE: Table = _MODEL | _DATA | _SOLVER | _RUNTIME
