"""MindFormers' ``train_dataset``."""

from typing import Any

from imoe.compat.table import Keys
from imoe.compat.tree import without_defaults
from imoe.errors import ConfigError

_TRANSFORMS = 'train_dataset.transforms'
_COPY = 'train_dataset_task.dataset_config'
_IMAGENET = dict(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
_MISTYPED_GREEN = dict(mean=0.465, std=0.244)
_INTERPOLATIONS = dict(cubic='bicubic', linear='bilinear')


def train_data(keys: Keys) -> dict[str, Any]:
    """The section ``train_data``, with the whole batch of one device."""
    for name, own in dict(input_size='image_size', patch_size='patch_size', mask_ratio='mask_ratio').items():
        if f'train_dataset.mask_policy.{name}' in keys:
            _check_equal(keys, f'train_dataset.mask_policy.{name}', f'model.model_config.{own}')
    # It is an alias of train_dataset, unless someone has written it out.
    if _COPY in keys and keys.peek(_COPY) != keys.peek('train_dataset'):
        keys.warn(f'{_COPY} differs from train_dataset, which is the one that is read.')
    files = keys['train_dataset.data_loader.dataset_dir']
    dataset = dict(type='LabelledImages', files=files, labelled=False, **_pipeline(keys))
    return dict(dataset=dataset, **keys.copy_to('train_data'))


def item_types(keys: Keys, key: str) -> dict[str, Any]:
    """The ``type`` of each item of a list, by the item's key."""
    for item in keys.children(key):
        if f'{item}.type' not in keys:
            raise ConfigError(f'{item}.type', 'is required.')
    return {item: keys.peek(f'{item}.type') for item in keys.children(key)}


def _check_equal(keys: Keys, key: str, other: str) -> None:
    if keys[key] != keys.peek(other):
        keys.reject(key, f'the same as {other} ({keys.peek(other)})')


def _pipeline(keys: Keys) -> dict[str, Any]:
    transforms: list[dict[str, Any]] = []
    statistics = None
    for entry, kind in item_types(keys, _TRANSFORMS).items():
        keys.require(f'{entry}.type')
        if kind == 'RandomCropDecodeResize':
            transforms.append(_crop(keys, entry))
        elif kind == 'RandomHorizontalFlip':
            transforms.append(dict(type='RandomFlip', **keys.copy_to('RandomFlip', entry)))
        elif kind == 'Normalize':
            if statistics is not None:
                keys.refuse(f'{entry}.type', 'images are normalised only once')
            statistics = _statistics(keys, entry)
    if not any(transform['type'] == 'RandomResizedCrop' for transform in transforms):
        raise ConfigError(_TRANSFORMS, 'needs a RandomCropDecodeResize, which gives all images one size.')
    if statistics is None:  # The model sees values from 0 to 255.
        statistics = dict(mean=(0, 0, 0), std=(1 / 255,) * 3)
    return dict(transforms=transforms, **statistics)


def _crop(keys: Keys, entry: str) -> dict[str, Any]:
    _check_equal(keys, f'{entry}.size', 'model.model_config.image_size')
    method = keys[f'{entry}.interpolation']
    crop = dict(
        type='RandomResizedCrop',
        size=keys[f'{entry}.size'],
        scale=tuple(keys[f'{entry}.scale']),
        ratio=tuple(keys[f'{entry}.ratio']),
        interpolation=_INTERPOLATIONS.get(method, method),
    )
    return without_defaults(crop, scale=(0.08, 1), ratio=(3 / 4, 4 / 3), interpolation='bicubic')


def _statistics(keys: Keys, entry: str) -> dict[str, Any]:
    """The file's ``mean`` and ``std`` for pixels from 0 to 1, where they are not ImageNet's."""
    statistics = {}
    for name, usual in _IMAGENET.items():
        given = keys[f'{entry}.{name}']
        values = tuple(round(value / 255, 12) for value in given)
        if values[1] == _MISTYPED_GREEN[name]:
            keys.warn(
                f"{entry}.{name}: green's {given[1]} is used as written, but looks mistyped. "
                f"ImageNet's is {usual[1] * 255:g}."
            )
        if values != usual:
            statistics[name] = values
    return statistics
