"""BLEU and CIDEr, in the variants that COCO's caption evaluation (Chen et al., 2015) reports.

The predictions hold ``captions``, a string for each sample. The batch's ``captions`` are the references.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from imoe.errors import UserError
from imoe.evaluation.metric import Metric
from imoe.registry import METRICS

_Words = tuple[str, ...]
_Sample = tuple[str, list[str]]

_ORDERS = (1, 2, 3, 4)
_CLITIC = re.compile(r"(?<=\w)(n't|'(?:[smd]|re|ve|ll))\b")
_TOKEN = re.compile(
    r"""
    '(?:[smd]|re|ve|ll)\b
    | (?:[a-z]\.){2,}                             # u.s.
    | \w+(?:(?:[-/&']|(?<=\d)[.,:](?=\d))\w+)*    # t-shirt, and/or, o'clock, 3.5
    | [^\s.,:;?!'"`\u201c\u201d\u2013\u2014\u2026()\[\]{}-]  # Any sign but punctuation.
    """,
    re.VERBOSE,
)


def split_words(text: str) -> _Words:
    """Lower-case words without punctuation, split much as in the Penn Treebank."""
    text = text.lower().replace('\u2019', "'").replace('\u2018', "'")
    return tuple(_TOKEN.findall(_CLITIC.sub(r' \1', re.sub(r'\bcannot\b', 'can not', text))))


def _ngrams(words: _Words, n: int) -> Counter[_Words]:
    return Counter(words[start : start + n] for start in range(len(words) - n + 1))


class _CaptionMetric(Metric):
    def collect(self, predictions: Any, batch: Any) -> list[_Sample]:
        name = type(self).__name__
        if not (isinstance(batch, Mapping) and 'captions' in batch):
            raise UserError(f'{name}: the data must have captions, as CaptionedImages does.')
        made = predictions.get('captions') if isinstance(predictions, Mapping) else None
        given = batch['captions']
        if not (isinstance(made, list | tuple) and [type(text) for text in made] == [str] * len(given)):
            raise UserError(f'{name}: the model must return captions, a list of one string for each sample.')
        readable = batch['readable'].tolist() if 'readable' in batch else [True] * len(given)
        return [(text, list(own)) for text, own, kept in zip(made, given, readable, strict=True) if kept]

    @staticmethod
    def _split(results: list[list[_Sample]]) -> list[tuple[_Words, list[_Words]]]:
        return [(split_words(text), [*map(split_words, own)]) for part in results for text, own in part]


@METRICS.register_module()
class Bleu(_CaptionMetric):
    """BLEU (Papineni et al., 2002) over the whole dataset, from 0 to 1: ``bleu1`` to ``bleu4``."""

    def compute(self, results: list[list[_Sample]]) -> dict[str, float]:
        samples = self._split(results)
        length = sum(len(words) for words, _ in samples)
        closest = sum(
            min((abs(len(other) - len(words)), len(other)) for other in references)[1]
            for words, references in samples
        )
        brevity = math.exp(min(0, 1 - 1 / _smoothed_ratio(length, closest)))
        values, product = {}, 1.0
        for n in _ORDERS:
            matched = total = 0
            for words, references in samples:
                own, allowed = _ngrams(words, n), Counter[_Words]()
                for reference in references:
                    allowed |= _ngrams(reference, n)
                matched, total = matched + (own & allowed).total(), total + own.total()
            product *= _smoothed_ratio(matched, total)
            values[f'bleu{n}'] = brevity * product ** (1 / n)
        return values


def _smoothed_ratio(part: int, whole: int) -> float:
    """With COCO's guards against zero, which show in the score of a small dataset."""
    return (part + 1e-15) / (whole + 1e-9)


@METRICS.register_module()
class Cider(_CaptionMetric):
    """CIDEr-D (Vedantam et al., 2015), from 0 to 10: ``cider``.

    An n-gram weighs more the fewer samples have it in their references, so a single sample scores 0.
    """

    def compute(self, results: list[list[_Sample]]) -> dict[str, float]:
        samples = self._split(results)
        total = 0.0
        for n in _ORDERS:
            spread = Counter(
                gram for _, references in samples for gram in {g for r in references for g in _ngrams(r, n)}
            )
            for words, references in samples:
                own, norm = _tf_idf(_ngrams(words, n), spread, len(samples))
                for reference in references:
                    other, other_norm = _tf_idf(_ngrams(reference, n), spread, len(samples))
                    # Clipped, and lowered by a difference in length, so that repeating words gains nothing.
                    overlap = sum(
                        min(own[gram], weight) * weight for gram, weight in other.items() if gram in own
                    )
                    penalty = math.exp(-(((len(words) - len(reference)) / 6) ** 2) / 2)
                    if overlap:
                        total += penalty * overlap / (norm * other_norm * len(references))
        return {'cider': 10 * total / (len(_ORDERS) * max(1, len(samples)))}


def _tf_idf(
    counts: Counter[_Words], spread: Counter[_Words], samples: int
) -> tuple[dict[_Words, float], float]:
    """A TF-IDF vector and its length."""
    weights = {gram: count * math.log(samples / max(1, spread[gram])) for gram, count in counts.items()}
    return weights, math.hypot(*weights.values())
