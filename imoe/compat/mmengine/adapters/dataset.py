"""MMEngine's ``BaseDataset`` and its wrappers. Hooks get the dataset itself, so it is not wrapped."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from mmengine.dataset import BaseDataset, Compose, default_collate
from torch import Tensor

from imoe import scopes
from imoe.compat.mmengine.adapters.building import building, factory
from imoe.errors import UserError
from imoe.protocols import Collates, HasClassNames, IdentifiesSamples, offers
from imoe.registry import DATASETS


def adapt(target: Callable[..., Any]) -> Callable[..., Any]:
    if not (inspect.isclass(target) and hasattr(target, 'full_init')) or _is_written_for_imoe(target):
        return target
    build = factory(target)
    vars(build).update(without_data=ImageFiles.without_data, prepare=ImageFiles.prepare)
    return build


def adapt_object(dataset: Any) -> None:
    """Read the annotations now, despite ``lazy_init``, or each worker would read them again."""
    if _is_written_for_imoe(type(dataset)):
        return
    if hasattr(dataset, 'full_init'):
        with building(type(dataset).__name__):
            dataset.full_init()
    if not offers(dataset, Collates):
        dataset.collate = default_collate  # Like torch's, but it leaves data samples in a list.
    classes = getattr(dataset, 'metainfo', {}).get('classes')
    if classes and not offers(dataset, HasClassNames):
        dataset.class_names = list(map(str, classes))
    if hasattr(dataset, 'get_data_info') and not offers(dataset, IdentifiesSamples):
        dataset.identify = functools.partial(_identify, dataset)
    if isinstance(dataset, BaseDataset) and not hasattr(dataset, 'build_pipeline'):
        dataset.build_pipeline = Compose
    dataset._default_scope = _ScopeInWorkers(scopes.current_scope())


def _is_written_for_imoe(cls: type) -> bool:
    """One of imoe's registry with a length of its own may have no annotations to read."""
    has_own_length = getattr(cls, '__len__', None) is not BaseDataset.__len__
    return has_own_length and cls in DATASETS.module_dict.values()


def _identify(dataset: Any, index: int) -> dict[str, str]:
    info = dataset.get_data_info(index)
    file = info.get('img_path') or info.get('filename')
    return {'file': str(file)} if file else {}


class ImageFiles:
    """Sends any image file through the ``pipeline`` of a dataset's config, for ``imoe predict``."""

    def __init__(self, pipeline: list[Any]) -> None:
        with building('The pipeline'):
            self._pipeline = Compose(pipeline)

    @classmethod
    def without_data(cls, section: Mapping[str, Any]) -> 'ImageFiles':
        inner = section.get('dataset') or next(iter(section.get('datasets', ())), None)
        return cls.without_data(inner) if inner else cls(section.get('pipeline', []))

    def prepare(self, path: str | os.PathLike) -> Tensor:
        try:
            with building('The pipeline'):
                sample = self._pipeline({'img_path': os.fspath(path), 'gt_label': 0})
        except UserError as error:
            raise UserError(f'Cannot prepare {path}: {error}') from None
        inputs = sample.get('inputs') if isinstance(sample, Mapping) else None
        if not isinstance(inputs, Tensor):
            raise UserError(f"The pipeline gives no tensor as 'inputs' for {path}.")
        return inputs


class _ScopeInWorkers:
    """Sets the default scope where it is unpickled: in a loader worker that was spawned, not forked."""

    def __init__(self, scope: str) -> None:
        self.scope = scope

    def __setstate__(self, state: dict[str, str]) -> None:
        self.scope = state['scope']
        scopes.set_scope(self.scope)

    def __deepcopy__(self, memo: dict) -> '_ScopeInWorkers':
        return self
