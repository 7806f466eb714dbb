"""Recall in retrieval between images or videos and their captions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from imoe.arguments import PositiveInt
from imoe.errors import ConfigError, UserError
from imoe.evaluation.metric import Metric
from imoe.registry import METRICS

_SCORES_AT_ONCE = 1 << 22


class _Features(NamedTuple):
    """The readable samples of one batch, and how many of the ``targets`` belong to each."""

    inputs: Tensor
    targets: Tensor
    counts: Tensor
    classes: Tensor | None


@METRICS.register_module()
class Recall(Metric):
    """The share of queries with a correct match among their k nearest in the whole dataset, by cosine.

    ``i2t_r1``, ... take images or videos as queries, ``t2i_r1``, ... captions, and ``rmean`` is the mean of
    them all. A wrong match that ties with the best correct one ranks above it. If the batch has ``classes``,
    any match within the class is correct.

    The predictions hold ``input_features`` [batch, width], and ``target_features`` with a row for each of the
    batch's ``captions``, in order.

    Args:
        top_k: The values of k.
    """

    def __init__(self, top_k: Sequence[PositiveInt] = (1, 5, 10)) -> None:
        if not top_k:
            raise ConfigError('top_k', f'found {top_k!r}, expected at least one number.')
        self.top_k = top_k

    def collect(self, predictions: Any, batch: Any) -> _Features:
        if not (isinstance(batch, Mapping) and 'captions' in batch):
            raise UserError('Recall: the data must have captions, as CaptionedImages does.')
        found = predictions if isinstance(predictions, Mapping) else {}
        inputs, targets = found.get('input_features'), found.get('target_features')
        if not (isinstance(inputs, Tensor) and isinstance(targets, Tensor)):
            raise UserError('Recall: the model must return input_features and target_features.')
        counts = torch.tensor([len(captions) for captions in batch['captions']], device=inputs.device)
        wanted = [[rows, inputs.shape[-1]] for rows in (len(counts), int(counts.sum()))]
        shapes = [list(inputs.shape), list(targets.shape)]
        if shapes != wanted:
            raise UserError(
                f'Recall: found features of the shapes {shapes}, expected {wanted}: a row for each sample, '
                'and one for each caption.'
            )
        kept = batch.get('readable', counts > 0)
        return _Features(
            normalize(inputs[kept].float()),
            normalize(targets[kept.repeat_interleave(counts)].float()),
            counts[kept],
            batch['classes'][kept] if 'classes' in batch else None,
        )

    def compute(self, results: list[_Features]) -> dict[str, float]:
        *columns, classes = zip(*results, strict=True)
        inputs, targets, counts = map(torch.cat, columns)
        groups = torch.arange(len(inputs)) if classes[0] is None else torch.cat(classes)
        sides = (inputs, groups), (targets, groups.repeat_interleave(counts))
        values: dict[str, float] = {}
        for name, (queries, candidates) in dict(i2t=sides, t2i=sides[::-1]).items():
            ahead = _wrong_ahead(*queries, *candidates)
            values |= {f'{name}_r{k}': int((ahead < k).sum()) / max(1, len(ahead)) for k in self.top_k}
        return values | {'rmean': sum(values.values()) / len(values)}


def _wrong_ahead(queries: Tensor, groups: Tensor, candidates: Tensor, candidate_groups: Tensor) -> Tensor:
    """For each query, the wrong candidates that score no less than its best correct one."""
    ahead = torch.empty(len(queries))
    step = max(1, _SCORES_AT_ONCE // max(1, len(candidates)))
    for start in range(0, len(queries), step):
        rows = slice(start, start + step)
        scores, correct = queries[rows] @ candidates.T, groups[rows, None] == candidate_groups
        best = scores.where(correct, -math.inf).amax(1)
        wrong = (~((scores < best[:, None]) | correct)).sum(1)
        ahead[rows] = wrong.where(best.isfinite(), math.inf)  # A diverged model must not get a score.
    return ahead
