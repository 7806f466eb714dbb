"""Which hooks the Runner watches for changes to the data and to frozen weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from imoe.builder.hooks import optimizer_hook_class
from imoe.builder.ready import class_of
from imoe.builder.settings import RunSettings
from imoe.engine import Hook

# The arguments of torch's LR schedulers that may list a value for each of the optimizer's groups.
_BY_GROUP = ('base_lr', 'max_lr', 'min_lr', 'lr_lambda', 'base_momentum', 'max_momentum')


def watch_named_hooks(hooks: Sequence[Hook], settings: RunSettings) -> None:
    """Only those that the config names by ``type`` are watched. ``hooks`` are from ``build_hooks``."""
    named = optimizer_hook_class(settings) if _names_optimizer_hook(settings) else None
    for hook in hooks[: len(hooks) - len(settings.hooks)]:
        if type(hook) is not named:
            hook.watched = False


def may_unfreeze(settings: RunSettings) -> bool:
    """Whether the optimizer is to have groups for frozen weights too, which stay empty unless a hook acts."""
    # An entry may name a function, whose hook is yet unknown.
    is_watched = any(vars(class_of(entry.cls)).get('watched', True) for entry in settings.hooks)
    return (is_watched or _names_optimizer_hook(settings)) and not _counts_groups(
        [settings.scheduler, settings.optimizer]
    )


def _names_optimizer_hook(settings: RunSettings) -> bool:
    return 'type' in (settings.optimizer_config or {})


def _counts_groups(section: Any) -> bool:
    if isinstance(section, Mapping):
        is_listed = any(isinstance(section.get(key), list | tuple) for key in _BY_GROUP)
        return is_listed or _counts_groups(list(section.values()))
    return isinstance(section, list | tuple) and any(map(_counts_groups, section))
