"""The rates: their policy, and ``auto_scale_lr``, by which they follow the batch (Goyal et al., 2017)."""

from dataclasses import dataclass

from imoe.arguments import PositiveInt, construct
from imoe.builder.data import accumulation_steps, read_parts
from imoe.builder.ready import object_in
from imoe.config.settings import Section, Settings
from imoe.errors import ConfigError


@dataclass(frozen=True)
class _AutoScale:
    base_batch_size: PositiveInt


def rate_policy(settings: Settings) -> Section | None:
    """``lr_config`` without the key that belongs to its hook."""
    return {
        key: value for key, value in (settings.lr_config or {}).items() if key != 'advance_on_skip'
    } or None


def check_scaling(settings: Settings) -> None:
    if settings.auto_scale_lr is not None:
        construct(_AutoScale, settings.auto_scale_lr, 'auto_scale_lr')
        if object_in(settings.optimizer):
            raise ConfigError('auto_scale_lr', 'cannot scale an optimizer that is an object. Set it to None.')
        _scaled(settings.optimizer or {}, 1, 'optimizer')
        _batch_size(settings)


def scaled_optimizer(settings: Settings, data_ranks: int) -> Section:
    """The ``optimizer`` section, with the rates that this many data-parallel ranks train at."""
    assert settings.optimizer is not None
    if settings.auto_scale_lr is None:
        return settings.optimizer
    base = settings.auto_scale_lr['base_batch_size']
    batch_size = _batch_size(settings) * accumulation_steps(settings, data_ranks) * data_ranks
    return _scaled(settings.optimizer, batch_size / base, 'optimizer')


def _batch_size(settings: Settings) -> int:
    size, *others = sorted({part.batch_size for part in read_parts(settings, 'train_data').values()})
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
