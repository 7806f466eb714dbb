"""What a config would do, worked out without data or memory."""

from collections.abc import Mapping
from typing import Any

from imoe.builder.checking import check_config
from imoe.builder.data import accumulation_steps
from imoe.builder.hooks import build_hooks
from imoe.builder.model import construct_model
from imoe.config import Config
from imoe.engine.hook import arrange
from imoe.engine.hooks.expert_bias import bias_balanced
from imoe.layers import count_parameters
from imoe.solver import build_optimizer, build_schedule, plan_groups


def describe_run(config: Config | Mapping[str, Any]) -> str:
    """Check the config, build its model on the meta device, and describe the run."""
    settings = check_config(config)
    assert settings.optimizer is not None and settings.train_data is not None
    try:
        model = construct_model(settings, 0, meta=True)
    except (RuntimeError, NotImplementedError):  # A constructor that reads its tensors needs real ones.
        model = construct_model(settings, 0)
    groups = plan_groups(model, settings.optimizer)
    total, active = count_parameters(model)
    accumulation, batch_size = accumulation_steps(settings, 1), settings.train_data['batch_size']
    iters, epochs = settings.length()
    hooks = arrange(build_hooks(settings, accumulation, bool(bias_balanced(model))))
    policy = {key: value for key, value in (settings.lr_config or {}).items() if key != 'advance_on_skip'}
    if iters:  # Some of a policy's mistakes show only beside the rates and the length.
        build_schedule(policy or None, build_optimizer(model, settings.optimizer, groups=groups), iters)
    rows = {
        'model': type(model).__name__,
        'parameters': f'{total:,} in total, {active:,} active',
        'optimizer': f'{settings.optimizer["type"]}, parameter groups: {len(groups)}',
        'batch': f'{batch_size * accumulation} = {batch_size} x {accumulation} accumulated',
        'length': f'{iters:,} iterations' if iters else f'{epochs} epochs',
        'hooks': ', '.join(hook.name for hook in hooks),
    }
    return '\n'.join(f'{name + ":":<12}{text}' for name, text in rows.items())
