"""Images and videos, matched with their captions."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from imoe.logs import logger
from imoe.models.uni_perceiver.attributes import Segment
from imoe.models.uni_perceiver.classification import Classification
from imoe.models.uni_perceiver.gathering import gather_uneven
from imoe.models.uni_perceiver.task import Captions, Task, TextLength, check_text_lists
from imoe.protocols import ModelOutput
from imoe.registry import TASKS
from imoe.tensors import true_places, upload, widen

if TYPE_CHECKING:
    from imoe.models.uni_perceiver.model import UniPerceiver


@TASKS.register_module()
class Retrieval(Task):
    """Each sample must find its caption among those of the micro-batch, and each caption its sample.

    Args:
        max_length: The tokens that a caption is cut to, with the one that ends it.
        gather: In training, compare with the micro-batches that all ranks run at the same time.
    """

    input_attributes = Classification.input_attributes
    target_attributes = Classification.target_attributes

    def __init__(self, max_length: TextLength | None = None, gather: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_length = max_length
        self.gather = self.needs_all_ranks = gather
        self._is_first = True

    def forward(
        self,
        model: 'UniPerceiver',
        pixels: Tensor,
        captions: Captions,
        readable: Tensor | None = None,
        classes: Tensor | None = None,
        filler: bool = False,
    ) -> ModelOutput:
        """The loss of each sample's first caption, and the unit-length features of samples and captions.

        Args:
            readable: The samples that count in the loss, and as in-batch negatives.
            classes: For the metrics.
            filler: This rank has no data left, and must add no in-batch negatives to those of the others.
        """
        check_text_lists('captions', captions)
        model.prompts.check_candidates(self.name, None)
        inputs = visual_features(model, self, pixels)
        targets = text_features(model, self, [text for texts in captions for text in texts])
        predictions = {'input_features': inputs.detach(), 'target_features': targets.detach()}
        firsts = torch.tensor([0, *itertools.accumulate(map(len, captions[:-1]))], device='cpu')
        targets = targets[upload(firsts, model.device)]
        if readable is not None:
            counted = true_places(readable, model.device)
            inputs, targets = inputs[counted], targets[counted]
        own = slice(len(inputs))
        if self.gather and self.training and dist.is_initialized():
            pairs, own = gather_uneven(torch.cat([inputs, targets], 1), not filler)
            inputs, targets = pairs.chunk(2, 1)
        if self.training and self._is_first:  # Later, an epoch may well end with a single sample.
            self._is_first = False
            if len(inputs) == 1:
                logger.warning(f'The task {self.name!r} learns nothing from one sample. Raise batch_size.')
        logits = [self.logits(model, inputs[own], targets), self.logits(model, targets[own], inputs)]
        if not len(inputs):  # The sum of no logits is a zero that has a gradient.
            return ModelOutput({self.name: logits[0].sum()}, predictions=predictions)
        labels = torch.arange(len(inputs), device=inputs.device)[own]
        return self.output(torch.cat(logits), labels.repeat(2))._replace(predictions=predictions)

    def loss_count(
        self,
        pixels: Tensor,
        captions: Captions,
        readable: Tensor | None = None,
        classes: Tensor | None = None,
    ) -> int | Tensor:
        return len(captions) if readable is None else readable.sum()


def visual_features(model: 'UniPerceiver', task: Task, pixels: Tensor) -> Tensor:
    """``[batch, hidden_size]``, of unit length. Those of several views of a video are averaged."""
    if pixels.ndim == 6:
        views = visual_features(model, task, pixels.flatten(0, 1))
        return _unit(views.unflatten(0, pixels.shape[:2]).mean(1))
    hidden = model.encode(task, [Segment(model.embedding.visual(pixels), task.input_attributes)])
    return _unit(model.head(hidden[:, 0]))


def text_features(model: 'UniPerceiver', task: Task, texts: Sequence[str]) -> Tensor:
    """``[texts, hidden_size]``, of unit length."""
    tokens, mask = model.embed_texts(texts, task.max_length)
    return _unit(model.head(model.encode(task, [Segment(tokens, task.target_attributes)], mask)[:, 0]))


def _unit(features: Tensor) -> Tensor:
    return F.normalize(widen(features), dim=-1)
