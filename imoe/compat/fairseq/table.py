"""Every key of fairseq's format."""

from collections.abc import Sequence
from typing import Annotated, Literal

from imoe.arguments import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, satisfies
from imoe.compat.table import REQUIRED, Table, alike, copied, mapped, no_effect, only, under

TEXT = 'model.modalities.text'

_non_empty = satisfies(bool, 'a list of one or more')
_LearningRates = NonNegativeFloat | Annotated[Sequence[NonNegativeFloat], _non_empty]
_Counts = PositiveInt | Annotated[Sequence[PositiveInt], _non_empty]

_NO_FP16 = 'common.fp16 is off'
_NO_VALIDATION = 'validation is off'
_BY_UPDATES = no_effect('the run goes by updates, not by epochs')
_BY_LAUNCH = no_effect('the launcher starts and connects the processes')
_SPEED = no_effect("it only tunes the original's speed or memory")
_ONE_PERIOD = "the cosine has one period, of the run's length"

_MODEL = {
    **under(
        'model',
        alike('layer_norm_targets instance_norm_targets', mapped(bool, False, 'model.targets.final_norms')),
        alike('start_drop_path_rate end_drop_path_rate', only(0, because='text has no drop path')),
        _name=only('data2vec_multi', because='only data2vec_multi is translated', default=None),
        supported_modality=only('TEXT', because='imoe has no data2vec for audio or images', default=None),
        embed_dim=copied(PositiveInt, 768, 'model.hidden_size', omit=768),
        depth=copied(PositiveInt, 8, 'model.num_layers', omit=12),
        num_heads=copied(PositiveInt, 12, 'model.num_heads', omit=12),
        norm_eps=copied(PositiveFloat, 1e-6, 'model.norm_eps', omit=1e-5),
        clone_batch=copied(PositiveInt, 1, 'model.num_masks', omit=8),
        loss_beta=copied(NonNegativeFloat, 0, 'model.loss_beta', omit=0),
        loss_scale=copied(PositiveFloat | None, None, 'model.loss_scale', omit=1),
        dropout_input=copied(Fraction, 0, 'model.dropout.input', omit=0),
        attention_dropout=copied(Fraction, 0.1, 'model.dropout.attention', omit=0.1),
        encoder_dropout=copied(Fraction, 0.1, 'model.dropout.attention_output', omit=0.1),
        activation_dropout=copied(Fraction, 0, 'model.dropout.activation', omit=0),
        post_mlp_drop=copied(Fraction, 0.1, 'model.dropout.feed_forward', omit=0.1),
        layerdrop=copied(Fraction, 0, 'model.dropout.layer', omit=0),
        ema_decay=copied(Fraction, 0.999, 'model.ema.decay', omit=0.9999),
        ema_end_decay=copied(Fraction, 0.9999, 'model.ema.end_decay', omit=0.99999),
        min_target_var=copied(NonNegativeFloat, 0.1, 'model.guards.min_target_var', omit=0.1),
        min_pred_var=copied(NonNegativeFloat, 0.01, 'model.guards.min_pred_var', omit=0.01),
        mlp_ratio=mapped(PositiveFloat, 4, 'model.ffn_hidden_size'),
        layer_norm_first=only(False, because="blocks are post-norm; the original's others lose a residual"),
        ema_encoder_only=only(True, because='the teacher has blocks only'),
        ema_anneal_end_step=mapped(PositiveInt | None, None, 'model.ema.anneal_iters'),
        average_top_k_layers=mapped(PositiveInt, 8, 'model.targets.top_layers'),
        end_of_block_targets=mapped(bool, False, 'model.targets.source'),
        batch_norm_target_layer=mapped(bool, False, 'model.targets.layer_norms'),
        instance_norm_target_layer=mapped(bool, False, 'model.targets.layer_norms'),
        layer_norm_target_layer=mapped(bool, False, 'model.targets.layer_norms'),
        decoder_group=mapped(bool, False, 'optimizer.groups', 'the optimizer is not composite'),
    ),
    **under(
        TEXT,
        max_source_positions=copied(PositiveInt, 512, 'model.max_positions', omit=512),
        mask_prob=copied(Fraction, 0.7, 'model.mask_ratio', omit=0.5),
        dropout=copied(Fraction, 0.1, 'model.dropout.embedding', omit=0.1),
        mask_noise_std=copied(NonNegativeFloat, 0.01, 'model.decoder.noise_std', omit=0.01),
        mask_length=only(1, because='single tokens are masked, never spans', default=5),
        prenet_depth=only(0, because='all blocks are shared ones', default=4),
    ),
    **under(
        f'{TEXT}.decoder',
        decoder_dim=copied(PositiveInt, 384, 'model.decoder.hidden_size', omit=768),
        decoder_layers=copied(PositiveInt, 5, 'model.decoder.num_layers', omit=5),
        decoder_kernel=copied(PositiveInt, 5, 'model.decoder.kernel_size', omit=9),
        decoder_groups=copied(PositiveInt, 16, 'model.decoder.groups', omit=1),
        decoder_residual=copied(bool, True, 'model.decoder.residual', omit=False),
        projection_layers=copied(PositiveInt, 1, 'model.decoder.projection_layers', omit=2),
        projection_ratio=copied(PositiveFloat, 2, 'model.decoder.projection_ratio', omit=2),
        input_dropout=copied(Fraction, 0.1, 'model.decoder.input_dropout', omit=0.1),
    ),
    **alike('model.modalities.audio model.modalities.image', no_effect('only text is built')),
    'criterion._name': only('model', because='the model computes the loss', default='cross_entropy'),
    'criterion.log_keys': no_effect("all of the model's values are logged"),
}

