"""Captions, rankings and class scores from a model alone, and which of its tasks gives them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from imoe.arguments import under_key
from imoe.data import read_class_names
from imoe.errors import UserError
from imoe.layers.modules import in_evaluation_mode
from imoe.models.uni_perceiver.captioning import Captioning
from imoe.models.uni_perceiver.classification import Classification
from imoe.models.uni_perceiver.retrieval import Retrieval, text_features, visual_features
from imoe.models.uni_perceiver.task import Task
from imoe.protocols import Prediction

if TYPE_CHECKING:
    from imoe.models.uni_perceiver.model import UniPerceiver

_FOR_TEXTS = 'a Retrieval or Classification task for `texts`'


def caption(model: 'UniPerceiver', pixels: Tensor, name: str | None) -> list[str]:
    task = _choose_task(model, name, [Captioning], 'a Captioning task')
    with _evaluating(model):
        return model(pixels.to(model.device), task=task.name).predictions['captions']


def rank(model: 'UniPerceiver', pixels: Tensor, texts: Sequence[str], name: str | None) -> Tensor:
    if isinstance(texts, str) or not texts:
        raise UserError(f'Found the texts {texts!r:.80}, expected a list of one or more.')
    task = _choose_task(model, name, [Retrieval, Classification], _FOR_TEXTS)
    model.prompts.check_candidates(task.name, None)
    with _evaluating(model):
        inputs = visual_features(model, task, pixels.to(model.device))
        return task.logits(model, inputs, text_features(model, task, texts))


def prediction(
    model: 'UniPerceiver', name: str | None, classes: Sequence[str] | None, texts: Sequence[str] | None
) -> Prediction:
    if texts is not None:
        task = _choose_task(model, name, [Retrieval, Classification], _FOR_TEXTS)
        return Prediction(lambda pixels: model.rank(pixels, texts, task.name), texts, task.name)
    if classes is not None:
        task = _choose_task(model, name, [Classification], 'a Classification task for `classes`')
        if model.prompts.settings.fc or model.prompts.settings.labels:
            raise UserError('The model has prompts for each of its trained classes, and can score no others.')
    else:
        wanted = 'a Classification or Captioning task (a Retrieval task needs `texts`)'
        task = _choose_task(model, name, [Classification | Captioning], wanted)
    if isinstance(task, Classification):
        return _classifying(model, task, classes)
    return Prediction(lambda pixels: model.caption(pixels, task.name), None, task.name)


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


def _choose_task(model: 'UniPerceiver', name: str | None, kinds: Sequence[Any], wanted: str) -> Task:
    """The named task, or else the only one of the first of the ``kinds`` that the model has."""
    tasks = [model.task(name)] if name else [model.task(key) for key in model.tasks]
    for kind in kinds:
        found = [task for task in tasks if isinstance(task, kind)]
        if len(found) > 1:
            raise UserError(f'Several tasks suit, so one must be named with `task`: {_listed(found)}.')
        if found:
            return found[0]
    raise UserError(f'This needs {wanted}, but found {_listed(tasks)}.')


def _listed(tasks: list[Task]) -> str:
    return ', '.join(f'{task.name} ({type(task).__name__})' for task in tasks)


@contextmanager
def _evaluating(model: 'UniPerceiver') -> Iterator[None]:
    # Each call of eval() drops the features of the vocabulary, which can otherwise stay from call to call.
    training = any(module.training for module in model.modules())
    with in_evaluation_mode(model) if training else nullcontext(), torch.no_grad():
        yield
