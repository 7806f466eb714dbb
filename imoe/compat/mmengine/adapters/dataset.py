"""MMEngine's ``BaseDataset`` and its wrappers. Hooks get the dataset itself, so it is not wrapped."""

import inspect
from collections.abc import Callable
from typing import Any

from mmengine.dataset import default_collate

from imoe import scopes
from imoe.compat.mmengine.adapters.building import building, factory
from imoe.protocols import Collates, HasClassNames, offers


def adapt(target: Callable[..., Any]) -> Callable[..., Any]:
    is_mmengines = inspect.isclass(target) and hasattr(target, 'full_init')
    return factory(target) if is_mmengines else target


def adapt_object(dataset: Any) -> None:
    """Read the annotations now, despite ``lazy_init``, or each worker would read them again."""
    if hasattr(dataset, 'full_init'):
        with building(type(dataset).__name__):
            dataset.full_init()
    if not offers(dataset, Collates):
        dataset.collate = default_collate  # Like torch's, but it leaves data samples in a list.
    classes = getattr(dataset, 'metainfo', {}).get('classes')
    if classes and not offers(dataset, HasClassNames):
        dataset.class_names = list(map(str, classes))
    dataset._default_scope = _ScopeInWorkers(scopes.current_scope())


class _ScopeInWorkers:
    """Sets the default scope where it is unpickled: in a loader worker that was spawned, not forked."""

    def __init__(self, scope: str) -> None:
        self.scope = scope

    def __setstate__(self, state: dict[str, str]) -> None:
        self.scope = state['scope']
        scopes.set_scope(self.scope)

    def __deepcopy__(self, memo: dict) -> '_ScopeInWorkers':
        return self