_DATA = {
    **under(
        'task',
        alike('mask_prob random_token_prob leave_unmasked_prob', no_effect('the model does the masking')),
        alike('include_target_tokens include_index', no_effect("d2v2_multi fixes the model's inputs")),
        _name=only('masked_lm', because='only masked_lm is translated', default=None),
        data=mapped(str, REQUIRED, 'train_data.dataset.files, model.vocab_size'),
        sample_break_mode=mapped(
            Literal['none', 'complete', 'complete_doc', 'eos'] | None, 'none', 'train_data.dataset.mode'
        ),
        tokens_per_sample=mapped(PositiveInt, 1024, 'train_data.dataset.seq_len'),
        skip_masking=only(True, because='the model does the masking', default=False),
        d2v2_multi=only(True, because='the model takes tokens and no target', default=False),
    ),
    **under(
        'dataset',
        batch_size=mapped(PositiveInt, REQUIRED, 'train_data.batch_size'),
        max_tokens=only(None, because='a batch has a fixed number of rows: give dataset.batch_size instead'),
        required_batch_size_multiple=no_effect('batch_size is never rounded'),
        data_buffer_size=_SPEED,
        num_workers=copied(NonNegativeInt, 1, 'train_data.num_workers', omit=0),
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
        alike('distributed_port distributed_init_method distributed_backend distributed_rank', _BY_LAUNCH),
        alike('nprocs_per_node distributed_no_spawn device_id', _BY_LAUNCH),
        find_unused_parameters=copied(bool, False, 'find_unused_parameters', omit=False),
        bucket_cap_mb=_SPEED,
        distributed_world_size=mapped(PositiveInt | None, None, 'train_data.global_batch_size'),
        ddp_backend=no_effect("imoe uses torch's DDP, unless its own parallel says otherwise"),
    ),
}


_OPTIMIZER = only('adam', 'composite', because='the optimizer is FairseqAdam')
_SCHEDULER = only('cosine', 'pass_through', because='the LR scheduler is FairseqCosine')
# These stand at the top level, or in a group of a composite optimizer.
_GROUP = {
    **under(
        'optimizer',
        _name=_OPTIMIZER,
        adam_betas=mapped(str | Sequence[float], (0.9, 0.999), 'optimizer.betas'),
        adam_eps=copied(PositiveFloat, 1e-8, 'optimizer.eps'),
        weight_decay=copied(NonNegativeFloat, 0, 'optimizer.weight_decay', omit=0),
    ),
    **under(
        'lr_scheduler',
        _name=_SCHEDULER,
        warmup_updates=copied(NonNegativeInt, 0, 'lr_config.warmup_updates', omit=0),
        min_lr=copied(NonNegativeFloat, 0, 'lr_config.min_lr', omit=0),
        warmup_init_lr=only(-1, because='the warm-up starts at min_lr'),
        lr_period_updates=only(-1, because=_ONE_PERIOD),
        t_mult=only(1, because=_ONE_PERIOD),
        lr_shrink=no_effect(_ONE_PERIOD),
    ),
}

_SOLVER = {
    **under(
        'optimization',
        max_update=copied(PositiveInt, REQUIRED, 'total_iters'),
        max_epoch=only(0, because='the run goes by updates, not by epochs'),
        clip_norm=mapped(NonNegativeFloat, 0, 'optimizer_config.grad_clip'),
        update_freq=mapped(_Counts, 1, 'train_data.global_batch_size'),
        lr=mapped(_LearningRates, REQUIRED, 'optimizer.lr', "each group's lr_float overrides it"),
    ),
    # Either of these is a section with a _name, or just that name.
    'optimizer': _OPTIMIZER,
    'lr_scheduler': _SCHEDULER,
    'optimizer.dynamic_groups': no_effect('the groups that it would make all have the same settings'),
    **_GROUP,
    **under('optimizer.groups.*', _GROUP, lr_float=mapped(NonNegativeFloat | None, None, 'optimizer.lr')),
}

_RUNTIME = {
    **under(
        'common',
        seed=copied(NonNegativeInt, 1, 'seed'),
        cpu=mapped(bool, False, 'model_device'),
        bf16=mapped(bool, False, 'bf16'),
        fp16=mapped(bool, False, 'fp16', 'common.bf16 wins'),
        fp16_init_scale=copied(PositiveFloat, 128, 'fp16.init_scale', _NO_FP16),
        fp16_scale_window=mapped(PositiveInt | None, None, 'fp16.growth_interval', _NO_FP16),
        min_loss_scale=copied(PositiveFloat, 1e-4, 'fp16.min_scale', _NO_FP16),
        fp16_no_flatten_grads=no_effect('each weight has its own fp32 tensor anyway'),
        log_interval=copied(PositiveInt, 100, 'log_config.period'),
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
        alike('no_epoch_checkpoints save_interval', _BY_UPDATES),
        save_dir=mapped(str | None, None, 'work_dir'),
        finetune_from_model=mapped(str | None, None, 'load_from'),
        restore_file=only('checkpoint_last.pt', because='use --resume, or --load-from for weights alone'),
        save_interval_updates=mapped(NonNegativeInt, 0, 'checkpoint_config.iter_period'),
        keep_interval_updates=mapped(int, -1, 'checkpoint_config.max_num_checkpoints'),
        best_checkpoint_metric=only('loss', because='validation gives only the loss'),
        maximize_best_checkpoint_metric=only(False, because='the best checkpoint has the lowest loss'),
    ),
    'hydra': no_effect("sets up Hydra's launcher and folders"),
}

TABLE: Table = _MODEL | _DATA | _SOLVER | _RUNTIME
