"""Captions and rankings from a model alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from imoe.errors import UserError
from imoe.layers.modules import in_evaluation_mode
from imoe.models.uni_perceiver.captioning import Captioning
from imoe.models.uni_perceiver.classification import Classification
from imoe.models.uni_perceiver.retrieval import Retrieval, text_features, visual_features
from imoe.models.uni_perceiver.task import Task

if TYPE_CHECKING:
    from imoe.models.uni_perceiver.model import UniPerceiver


def caption(model: 'UniPerceiver', pixels: Tensor, name: str | None) -> list[str]:
    task = _choose(model, name, (Captioning,))
    with _evaluating(model):
        return model(pixels.to(model.device), task=task.name).predictions['captions']


def rank(model: 'UniPerceiver', pixels: Tensor, texts: Sequence[str], name: str | None) -> Tensor:
    if isinstance(texts, str) or not texts:
        raise UserError(f'Found the texts {texts!r:.80}, expected a list of one or more.')
    task = _choose(model, name, (Retrieval, Classification))
    model.prompts.check_candidates(task.name, None)
    with _evaluating(model):
        inputs = visual_features(model, task, pixels.to(model.device))
        return task.logits(model, inputs, text_features(model, task, texts))


def _choose(model: 'UniPerceiver', name: str | None, kinds: tuple[type[Task], ...]) -> Task:
    """The named task, or else the only one of the first of the ``kinds`` that the model has."""
    tasks = [model.task(key) for key in (model.tasks if name is None else [name])]
    for kind in kinds:
        found = [task for task in tasks if isinstance(task, kind)]
        if len(found) > 1:
            names = ', '.join(task.name for task in found)
            raise UserError(f'The model has the {kind.__name__} tasks {names}, so one must be named.')
        if found:
            return found[0]
    wanted = ' or '.join(kind.__name__ for kind in kinds)
    given = ', '.join(f'{task.name} ({type(task).__name__})' for task in tasks)
    raise UserError(f'This needs a {wanted} task, but found {given}.')


@contextmanager
def _evaluating(model: 'UniPerceiver') -> Iterator[None]:
    # Each call of eval() drops the features of the vocabulary, which can otherwise stay from call to call.
    training = any(module.training for module in model.modules())
    with in_evaluation_mode(model) if training else nullcontext(), torch.no_grad():
        yield
