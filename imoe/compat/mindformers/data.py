"""MindFormers' ``train_dataset``."""

from typing import Any

from imoe.compat.table import Keys
from imoe.errors import ConfigError

_TRANSFORMS = 'train_dataset.transforms'
_COPY = 'train_dataset_task.dataset_config'
_IMAGENET = dict(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
_MISTYPED_GREEN = dict(mean=0.465, std=0.244)
_CROP_DEFAULTS = dict(scale=(0.08, 1), ratio=(3 / 4, 4 / 3), interpolation='bicubic')
_INTERPOLATIONS = dict(cubic='bicubic', linear='bilinear')


def train_data(keys: Keys) -> dict[str, Any]:
    """The section ``train_data``, with the whole batch of one device."""
    _check_masks(keys)
    _check_copy(keys)
    files = keys['train_dataset.data_loader.dataset_dir']
    section = dict(
        dataset=dict(type='LabelledImages', files=files, labelled=False, **_pipeline(keys)),
        batch_size=keys['runner_config.batch_size'],
    )
    if workers := keys['train_dataset.num_parallel_workers']:
        section['num_workers'] = workers
    if not keys['train_dataset.data_loader.shuffle']:
        section['shuffle'] = False
    if keys['train_dataset.drop_remainder']:
        section['drop_last'] = True
    return section


def _check_copy(keys: Keys) -> None:
    """The task's ``dataset_config`` is an alias of ``train_dataset``, unless someone has written it out."""
    if _COPY in keys and keys.peek(_COPY) != keys.peek('train_dataset'):
        keys.report.warnings.append(f'{_COPY} differs from train_dataset, which is the one that is read.')


def _check_masks(keys: Keys) -> None:
    for name, own in dict(input_size='image_size', patch_size='patch_size', mask_ratio='mask_ratio').items():
        if (key := f'train_dataset.mask_policy.{name}') in keys:
            _check_equal(keys, key, f'model.model_config.{own}')


def _check_equal(keys: Keys, key: str, other: str) -> None:
    if (value := keys[key]) != (wanted := keys.peek(other)):
        raise ConfigError(key, f'found {value!r:.80}, expected the same as {other} ({wanted}).')


def _pipeline(keys: Keys) -> dict[str, Any]:
    transforms: list[dict[str, Any]] = []
    statistics = None
    for entry in keys.children(_TRANSFORMS):
        if f'{entry}.type' not in keys:
            raise ConfigError(f'{entry}.type', 'is required.')
        kind = keys.peek(f'{entry}.type')
        if kind == 'RandomCropDecodeResize':
            transforms.append(_crop(keys, entry))
        elif kind == 'RandomHorizontalFlip':
            prob = keys[f'{entry}.prob']
            transforms.append(dict(type='RandomFlip') | ({} if prob == 0.5 else dict(prob=prob)))
        elif kind == 'Normalize':
            if statistics is not None:
                keys.refuse(f'{entry}.type', 'pictures are normalised only once')
            statistics = _statistics(keys, entry)
        elif kind != 'HWC2CHW':
            keys.refuse(f'{entry}.type', "of MindFormers' transforms, only MAE's four are translated")
    if not any(transform['type'] == 'RandomResizedCrop' for transform in transforms):
        raise ConfigError(_TRANSFORMS, 'needs a RandomCropDecodeResize, which gives all pictures one size.')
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
    return {name: value for name, value in crop.items() if value != _CROP_DEFAULTS.get(name)}


def _statistics(keys: Keys, entry: str) -> dict[str, Any]:
    """The file's ``mean`` and ``std`` for pixels from 0 to 1, where they are not ImageNet's."""
    statistics = {}
    for name, usual in _IMAGENET.items():
        given = keys[f'{entry}.{name}']
        values = tuple(round(value / 255, 12) for value in given)
        if values[1] == _MISTYPED_GREEN[name]:
            keys.report.warnings.append(
                f"{entry}.{name}: green's {given[1]} is used as written, but looks mistyped. "
                f"ImageNet's is {usual[1] * 255:g}."
            )
        if values != usual:
            statistics[name] = values
    return statistics
