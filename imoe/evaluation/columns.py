"""Any batch, and any model's predictions, as columns with an entry for each sample.

``imoe browse``, ``imoe test --out`` and the confusion matrix read users' data and models through this, by the
names that are usual for labels and scores.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imoe.protocols import HasClassNames, IdentifiesSamples, offers

Columns = dict[str, Any]  # Each is a tensor or a list. The names of nested entries are joined by dots.

LABELS = ('labels', 'label', 'gt_label', 'targets', 'target', 'y', 'data_samples')
SCORES = ('logits', 'pred_score')
FILES = ('file', 'filename', 'path', 'img_path')


def batch_columns(batch: Any, rows: int, only: Collection[str] = ()) -> Columns:
    """Of a tuple, the first item is called ``inputs`` and the last ``labels``. ``only`` limits the names."""
    if isinstance(batch, list | tuple) and not _are_records(batch, rows):
        names = ['inputs', *(f'item {index}' for index in range(1, len(batch) - 1)), 'labels']
        batch = dict(zip(names, batch, strict=False))
    return _columns(batch, rows, '' if _is_record(batch) or _are_records(batch, rows) else 'inputs', only)


def prediction_columns(predictions: Any, rows: int, only: Collection[str] = ()) -> Columns:
    """A bare tensor, or the first item of a tuple, is called ``logits``."""
    if isinstance(predictions, list | tuple) and predictions and isinstance(predictions[0], Tensor):
        predictions = predictions[0]
    columns = _columns(predictions, rows, 'logits' if isinstance(predictions, Tensor) else '', only)
    return {name or 'prediction': column for name, column in columns.items()}


def find(columns: Columns, names: Iterable[str]) -> str | None:
    """The column with the first of these names that there is, at any depth."""
    for name in names:
        for key in columns:
            if key.rpartition('.')[2] == name:
                return key
    return None


def labels_in(columns: Columns, label_keys: Sequence[str] = ()) -> Tensor | None:
    """``label_keys`` come before the usual names. Labels of shape ``[rows, 1]`` become ``[rows]``."""
    key = find(columns, [*label_keys, *LABELS])
    if key is None or not isinstance(columns[key], Tensor):
        return None
    return columns[key].squeeze(1) if columns[key].ndim == 2 else columns[key]


def logits_in(columns: Columns) -> Tensor | None:
    """``[rows, outputs]``. ``pred_score`` holds probabilities, whose logarithms serve."""
    key = find(columns, SCORES)
    scores = columns[key] if key else None
    if not (key and isinstance(scores, Tensor) and scores.is_floating_point() and scores.ndim <= 2):
        return None
    scores = scores.detach().float().reshape(len(scores), -1)
    return scores if key.endswith('logits') else scores.log()


def are_classes(labels: Tensor) -> bool:
    """Whether each sample has one class, rather than a score or several classes."""
    return labels.ndim == 1 and not labels.is_floating_point()


def class_names_of(holder: Any) -> list[str]:
    """Those of a model or a dataset, if it has any."""
    names: Any = ()
    if offers(holder, HasClassNames):
        names = holder.class_names
    elif _is_like_torchvisions(holder):
        names = getattr(holder, 'classes', ())
    return [str(name) for name in names] if isinstance(names, Iterable) else []


def identity_of(dataset: Any, index: int) -> Mapping[str, Any]:
    """What names a sample, such as its ``file``, if the dataset tells."""
    if offers(dataset, IdentifiesSamples):
        return dataset.identify(index)
    samples = getattr(dataset, 'samples', ()) if _is_like_torchvisions(dataset) else ()
    if isinstance(samples, list) and len(samples) == len(dataset):
        match samples[index]:
            case (str() | PurePath() as file, _):
                return {'file': str(file)}
    return {}


def name_classes(count: int, *candidates: Sequence[str]) -> list[str]:
    """The first candidate that names ``count`` classes. Else the first of fewer, filled up with numbers."""
    numbers = [str(index) for index in range(count)]
    named = [list(names) for names in candidates if list(names) != numbers[: len(names)]]
    best = min(
        (names for names in named if len(names) <= count), key=lambda names: len(names) < count, default=[]
    )
    return best + numbers[len(best) :]


def _is_like_torchvisions(dataset: Any) -> bool:
    """Its ``ImageFolder`` has ``classes``, and ``samples`` that pair each file with its class."""
    return hasattr(dataset, 'class_to_idx')


def _is_record(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, 'to_dict')


def _are_records(value: Any, rows: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == rows and all(map(_is_record, value))


def _fields(record: Any) -> Mapping[Any, Any]:
    return record if isinstance(record, Mapping) else record.to_dict()


def _columns(value: Any, rows: int, name: str, only: Collection[str]) -> Columns:
    """Whatever has no entry for each sample is left out."""
    if _are_records(value, rows):
        records = [_fields(record) for record in value]
        value = {key: [record.get(key) for record in records] for key in records[0]}
    if _is_record(value):
        columns: Columns = {}
        for key, item in _fields(value).items():
            columns |= _columns(item, rows, f'{name}.{key}' if name else str(key), only)
        return columns
    if only and name.rpartition('.')[2] not in only:
        return {}
    value = _as_tensor(value)
    if isinstance(value, Tensor):
        return {name: value} if value.shape[:1] == (rows,) else {}
    if isinstance(value, list | tuple) and len(value) == rows:
        return {name: _stacked([_as_tensor(item) for item in value])}
    return {}


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return torch.from_numpy(np.array(value)) if value.dtype.kind in 'biuf' else value.tolist()
    return value


def _stacked(items: list[Any]) -> Any:
    if all(isinstance(item, Tensor) and item.shape == items[0].shape for item in items):
        return torch.stack(items)
    if all(isinstance(item, float) or (isinstance(item, int) and abs(item) < 2**63) for item in items):
        return torch.from_numpy(np.array(items))
    return items
