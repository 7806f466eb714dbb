"""Every key of MindFormers' format."""

from collections.abc import Sequence
from typing import Annotated, Literal

from imoe.arguments import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, satisfies
from imoe.compat.table import REQUIRED, Table, alike, copied, mapped, no_effect, only, under

_Length = Annotated[int, satisfies(lambda n: n == -1 or n >= 1, 'an integer of 1 or more, or -1')]
_three = satisfies(lambda values: len(values) == 3, 'three numbers')

_Method = Literal['cubic', 'bicubic', 'linear', 'nearest']
SAVERS = ('CheckpointMointor', 'CheckpointMonitor')  # The first is how the original spells it.


_COMPILER = no_effect("a setting of MindSpore's compiler")
_ASCEND = no_effect("tunes MindSpore's runtime on Ascend")
_LOADER = no_effect("tunes MindSpore's data pipeline")
_DEAD = no_effect('the original does not use it for MAE')
_ANY_LAYOUT = no_effect('a checkpoint can be resharded to any layout')
_NOT_PROFILING = 'profile is off'
_BY_LAUNCH = 'the launch sets the number of processes, and each takes its own share of the data'
_OTHER_TYPE = 'an entry of this type does not use it'

_MODEL = {
    'trainer.type': only('masked_image_modeling', because='only the pre-training of MAE is translated'),
    'trainer.model_name': no_effect("only finds one of the original's default configs"),
    'model.arch.type': only(
        'ViTMAEForPreTraining',
        because='only ViTMAEForPreTraining is translated. To fine-tune its encoder, start from '
        'configs/mae/vit_base_finetune.py',
    ),
    **under(
        'model.model_config',
        type=only('ViTMAEConfig', because='the model is MAE'),
        num_channels=only(3, because='images are read as RGB'),
        hidden_act=only('gelu', because="the activation is GELU, in MindSpore's tanh form"),
        checkpoint_name_or_path=mapped(
            str | None, None, 'resume_from', 'in training, load_checkpoint replaces it even when empty'
        ),
        image_size=copied(PositiveInt, 224, 'model.image_size', omit=224),
        patch_size=copied(PositiveInt, 16, 'model.patch_size', omit=16),
        hidden_size=copied(PositiveInt, 768, 'model.hidden_size', omit=768),
        num_hidden_layers=copied(PositiveInt, 12, 'model.num_layers', omit=12),
        num_attention_heads=copied(PositiveInt, 12, 'model.num_heads', omit=12),
        intermediate_size=copied(PositiveInt, 3072, 'model.ffn_hidden_size', omit=3072),
        decoder_hidden_size=copied(PositiveInt, 512, 'model.decoder_hidden_size', omit=512),
        decoder_num_hidden_layers=copied(PositiveInt, 8, 'model.decoder_num_layers', omit=8),
        decoder_num_attention_heads=copied(PositiveInt, 16, 'model.decoder_num_heads', omit=16),
        decoder_intermediate_size=copied(PositiveInt, 2048, 'model.decoder_ffn_hidden_size', omit=2048),
        mask_ratio=copied(Fraction, 0.75, 'model.mask_ratio', omit=0.75),
        norm_pix_loss=copied(bool, True, 'model.norm_pix_loss', omit=True),
        layer_norm_eps=copied(PositiveFloat, 1e-6, 'model.norm_eps', omit=1e-6),
        qkv_bias=copied(bool, True, 'model.qkv_bias', omit=True),
        post_layernorm_residual=copied(bool, False, 'model.skip_from_norm', omit=False),
        hidden_dropout_prob=copied(Fraction, 0, 'model.dropout', omit=0),
        attention_probs_dropout_prob=copied(Fraction, 0, 'model.attention_dropout', omit=0),
        drop_path_rate=copied(Fraction, 0, 'model.drop_path', omit=0),
        initializer_range=copied(PositiveFloat, 0.02, 'model.init_std', omit=0.02),
    ),
    **under('moe_config', alike('expert_num capacity_factor aux_loss_factor num_experts_chosen', _DEAD)),
    'processor': no_effect('used only for prediction'),
}

