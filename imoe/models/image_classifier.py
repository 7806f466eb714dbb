"""What the classifiers of images have in common: their classes and their loss."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from imoe.errors import ConfigError, UserError
from imoe.pretrained import PretrainedModule
from imoe.protocols import HasClassNames, Prediction, offers


class ImageClassifier(PretrainedModule):
    """A model whose ``forward(pixels, labels)`` gives the term ``cross_entropy`` and predicts ``logits``.

    Attributes:
        class_names: Those of the training data, if it has any.
    """

    num_classes: int
    class_names: list[str]
    label_smoothing: float

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The sum over class indices ``[batch]``, where -1 is ignored, or over soft labels."""
        ignored = -100 if labels.is_floating_point() else -1  # torch accepts no other with soft labels.
        smoothing = self.label_smoothing if self.training else 0.0
        return F.cross_entropy(
            logits, labels, ignore_index=ignored, reduction='sum', label_smoothing=smoothing
        )

    def loss_counts(self, pixels: Tensor, labels: Tensor) -> dict[str, int | Tensor]:
        """How many things each term of ``forward`` sums over."""
        return {'cross_entropy': len(labels) if labels.is_floating_point() else (labels >= 0).sum()}

    def bind_datasets(self, training: Any, evaluation: Any) -> None:
        for key, dataset in (('train_data', training), ('val_data', evaluation)):
            if getattr(dataset, 'class_names', None) == []:
                raise ConfigError(f'{key}.dataset.labelled', 'must be True, since a classifier needs labels.')
        if offers(training, HasClassNames) and len(training.class_names) == self.num_classes:
            self.class_names = list(training.class_names)

    def prediction(
        self, task: str | None, classes: Sequence[str] | None, texts: Sequence[str] | None
    ) -> Prediction:
        """For ``Predictor``: the logits of the trained classes."""
        if (task, classes, texts) != (None, None, None):
            raise UserError(f'The model is a {type(self).__name__}, whose classes are fixed by its training.')
        names = self.class_names or [str(index) for index in range(self.num_classes)]
        return Prediction(lambda pixels: self(pixels=pixels).predictions['logits'], names)

    def get_extra_state(self) -> dict[str, Any]:
        return {'format_version': 1, 'class_names': self.class_names}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        self.class_names = self.class_names or list(state['class_names'])
