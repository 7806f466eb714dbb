"""Which task answers what ``Predictor.predict`` asks about an image or video, and how."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from imoe.arguments import under_key
from imoe.data import read_class_names
from imoe.errors import UserError
from imoe.models.uni_perceiver.captioning import Captioning
from imoe.models.uni_perceiver.classification import Classification
from imoe.models.uni_perceiver.retrieval import Retrieval
from imoe.models.uni_perceiver.task import Task
from imoe.protocols import Prediction

if TYPE_CHECKING:
    from imoe.models.uni_perceiver.model import UniPerceiver


def prediction(
    model: 'UniPerceiver', name: str | None, classes: Sequence[str] | None, texts: Sequence[str] | None
) -> Prediction:
    task = _choose_task(model, name, classes is not None, texts is not None)
    if texts is not None:
        return Prediction(lambda pixels: model.rank(pixels, texts, task.name), texts, task.name)
    if isinstance(task, Captioning):
        return Prediction(lambda pixels: model.caption(pixels, task.name), None, task.name)
    assert isinstance(task, Classification)
    if classes is not None and (model.prompts.settings.fc or model.prompts.settings.labels):
        raise UserError('The model has prompts for each of its trained classes, and can score no others.')
    return _classifying(model, task, classes)


def _classifying(model: 'UniPerceiver', task: Classification, names: Sequence[str] | None) -> Prediction:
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

    return Prediction(logits, classes.names, task.name)


def _choose_task(model: 'UniPerceiver', name: str | None, has_classes: bool, has_texts: bool) -> Task:
    """The one that is named, or else the only one that suits the other options."""
    choices: list[tuple[type, ...]] = [(Classification, Captioning)]
    wanted = 'a Classification or Captioning task. A Retrieval task needs `texts`'
    if has_texts:
        choices, wanted = [(Retrieval,), (Classification,)], 'a Retrieval or Classification task for `texts`'
    elif has_classes:
        choices, wanted = [(Classification,)], 'a Classification task for `classes`'
    tasks = [model.task(each) for each in ([name] if name else model.tasks)]
    for kinds in choices:
        found = [task for task in tasks if isinstance(task, kinds)]
        if len(found) == 1:
            return found[0]
        if found:
            raise UserError(f'Choose a task with `task`: {_listed(found)}.')
    raise UserError(f'The model has {_listed(tasks)}, expected {wanted}.')


def _listed(tasks: list[Task]) -> str:
    return ', '.join(f'{task.name} ({type(task).__name__})' for task in tasks)
