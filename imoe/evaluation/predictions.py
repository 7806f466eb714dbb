"""What a model predicts for each sample, as ``imoe test --out`` writes it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils._pytree import tree_map_only

from imoe.evaluation.columns import (
    FILES,
    LABELS,
    Columns,
    are_classes,
    batch_columns,
    find,
    identity_of,
    labels_in,
    logits_in,
    name_classes,
    prediction_columns,
)
from imoe.protocols import SkipsUnreadable, offers

_SCORES_AT_ONCE = 1 << 22


class BatchPredictions(NamedTuple):
    """One batch, as small as it can be made before the whole dataset is known.

    Attributes:
        columns: By the keys of a record.
        classes: If ``label`` and ``prediction`` number classes, how many there are.
        features: In retrieval, those of the samples and of all their captions.
    """

    columns: Columns
    classes: int = 0
    features: tuple[Tensor, Tensor] | None = None


def read_predictions(
    predictions: Any, batch: Any, rows: int, label_keys: Sequence[str]
) -> BatchPredictions | None:
    """None if the model gave nothing for each sample."""
    given = batch_columns(batch, rows)
    made = prediction_columns(predictions, rows)
    labels = labels_in(given, label_keys)
    if labels is None and 'labels' in made:  # The rows are tokens, which only happen to be as many.
        return None
    columns = {'file': given[key]} if (key := find(given, FILES)) else {}
    if key := find(given, ['text', 'texts']):
        columns['text'] = given[key]
    if 'readable' in given:
        columns['readable'] = given['readable']
    if 'captions' in given:
        columns['label'] = given['captions']
    elif labels is not None and labels.ndim <= 2:
        columns['label'] = labels

    logits = logits_in(made)
    if 'captions' in made:
        return BatchPredictions(columns | {'prediction': made['captions']})
    if 'input_features' in made and 'captions' in given and 'target_features' in predictions:
        return BatchPredictions(columns, features=(made['input_features'], predictions['target_features']))
    if logits is not None and logits.shape[1] > 1 and (labels is None or are_classes(labels)):
        scores = logits.softmax(1).amax(1)
        return BatchPredictions(columns | {'prediction': logits.argmax(1), 'score': scores}, logits.shape[1])
    if logits is not None:
        return BatchPredictions(columns | {'prediction': logits.squeeze(1)})
    own = {name: column for name, column in made.items() if _is_plain(column) and name not in LABELS}
    return BatchPredictions(columns | own) if own else None


def records(
    batches: Sequence[BatchPredictions], dataset: Any, *names: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """One for each sample of ``dataset``, from all its batches. ``names`` are as for ``name_classes``."""
    rows = [row for batch in batches for row in _rows(batch.columns)]
    class_names = name_classes(batches[0].classes, *names)
    if class_names:
        _name_classes(rows, class_names, marks_unreadable=offers(type(dataset), SkipsUnreadable))
    features = [batch.features for batch in batches if batch.features]
    if features:
        _retrieve(rows, *(torch.cat(side) for side in zip(*features, strict=True)))
    for index, row in enumerate(rows):
        identity = identity_of(dataset, index)
        if not row.pop('readable', True):
            row = {'unreadable': True}
        finite = tree_map_only(float, lambda x: x if math.isfinite(x) else None, row)  # JSON has no NaN.
        yield {'index': index, **identity, **{key: finite[key] for key in row if key not in identity}}


def _is_plain(column: Any) -> bool:
    """Whether each sample has one number or one string."""
    return column.ndim == 1 if isinstance(column, Tensor) else all(isinstance(item, str) for item in column)


def _rows(columns: Columns) -> list[dict[str, Any]]:
    lists = [column.tolist() if isinstance(column, Tensor) else column for column in columns.values()]
    return [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]


def _name_classes(rows: list[dict[str, Any]], names: list[str], marks_unreadable: bool) -> None:
    """Classes that have no names stay numbers."""
    shown: Sequence[Any] = names if names != name_classes(len(names)) else range(len(names))
    for row in rows:
        row['prediction'] = shown[row['prediction']] if math.isfinite(row['score']) else None
        label = row.get('label')
        if isinstance(label, int) and label < 0:
            row.update(label=None, readable=not marks_unreadable)
        elif isinstance(label, int) and label < len(names):
            row['label'] = shown[label]


def _retrieve(rows: list[dict[str, Any]], inputs: Tensor, targets: Tensor) -> None:
    """Give each sample the nearest caption of all readable samples, as ``Recall`` ranks them."""
    captions = [caption for row in rows for caption in row['label']]
    ignored = torch.tensor([not row.get('readable', True) for row in rows for _ in row['label']])
    inputs, targets = normalize(inputs.float()), normalize(targets.float())
    step = max(1, _SCORES_AT_ONCE // len(targets))
    for start in range(0, len(rows), step):
        scores, places = (inputs[start : start + step] @ targets.T).masked_fill(ignored, -math.inf).max(1)
        for row, place, score in zip(
            rows[start : start + step], places.tolist(), scores.tolist(), strict=True
        ):
            row.update(prediction=captions[place] if math.isfinite(score) else None, score=score)
