"""How a Hugging Face folder says that images are prepared for its model."""

from typing import Any

from imoe.pretrained.adapter import require_supported
from imoe.pretrained.folders import local_folder, naming, read_object
from imoe.protocols import PreparesFiles
from imoe.registry import DATASETS

_FILE = 'preprocessor_config.json'
_FILTERS = {0: 'nearest', 2: 'bilinear', 3: 'bicubic'}  # By Pillow's numbers.
_FIXED = {'do_resize': True, 'do_rescale': True, 'rescale_factor': 1 / 255, 'do_normalize': True}


def image_processor(path: str) -> PreparesFiles | None:
    """A dataset that does what the folder's ViT or BEiT image processor does, if it has one."""
    file = local_folder(path, _FILE) / _FILE
    if not file.is_file():
        return None
    config = read_object(file)
    with naming(file):
        for key, value in _FIXED.items():
            require_supported(key, config.get(key, value), value)
        resample = config.get('resample', 2)  # Older files leave out what is ViT's default.
        require_supported('resample', resample, *_FILTERS)
        transforms = [dict(type='Resize', size=_size(config, 'size'), interpolation=_FILTERS[resample])]
        if config.get('do_center_crop'):
            transforms.append(dict(type='CenterCrop', size=_size(config, 'crop_size')))
        statistics = {key: config.get(f'image_{key}', [0.5] * 3) for key in ('mean', 'std')}
        return DATASETS.build(
            dict(type='LabelledImages', files=None, transforms=transforms, **statistics), ''
        )


def _size(config: dict[str, Any], key: str) -> list[Any]:
    size = config.get(key, 224)
    if not isinstance(size, dict):
        return [size, size]
    require_supported(key, sorted(size), ['height', 'width'])
    return [size['height'], size['width']]
