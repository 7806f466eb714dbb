"""Linear scaling of the learning rate with the batch size (Goyal et al., 2017)."""

from imoe.builder.data import accumulation_steps
from imoe.builder.ready import object_in
from imoe.builder.settings import RunSettings
from imoe.config.settings import Section
from imoe.errors import ConfigError


def check_scaling(settings: RunSettings) -> None:
    if settings.lr_scaling:
        if object_in(settings.optimizer):
            raise ConfigError('auto_scale_lr', 'cannot scale an optimizer that is an object. Set it to None.')
        _scaled(settings.optimizer or {}, 1, 'optimizer')
        _batch_size(settings)


def scaled_optimizer(settings: RunSettings, data_ranks: int) -> Section:
    """The ``optimizer`` section, with the learning rates for this many data-parallel ranks."""
    assert settings.optimizer is not None
    if settings.lr_scaling is None:
        return settings.optimizer
    base = settings.lr_scaling.base_batch_size
    batch_size = _batch_size(settings) * accumulation_steps(settings, data_ranks) * data_ranks
    return _scaled(settings.optimizer, batch_size / base, 'optimizer')


def _batch_size(settings: RunSettings) -> int:
    assert settings.train
    size, *others = sorted({part.batch_size for part in settings.train.parts.values()})
    if others:
        problem = f'needs one batch size, but those of the tasks run from {size} to {others[-1]}.'
        raise ConfigError('auto_scale_lr', f'{problem} Set it to None, and choose optimizer.lr yourself.')
    return size


def _scaled(section: Section, factor: float, key: str) -> Section:
    if section.get('lr') is None:
        raise ConfigError(f'{key}.lr', 'is required, since auto_scale_lr multiplies it.')
    scaled = section | {'lr': section['lr'] * factor}
    if 'lr' in section.get('adamw', {}):  # Muon's companion.
        scaled['adamw'] = _scaled(section['adamw'], factor, f'{key}.adamw')
    if groups := section.get('groups'):
        scaled['groups'] = {
            name: _scaled(group, factor, f'{key}.groups.{name}') for name, group in groups.items()
        }
    return scaled
