"""A MindFormers file as a whole, with its model and its optimizer."""

from collections.abc import Mapping
from typing import Any

from imoe.compat.mindformers.data import train_data
from imoe.compat.mindformers.runtime import layout, runtime
from imoe.compat.mindformers.table import TABLE
from imoe.compat.table import Format, Keys

_MARKS = {'runner_config', 'runner_wrapper', 'run_mode', 'train_dataset_task', 'base_config'}


def recognizes(raw: Mapping[str, Any]) -> bool:
    """Whether a parsed file is one of MindFormers', for whatever model."""
    model = raw.get('model')
    return bool(_MARKS & raw.keys()) or (isinstance(model, Mapping) and 'model_config' in model)


def translate(keys: Keys, world_size: int) -> dict[str, Any]:
    """The native config that trains as the file does."""
    keys.require('model.arch.type')
    repeat = keys['train_dataset.repeat']
    config = dict(
        model=_model(keys), train_data=train_data(keys), total_epochs=keys['runner_config.epochs'] * repeat
    )
    config |= _optimizer(keys) | dict(lr_config=_schedule(keys, repeat)) | runtime(keys)
    return config | layout(keys, world_size, config['train_data'])


def _model(keys: Keys) -> dict[str, Any]:
    model = dict(type='MAE', **keys.copy_to('model'))
    if 'norm_pix_loss' not in model:
        model['unbiased_variance'] = False
    if 'drop_path' in model:
        keys.differ('drop_path_rate only drops paths. The original also uses it as dropout after attention.')
    if 'moe_config.expert_num' in keys and keys.peek('moe_config.expert_num') != 1:
        keys.warn(
            "moe_config.expert_num: the original's MAE is dense whatever this says, and so is this model. "
            'For experts, add --cfg-options model.moe.num_experts=N.'
        )
    return model | dict(activation='gelu_tanh', init='mindformers')


def _optimizer(keys: Keys) -> dict[str, Any]:
    betas = (keys['optimizer.beta1'], keys['optimizer.beta2'])
    optimizer = dict(type='AdamWeightDecay', **keys.copy_to('optimizer'), betas=betas)
    if 'weight_decay' in optimizer:
        # The class and mask tokens have three dimensions, so they decay, as in the original.
        optimizer['paramwise_cfg'] = dict(flat_decay_mult=0)
    if keys.peek('layer_scale'):
        keys.warn("layer_scale: all layers have one learning rate, since the original's MAE ignores it.")
    config = dict[str, Any](optimizer=optimizer)
    if keys['lr_scale']:
        config['auto_scale_lr'] = dict(base_batch_size=keys['lr_scale_factor'])
    if keys['runner_wrapper.use_clip_grad']:
        config['optimizer_config'] = dict(grad_clip=dict(max_norm=keys['runner_wrapper.max_grad_norm']))
    scale = keys['runner_wrapper.scale_sense']
    if isinstance(scale, Mapping):
        keys.require('runner_wrapper.scale_sense.type')
        scale = keys['runner_wrapper.scale_sense.loss_scale_value']
    return config | dict(fp16=dict(loss_scale=scale))


def _schedule(keys: Keys, repeat: int) -> dict[str, Any]:
    policy = dict(policy='MindFormersCosine', **keys.copy_to('lr_config'))
    if (ratio := keys['lr_schedule.warmup_ratio']) is not None:
        policy['warmup_ratio'] = ratio
    elif (epochs := keys['lr_schedule.warmup_epochs']) is not None:
        policy['warmup_epochs'] = epochs * repeat
        total = keys.peek('runner_config.epochs')
        keys.report.check_warmup('lr_schedule.warmup_epochs', epochs, total, 'epochs')
    elif steps := keys['lr_schedule.warmup_steps']:
        policy['warmup_steps'] = steps
    if 'warmup_lr_init' in policy:
        keys.differ('The warm-up ends at the peak learning rate. The original overshoots by warmup_lr_init.')
    if 'total_steps' in policy:
        keys.differ("Past total_steps the learning rate stays at lr_end. The original's rises again.")
    return policy


FORMAT = Format('MindFormers', TABLE, 'base_config', recognizes, translate)
