"""Which part of a model answers a question about an image or video, and how."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from imoe.arguments import under_key
from imoe.data import read_class_names
from imoe.data.files.records import holds_records, suffix_of
from imoe.data.files.tables import lines_of, read_table
from imoe.data.vision.lists import unquote
from imoe.errors import UserError
from imoe.models import UniPerceiver, ViTClassifier
from imoe.models.uni_perceiver import Captioning, Classification, Retrieval, Task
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
    _, classes, texts, top_k = question
    if classes is not None and texts is not None:
        raise UserError('Give `classes` or `texts`, not both.')
    if isinstance(model, ViTClassifier):
        if question != Question(None, None, None, top_k):
            raise UserError(f'{path} holds a ViTClassifier, whose classes are fixed by its training.')
        names = model.class_names or [str(index) for index in range(model.num_classes)]
        return Answer(
            _ranking(lambda x: model(pixels=x).predictions['logits'], 'classes', names, top_k), None
        )
    if not isinstance(model, UniPerceiver):
        raise UserError(f'{path} holds a {type(model).__name__}, which labels no images or videos.')
    task = _task(question, model, path)
    if texts is not None:
        with under_key('texts'):
            lines = read_texts(texts) if isinstance(texts, str) else [*texts]
        return Answer(_ranking(lambda x: model.rank(x, lines, task.name), 'texts', lines, top_k), task.name)
    if isinstance(task, Captioning):
        if top_k:
            raise UserError(f'`top_k` does not apply to the task {task.name!r}, which writes one caption.')
        return Answer(lambda x: {'caption': model.caption(x, task.name)[0]}, task.name)
    assert isinstance(task, Classification)
    if classes is not None and (model.prompts.settings.fc or model.prompts.settings.labels):
        raise UserError(f'{path} has prompts for each of its trained classes, and can score no others.')
    return Answer(_classifying(model, task, classes, top_k), task.name)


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


def _classifying(
    model: UniPerceiver, task: Classification, names: Names | None, top_k: int | None
) -> Compute:
    """The task has other classes only for the length of a call, since the next may ask for its own."""
    kept = task.trained, task.evaluated
    if names is not None:
        with under_key('classes'):
            tokenizer = model.vocabulary.tokenizer
            task.set_classes(model, read_class_names(names, tokenizer) if isinstance(names, str) else names)
    classes = task.classes
    task.trained, task.evaluated = kept

    def logits(pixels: Tensor) -> Tensor:
        before, task.evaluated = task.evaluated, classes
        try:
            return model(pixels=pixels, task=task.name).predictions['logits']
        finally:
            task.evaluated = before

    return _ranking(logits, 'classes', classes.names, top_k)


def _task(question: Question, model: UniPerceiver, path: str) -> Task:
    """The one that is named, or else the only one that suits the other options."""
    choices: list[tuple[type, ...]] = [(Classification, Captioning)]
    wanted = 'a Classification or Captioning task. A Retrieval task needs `texts`'
    if question.texts is not None:
        choices, wanted = [(Retrieval,), (Classification,)], 'a Retrieval or Classification task for `texts`'
    elif question.classes is not None:
        choices, wanted = [(Classification,)], 'a Classification task for `classes`'
    tasks = [model.task(name) for name in ([question.task] if question.task else model.tasks)]
    for kinds in choices:
        if len(found := [task for task in tasks if isinstance(task, kinds)]) == 1:
            return found[0]
        if found:
            raise UserError(f'Choose a task with `task`: {_listed(found)}.')
    raise UserError(f'{path}: found {_listed(tasks)}, expected {wanted}.')


def _listed(tasks: list[Task]) -> str:
    return ', '.join(f'{task.name} ({type(task).__name__})' for task in tasks)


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