_DATA = {
    'train_dataset': mapped(dict, REQUIRED, 'train_data'),
    **under(
        'train_dataset',
        alike('python_multiprocessing numa_enable prefetch_size', _LOADER),
        alike('input_columns output_columns', no_effect('the model takes its inputs by name')),
        seed=no_effect('the top-level seed replaces it'),
        batch_size=no_effect('runner_config.batch_size replaces it'),
        num_parallel_workers=copied(NonNegativeInt, 0, 'train_data.num_workers', omit=0),
        drop_remainder=copied(bool, False, 'train_data.drop_last', omit=False),
        repeat=mapped(PositiveInt, 1, 'total_epochs'),
        column_order=_DEAD,
    ),
    **under(
        'train_dataset.data_loader',
        type=only('ImageFolderDataset', because='images are read from a folder'),
        dataset_dir=mapped(str, REQUIRED, 'train_data.dataset.files'),
        shuffle=copied(bool, True, 'train_data.shuffle', omit=True),
        num_parallel_workers=no_effect('the workers that transform also read'),
    ),
    **under(
        'train_dataset.transforms.*',
        type=only('RandomCropDecodeResize', 'RandomHorizontalFlip', 'Normalize', 'HWC2CHW'),
        size=mapped(PositiveInt, REQUIRED, 'RandomResizedCrop.size', _OTHER_TYPE),
        scale=mapped(Sequence[PositiveFloat], [0.08, 1], 'RandomResizedCrop.scale', _OTHER_TYPE),
        ratio=mapped(Sequence[PositiveFloat], [3 / 4, 4 / 3], 'RandomResizedCrop.ratio', _OTHER_TYPE),
        interpolation=mapped(_Method, 'cubic', 'RandomResizedCrop.interpolation', _OTHER_TYPE),
        prob=copied(Fraction, 0.5, 'RandomFlip.prob', _OTHER_TYPE, omit=0.5),
        mean=mapped(Annotated[Sequence[float], _three], REQUIRED, 'train_data.dataset.mean', _OTHER_TYPE),
        std=mapped(
            Annotated[Sequence[PositiveFloat], _three], REQUIRED, 'train_data.dataset.std', _OTHER_TYPE
        ),
    ),
    **under(
        'train_dataset.mask_policy',
        type=only('MaeMask', because='single patches are masked at random'),
        input_size=mapped(PositiveInt, REQUIRED, 'model.image_size, as model_config must say too'),
        patch_size=mapped(PositiveInt, REQUIRED, 'model.patch_size, as model_config must say too'),
        mask_ratio=mapped(Fraction, REQUIRED, 'model.mask_ratio, as model_config must say too'),
    ),
    'train_dataset_task.type': only('MIMDataset', because='the data is images without labels'),
    'train_dataset_task.dataset_config': no_effect('repeats train_dataset, which is read instead'),
    **alike('eval_dataset eval_dataset_task eval_callbacks', _DEAD),
    **alike('auto_tune filepath_prefix autotune_per_step', _LOADER),
}

_SOLVER = {
    **under(
        'optimizer',
        type=only('adamw', 'AdamWeightDecay', because='the optimizer is Adam without bias correction'),
        beta1=mapped(Fraction, 0.9, 'optimizer.betas'),
        beta2=mapped(Fraction, 0.999, 'optimizer.betas'),
        eps=copied(PositiveFloat, 1e-6, 'optimizer.eps'),
        weight_decay=copied(NonNegativeFloat, 0, 'optimizer.weight_decay', omit=0),
    ),
    **under(
        'lr_schedule',
        type=only('cosine', because='the LR scheduler is MindFormersCosine'),
        learning_rate=copied(NonNegativeFloat, REQUIRED, 'optimizer.lr'),
        lr_end=copied(NonNegativeFloat, 0, 'lr_config.lr_end', omit=0),
        warmup_lr_init=copied(NonNegativeFloat, 0, 'lr_config.warmup_lr_init', omit=0),
        warmup_ratio=mapped(Fraction | None, None, 'lr_config.warmup_ratio'),
        warmup_epochs=mapped(NonNegativeFloat | None, None, 'lr_config.warmup_epochs', 'warmup_ratio wins'),
        warmup_steps=mapped(
            NonNegativeInt | None, None, 'lr_config.warmup_steps', 'another warm-up key wins'
        ),
        total_steps=copied(_Length, -1, 'lr_config.total_steps', omit=-1),
    ),
    'lr_scale': mapped(bool, False, 'auto_scale_lr'),
    'lr_scale_factor': mapped(PositiveInt, REQUIRED, 'auto_scale_lr.base_batch_size', 'lr_scale is off'),
    **alike('layer_scale layer_decay', _DEAD),
    **under(
        'runner_wrapper',
        type=only('MFTrainOneStepCell', because='a step scales the loss, and is skipped on overflow'),
        use_clip_grad=mapped(bool, False, 'optimizer_config.grad_clip'),
        max_grad_norm=mapped(PositiveFloat, 1.0, 'optimizer_config.grad_clip', 'use_clip_grad is off'),
        scale_sense=mapped(PositiveFloat | dict, 1, 'fp16.loss_scale'),
    ),
    **under(
        'runner_wrapper.scale_sense',
        type=only('FixedLossScaleUpdateCell'),
        loss_scale_value=mapped(PositiveFloat, REQUIRED, 'fp16.loss_scale'),
    ),
}

