"""Images and videos, compared with the names of their classes."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from imoe.arguments import Fraction
from imoe.errors import UserError
from imoe.logs import logger
from imoe.models.uni_perceiver.attributes import Attributes, Segment
from imoe.models.uni_perceiver.targets import TargetSet
from imoe.models.uni_perceiver.task import Task
from imoe.protocols import HasClassNames, ModelOutput, offers
from imoe.registry import TASKS

if TYPE_CHECKING:
    from imoe.models.uni_perceiver.model import UniPerceiver


@TASKS.register_module()
class Classification(Task):
    """Scores an image or a clip against the ``class_names`` of its dataset.

    Args:
        label_smoothing: The fraction of a label that is spread over all classes, in training.
        split_targets: In training, each rank encodes a shard of the names instead of all.

    Attributes:
        trained: The classes of the training data.
        evaluated: The classes that evaluation mode uses, if they are others.
    """

    input_attributes = Attributes(input_has_vision=True, targets_have_text=True, is_visual=True)
    target_attributes = input_attributes._replace(is_visual=False, is_text=True, is_target=True)

    def __init__(self, label_smoothing: Fraction = 0.0, split_targets: bool = False, **kwargs: Any) -> None:
        super().__init__(label_smoothing=label_smoothing, **kwargs)
        self.split_targets = self.needs_all_ranks = split_targets
        self.trained: TargetSet | None = None
        self.evaluated: TargetSet | None = None

    @property
    def classes(self) -> TargetSet:
        """What the logits stand for in the present mode."""
        classes = self.trained if self.training else self.evaluated or self.trained
        if classes is None:
            raise UserError(f'The task {self.name!r} has no class names yet. Call set_classes first.')
        return classes

    def set_classes(self, model: 'UniPerceiver', names: Sequence[str]) -> None:
        """Score against these names from now on."""
        self.trained, self.evaluated = _target_set(model, names), None

    def forward(self, model: 'UniPerceiver', pixels: Tensor, labels: Tensor | None = None) -> ModelOutput:
        """The loss, and ``predictions['logits']`` of shape ``[batch, classes]``.

        Args:
            model: The encoder.
            pixels: Images ``[batch, 3, H, W]``, clips ``[batch, frames, 3, H, W]``, or several views of each
                video, ``[batch, views, frames, 3, H, W]``, whose probabilities are averaged.
            labels: Class indices ``[batch]``, where -1 is ignored, or soft labels ``[batch, classes]``.
                Without them there is no loss.
        """
        tokens = model.embedding.visual(pixels.flatten(0, 1) if pixels.ndim == 6 else pixels)
        features = model.head(model.encode(self, [Segment(tokens, self.input_attributes)])[:, 0])
        targets = self.classes.features(model, self, self.split_targets)
        logits = self.logits(model, features, targets)
        if pixels.ndim == 6:
            views = logits.log_softmax(-1).unflatten(0, pixels.shape[:2])
            logits = views.logsumexp(1) - math.log(views.shape[1])
        return self.output(logits, labels)

    def loss_count(self, pixels: Tensor, labels: Tensor) -> int | Tensor:
        return len(labels) if labels.is_floating_point() else (labels >= 0).sum()

    def bind_datasets(self, model: 'UniPerceiver', training: Any, evaluation: Any) -> None:
        trained, evaluated = (None if data is None else _names_of(data) for data in (training, evaluation))
        if trained:
            self.set_classes(model, trained)
        if evaluated and self.trained is None:
            self.set_classes(model, evaluated)
        elif evaluated and evaluated != self.classes.names:
            self.evaluated = _target_set(model, evaluated)
            if trained and set(trained) != set(evaluated):
                logger.warning(
                    f'Training has {len(trained)} classes and evaluation has {len(evaluated)}, of which '
                    f'{len(set(trained) & set(evaluated))} are the same. Each is scored against its own. '
                    'For one list, give both datasets class_names.'
                )

    def describe(self) -> dict[str, Any]:
        return {'class_names': self.trained.names} if self.trained else {}

    def restore(self, model: 'UniPerceiver', description: dict[str, Any]) -> None:
        names = description.get('class_names')
        if names and self.trained is None:
            self.set_classes(model, names)
        elif names and self.trained and names != self.trained.names:
            logger.warning(f'The class names of {self.name!r} have changed since the checkpoint.')


def _names_of(dataset: Any) -> list[str]:
    names = list(dataset.class_names) if offers(dataset, HasClassNames) else []
    if not names:
        raise UserError(
            f'Classification needs labelled data, and this {type(dataset).__name__} has no class_names.'
        )
    if len(names) == 1:
        raise UserError(
            f'This {type(dataset).__name__} has only the class {names[0]!r:.80}, which would always score '
            '100%. Give it class_names with two or more.'
        )
    return names


def _target_set(model: 'UniPerceiver', names: Sequence[str]) -> TargetSet:
    if isinstance(names, str) or not names or not all(name.strip() for name in names):
        raise UserError(f'Found the class names {names!r:.80}, expected a list of names, none of them blank.')
    if list(names) == [str(index) for index in range(len(names))]:
        logger.warning(
            f"The classes have only numbers, so inputs are compared with the texts '0' to {names[-1]!r}. "
            'To compare them with words, give the dataset class_names.'
        )
    ids = [model.vocabulary.encode(name) for name in names]
    name_of: dict[tuple[int, ...], str] = {}
    for name, row in zip(names, map(tuple, ids), strict=True):
        if row in name_of:
            logger.warning(
                f'The classes {name_of[row]!r} and {name!r} read the same, so they score the same.'
            )
            break
        name_of[row] = name
    return TargetSet(names, ids)
