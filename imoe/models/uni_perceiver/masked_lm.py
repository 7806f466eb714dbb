"""Masked language modelling (Devlin et al., 2019), on whole words."""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from torch import Tensor

from imoe.arguments import satisfies
from imoe.errors import UserError
from imoe.models.uni_perceiver.attributes import TEXT_INPUTS, WORD_TARGETS, Segment
from imoe.models.uni_perceiver.embedding import pad
from imoe.models.uni_perceiver.targets import WholeVocabulary
from imoe.models.uni_perceiver.task import Task, TextLength
from imoe.models.uni_perceiver.vocabulary import END_OF_TEXT
from imoe.protocols import ModelOutput
from imoe.registry import TASKS
from imoe.tensors import on_host, true_places, upload

if TYPE_CHECKING:
    from imoe.models.uni_perceiver.model import UniPerceiver


@TASKS.register_module()
class MaskedLM(Task):
    """Some words are picked, and each of their tokens is compared with the vocabulary.

    Of the picked words, 80% are hidden, 10% become random tokens and 10% stay.

    Args:
        max_length: The tokens that a text is cut to, with the one that ends it.
        mask_prob: The chance that a word is picked.
    """

    input_attributes = TEXT_INPUTS
    target_attributes = WORD_TARGETS

    def __init__(
        self,
        max_length: TextLength | None = None,
        mask_prob: Annotated[float, satisfies(lambda p: 0 < p <= 1, 'a number above 0, up to 1')] = 0.15,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.max_length = max_length
        self.mask_prob = mask_prob
        self.words = WholeVocabulary()

    def forward(self, model: 'UniPerceiver', texts: Sequence[str], seeds: Tensor) -> ModelOutput:
        """The loss, and the ``logits`` and ``labels`` of the picked tokens as predictions."""
        rows, answers = zip(*self._corrupt_all(texts, seeds), strict=True)
        ids, real = pad(rows, model.device)
        padded, _ = pad(answers, 'cpu')
        is_picked = on_host(real) & (padded >= 0)
        picked = true_places(is_picked, model.device)
        labels = upload(padded[is_picked], model.device)
        hidden = model.encode(self, [Segment(model.embedding.text(ids), self.input_attributes)], real)
        logits = self.logits(model, model.head(hidden[:, 1:][picked]), self.words.features(model, self))
        output = self.output(logits, labels)
        output.predictions['labels'] = labels
        return output

    def loss_count(self, texts: Sequence[str], seeds: Tensor) -> int:
        return sum(label >= 0 for _, labels in self._corrupt_all(texts, seeds) for label in labels)

    def corrupt(self, text: str, seed: int) -> tuple[list[int], list[int]]:
        """The ids that the model reads, and for each the true one, or -1 if its word was not picked."""
        vocabulary = self.vocabulary
        draw = random.Random(seed).random
        ids, labels = list[int](), list[int]()
        whole = vocabulary.encode(text.removesuffix(f' {END_OF_TEXT}'), self.max_length)  # It ends once.
        for word in vocabulary.words(whole):
            picked, fate = draw() < self.mask_prob, draw()
            labels += word if picked else [-1] * len(word)
            if picked and fate < 0.8:
                ids += [vocabulary.mask_id] * len(word)
            elif picked and fate < 0.9:
                ids += [int(draw() * vocabulary.tokenizer.vocab_size) for _ in word]
            else:
                ids += word
        return ids, labels

    def _corrupt_all(self, texts: Sequence[str], seeds: Tensor) -> list[tuple[list[int], list[int]]]:
        if isinstance(texts, str) or len(texts) != len(seeds) or not all(isinstance(t, str) for t in texts):
            raise UserError(
                f'Found the texts {texts!r:.80}, expected a string for each of {len(seeds)} seeds.'
            )
        return [self.corrupt(text, seed) for text, seed in zip(texts, on_host(seeds).tolist(), strict=True)]
