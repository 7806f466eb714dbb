"""A MindFormers file as a whole, with its model and its optimizer."""

from collections.abc import Mapping
from typing import Any

from imoe.compat.context import Context
from imoe.compat.mindformers.data import train_data
from imoe.compat.mindformers.runtime import layout, runtime
from imoe.compat.mindformers.table import MODEL_KEYS
from imoe.compat.table import Keys

_MARKS = {'runner_config', 'runner_wrapper', 'run_mode', 'train_dataset_task', 'base_config'}


def recognizes(raw: Mapping[str, Any]) -> bool:
    """Whether a parsed file is one of MindFormers', for whatever model."""
    model = raw.get('model')
    return bool(_MARKS & raw.keys()) or (isinstance(model, Mapping) and 'model_config' in model)


def translate(keys: Keys, context: Context) -> dict[str, Any]:
    """The native config that trains as the file does."""
    if keys.peek('model.arch.type') != 'ViTMAEForPreTraining':
        keys.refuse(
            'model.arch.type',
            'only ViTMAEForPreTraining is translated. To fine-tune its encoder, start from '
            'configs/mae/vit_base_finetune.py',
        )
    repeat = keys['train_dataset.repeat']
    config = dict(
        model=_model(keys), train_data=train_data(keys), total_epochs=keys['runner_config.epochs'] * repeat
    )
    config |= _optimizer(keys) | dict(lr_config=_policy(keys, repeat)) | runtime(keys)
    return config | layout(keys, context, config['train_data'])


def _model(keys: Keys) -> dict[str, Any]:
    model = dict[str, Any](type='MAE')
    for name, (argument, _, default) in MODEL_KEYS.items():
        if (value := keys[f'model.model_config.{name}']) != default:
            model[argument] = value
    if 'norm_pix_loss' not in model:
        model['unbiased_variance'] = False
    if 'drop_path' in model:
        keys.report.differences.append(
            'drop_path_rate only drops paths. The original also uses it as dropout after attention.'
        )
    if 'moe_config.expert_num' in keys and keys.peek('moe_config.expert_num') != 1:
        keys.report.warnings.append(
            "moe_config.expert_num: the original's MAE is dense whatever this says, and so is this model. "
            'For experts, add --cfg-options model.moe.num_experts=N.'
        )
    return model | dict(activation='gelu_tanh', init='mindformers')


def _optimizer(keys: Keys) -> dict[str, Any]:
    optimizer = dict(
        type='AdamWeightDecay',
        lr=keys['lr_schedule.learning_rate'],
        betas=(keys['optimizer.beta1'], keys['optimizer.beta2']),
        eps=keys['optimizer.eps'],
    )
    if decay := keys['optimizer.weight_decay']:
        # The class and mask tokens have three dimensions, so they decay, as in the original.
        optimizer |= dict(weight_decay=decay, paramwise_cfg=dict(flat_decay_mult=0))
    if 'layer_scale' in keys and keys.peek('layer_scale'):
        keys.report.warnings.append(
            "layer_scale: the original's MAE has one rate for all layers whatever this says, and so has this."
        )
    config = dict[str, Any](optimizer=optimizer)
    if keys['lr_scale']:
        config['auto_scale_lr'] = dict(base_batch_size=keys['lr_scale_factor'])
    if keys['runner_wrapper.use_clip_grad']:
        config['optimizer_config'] = dict(grad_clip=dict(max_norm=keys['runner_wrapper.max_grad_norm']))
    scale = keys['runner_wrapper.scale_sense']
    if isinstance(scale, Mapping):
        if keys.peek('runner_wrapper.scale_sense.type') != 'FixedLossScaleUpdateCell':
            keys.refuse('runner_wrapper.scale_sense.type', 'only FixedLossScaleUpdateCell is translated')
        scale = keys['runner_wrapper.scale_sense.loss_scale_value']
    return config | dict(fp16=dict(loss_scale=scale))


def _policy(keys: Keys, repeat: int) -> dict[str, Any]:
    policy = dict[str, Any](policy='MindFormersCosine')
    if (ratio := keys['lr_schedule.warmup_ratio']) is not None:
        policy['warmup_ratio'] = ratio
    elif (epochs := keys['lr_schedule.warmup_epochs']) is not None:
        policy['warmup_epochs'] = epochs * repeat
        total = keys.peek('runner_config.epochs')
        keys.report.check_warmup('lr_schedule.warmup_epochs', epochs, total, 'epochs')
    elif steps := keys['lr_schedule.warmup_steps']:
        policy['warmup_steps'] = steps
    policy |= {name: rate for name in ('warmup_lr_init', 'lr_end') if (rate := keys[f'lr_schedule.{name}'])}
    if 'warmup_lr_init' in policy:
        keys.report.differences.append(
            'The warm-up ends at the peak rate. The original overshoots it by warmup_lr_init.'
        )
    if (length := keys['lr_schedule.total_steps']) != -1:
        policy['total_steps'] = length
        keys.report.differences.append(
            "Past total_steps the rate stays at lr_end. The original's rises again."
        )
    return policy
