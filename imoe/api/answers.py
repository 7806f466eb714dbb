"""Turns a model's prediction for an image or video into the result of ``Predictor.predict``."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from imoe.arguments import under_key
from imoe.data.files.records import holds_records, suffix_of
from imoe.data.files.tables import lines_of, read_table
from imoe.data.vision.lists import unquote
from imoe.errors import UserError
from imoe.protocols import Predicts, offers
from imoe.storage.reading import read_text

Names = tuple[str, ...] | str  # Or the file that holds them.
Compute = Callable[[Tensor], dict[str, Any]]


class Question(NamedTuple):
    """The options of ``Predictor.predict``."""

    task: str | None
    classes: Names | None
    texts: Names | None
    top_k: int | None


class Answer(NamedTuple):
    """What gives the result for a batch of one file, and the name of the task that it runs."""

    compute: Compute
    task: str | None


def answer_to(question: Question, model: nn.Module, path: str) -> Answer:
    """``path`` is where the model came from, for messages."""
    task, classes, texts, top_k = question
    if classes is not None and texts is not None:
        raise UserError('Give `classes` or `texts`, not both.')
    if not offers(model, Predicts):
        raise UserError(f'{path} holds a {type(model).__name__}, which labels no images or videos.')
    with under_key('texts'):
        lines = read_texts(texts) if isinstance(texts, str) else texts
    compute, candidates, task = model.prediction(task, classes, lines)
    if candidates is not None:
        return Answer(_ranking(compute, 'classes' if texts is None else 'texts', candidates, top_k), task)
    if top_k:
        raise UserError(f'`top_k` does not apply to the task {task!r}, which writes one caption.')
    return Answer(lambda pixels: {'caption': compute(pixels)[0]}, task)


def read_texts(path: str) -> list[str]:
    """One in each line, or the column ``text`` of a table."""
    if holds_records(path):
        return [row.cells[0] for row in read_table(path, ['text'], header=True)]
    lines = [line.strip() for line in lines_of(read_text(path)) if line.strip()]
    if lines and suffix_of(path) in ('.csv', '.tsv'):
        if 'text' in re.split(r'\s*["\t;,|]\s*', lines[0].casefold()):
            return [row.cells[0] for row in read_table(path, ['text'], header=True) if row.cells[0]]
        return [unquote(line) for line in lines]
    return lines


def _ranking(
    logits: Callable[[Tensor], Tensor], key: str, names: Sequence[str], top_k: int | None
) -> Compute:
    if len(names) < 2:
        found = (
            f'only the {"class" if key == "classes" else "text"} {names[0]!r:.80}' if names else 'no texts'
        )
        raise UserError(f'Found {found}, expected two or more to choose from.')

    def compute(pixels: Tensor) -> dict[str, Any]:
        best = logits(pixels)[0].softmax(-1).topk(min(top_k or 5, len(names)))
        return {key: [names[index] for index in best.indices.tolist()], 'probabilities': best.values.tolist()}

    return compute
