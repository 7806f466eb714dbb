"""The count of files that evaluation could not read."""

from typing import Any

from imoe.evaluation.metric import Metric


class UnreadableCount(Metric):
    """``unreadable``: the samples with the label -1 or, without labels, with ``readable`` False.

    The builder adds it for every dataset of images or videos.
    """

    def collect(self, predictions: Any, batch: Any) -> int:
        if 'labels' in batch:
            return int((batch['labels'] < 0).sum())
        return int((~batch['readable']).sum())

    def compute(self, results: list[int]) -> dict[str, float]:
        return {'unreadable': sum(results)}
