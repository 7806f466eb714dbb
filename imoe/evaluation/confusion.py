"""How often each class was taken for each other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from imoe.evaluation.columns import (
    LABELS,
    SCORES,
    are_classes,
    batch_columns,
    labels_in,
    logits_in,
    name_classes,
    prediction_columns,
)


class Guesses(NamedTuple):
    """The label and the predicted class of each sample of a batch, and the number of classes."""

    labels: Tensor
    predicted: Tensor
    classes: int


def read_guesses(predictions: Any, batch: Any, rows: int, label_keys: Sequence[str]) -> Guesses | None:
    """None unless each sample has logits and one class. It needs no host sync."""
    logits = logits_in(prediction_columns(predictions, rows, SCORES))
    if logits is None or logits.shape[1] < 2:
        return None
    labels = labels_in(batch_columns(batch, rows, [*label_keys, *LABELS]), label_keys)
    if labels is None or not are_classes(labels):
        return None
    return Guesses(labels.long(), logits.argmax(1), logits.shape[1])


def confusion_matrix(batches: Sequence[Guesses | None], *names: Sequence[str]) -> dict[str, list] | None:
    """``class_names``, and ``[label, prediction, count]`` for the ``cells`` that are not 0.

    Labels below 0 are left out. It is None unless all batches were classified among the same classes.
    """
    found = [batch for batch in batches if batch is not None]
    if len(found) < len(batches) or len({batch.classes for batch in found}) != 1:
        return None
    classes = found[0].classes
    labels = torch.cat([batch.labels for batch in found])
    predicted = torch.cat([batch.predicted for batch in found])
    if not 0 <= labels.max() < classes:
        return None
    codes, counts = (labels * classes + predicted)[labels >= 0].unique(return_counts=True)
    cells = torch.stack([codes // classes, codes % classes, counts], 1)
    return {'class_names': name_classes(classes, *names), 'cells': cells.tolist()}