_RUNTIME = {
    'seed': copied(NonNegativeInt | None, None, 'seed'),
    'run_mode': only('train', 'finetune', because='imoe test and imoe predict do the other modes'),
    'output_dir': copied(str, './output', 'work_dir'),
    'load_checkpoint': mapped(str | None, None, 'load_from, or resume_from'),
    'resume_training': mapped(bool, False, 'resume_from'),
    **alike('auto_trans_ckpt src_strategy_path_or_dir', _ANY_LAYOUT),
    'only_save_strategy': only(False, because='--dry-run prints the plan without training'),
    'remote_save_url': mapped(
        str | None, None, 'checkpoint_config.mirror', 'it needs to be a URL, with ObsMonitor in callbacks'
    ),
    **under(
        'runner_config',
        epochs=mapped(PositiveInt, REQUIRED, 'total_epochs'),
        batch_size=copied(PositiveInt, REQUIRED, 'train_data.batch_size'),
        image_size=_DEAD,
        sink_mode=mapped(bool, False, 'log_config.period', 'profile turns it off'),
        sink_size=mapped(_Length, -1, 'log_config.period', 'sink_mode is off, or profile is on'),
    ),
    **under(
        'context',
        alike('enable_graph_kernel graph_kernel_flags max_call_depth memory_optimize_level', _COMPILER),
        alike('save_graphs save_graphs_path enable_compile_cache compile_cache_path jit_config', _COMPILER),
        alike('max_device_memory variable_memory_max_size mempool_block_size', _ASCEND),
        alike('ascend_config runtime_num_threads affinity_cpu_list', _ASCEND),
        mode=no_effect("MindSpore's graph or eager mode; imoe's nearest is compile=True"),
        device_target=mapped(str, 'Ascend', 'model_device', 'imoe uses a GPU if there is one'),
        device_id=no_effect('CUDA_VISIBLE_DEVICES chooses the device'),
    ),
    'profile': mapped(bool, False, 'ProfilerHook'),
    'profile_start_step': mapped(
        PositiveInt, 1, 'ProfilerHook.start', f'{_NOT_PROFILING}, or init_start_profile is on'
    ),
    'profile_stop_step': mapped(PositiveInt, 10, 'ProfilerHook.iters', _NOT_PROFILING),
    'init_start_profile': mapped(bool, False, 'ProfilerHook.start', _NOT_PROFILING),
    'profile_memory': mapped(bool, True, 'ProfilerHook.profile_memory', _NOT_PROFILING),
    'profile_communication': no_effect('a trace always has the collectives'),
    **under(
        'callbacks.*',
        type=only('MFLossMonitor', *SAVERS, 'ObsMonitor', 'SummaryMonitor'),
        per_print_times=mapped(PositiveInt, 1, 'log_config.period', _OTHER_TYPE),
        save_checkpoint_steps=copied(PositiveInt, 1, 'checkpoint_config.iter_period', _OTHER_TYPE),
        keep_checkpoint_max=copied(PositiveInt, 5, 'checkpoint_config.max_num_checkpoints', _OTHER_TYPE),
        async_save=copied(bool, False, 'checkpoint_config.background', _OTHER_TYPE, omit=False),
        prefix=no_effect('checkpoints are named iter_N'),
        integrated_save=_ANY_LAYOUT,
    ),
}

_PARALLEL = {
    'use_parallel': mapped(bool, False, 'parallel', _BY_LAUNCH),
    **under(
        'parallel',
        alike('enable_alltoall search_mode', _COMPILER),
        parallel_mode=only(0, 1, 2, because='mode 3 needs a model that is sharded by hand'),
        gradients_mean=only(True, because='gradients are averaged over the ranks'),
        enable_parallel_optimizer=mapped(bool, False, 'parallel.fsdp'),
        full_batch=no_effect('each rank reads only its own samples'),
        strategy_ckpt_save_file=_ANY_LAYOUT,
    ),
    **under(
        'parallel_config',
        alike('pipeline_stage micro_batch_num', only(1, because='MAE has no pipeline stages')),
        alike('expert_parallel gradient_aggregation_group', _DEAD),
        data_parallel=mapped(
            PositiveInt, 1, 'train_data.global_batch_size', 'it counts only with full_batch, in mode 1 or 2'
        ),
        model_parallel=only(1, because="imoe's MAE has no tensor parallelism"),
        optimizer_shard=mapped(bool, False, 'parallel.fsdp', 'it counts only in the parallel modes 1 and 2'),
        vocab_emb_dp=no_effect('MAE has no vocabulary'),
    ),
    'micro_batch_interleave_num': mapped(PositiveInt, 1, 'gradient_accumulation_steps'),
    **under(
        'recompute_config',
        alike('parallel_optimizer_comm_recompute mp_comm_recompute recompute_slice_activation', _DEAD),
        recompute=copied(bool, False, 'recompute', omit=False),
    ),
}

TABLE: Table = _MODEL | _DATA | _SOLVER | _RUNTIME | _PARALLEL
