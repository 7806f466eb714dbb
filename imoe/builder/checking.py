"""Find the mistakes in a config that show without data or a model."""

from collections.abc import Mapping
from typing import Any

from imoe.arguments import construct
from imoe.builder.data import check_data
from imoe.builder.hooks import check_hooks
from imoe.builder.lr_scaling import check_scaling
from imoe.builder.model import check_model_settings
from imoe.builder.ready import check_sections, object_in, recorded
from imoe.builder.settings import RunSettings, parse_sections
from imoe.config import Config, dump_config
from imoe.config.imports import import_modules
from imoe.config.loading import explain_stray_keys
from imoe.config.nesting import check_nesting
from imoe.config.settings import Settings
from imoe.errors import ConfigError
from imoe.scopes import import_scope
from imoe.solver import check_optimizer


def check_config(config: Config | Mapping[str, Any], training: bool = True) -> RunSettings:
    """Import the user's modules and parse every key. Without ``training``, its sections may be absent."""
    config = as_config(config)
    try:
        return _check(config.to_dict(), training)
    except ConfigError as error:
        raise explain_stray_keys(error, config, lambda values: _check(values, training)) from None


def as_config(config: Config | Mapping[str, Any]) -> Config:
    check_nesting(dict(config.items()))
    return config if isinstance(config, Config) else Config(dict(config))


def _check(values: dict[str, Any], training: bool) -> RunSettings:
    top_level = Settings.of(values)
    if top_level.custom_imports is not None:
        construct(import_modules, top_level.custom_imports, 'custom_imports')
    import_scope(top_level.default_scope)
    check_sections(values)
    settings = parse_sections(top_level)
    check_model_settings(settings)
    check_data(settings)
    if settings.optimizer is not None and object_in(settings.optimizer) is None:
        check_optimizer(settings.optimizer)
    check_hooks(settings)
    if training:
        for key in ('train_data', 'optimizer'):
            if getattr(settings, key) is None:
                raise ConfigError(key, 'is required for training.')
        if settings.train_tasks and not settings.by_iter:
            raise ConfigError('by_iter', 'must be True, with total_iters: a mix of tasks has no epochs.')
        settings.length()
        check_scaling(settings)
        dump_config(recorded(values))
    return settings
