"""Text classification as a gap to fill (Schick and Schütze, 2021)."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import torch
from torch import Tensor

from imoe.arguments import satisfies
from imoe.errors import ConfigError, UserError
from imoe.logs import logger
from imoe.models.uni_perceiver.attributes import TEXT_INPUTS, WORD_TARGETS, Segment
from imoe.models.uni_perceiver.embedding import pad
from imoe.models.uni_perceiver.targets import TargetSet
from imoe.models.uni_perceiver.task import Task, check_text_lists
from imoe.protocols import HasClassNames, ModelOutput, RenumbersClasses, offers
from imoe.registry import TASKS
from imoe.tensors import upload

if TYPE_CHECKING:
    from imoe.models.uni_perceiver.model import UniPerceiver

_SENTENCE = re.compile(r'\{([ab])(:bare)?(:rest)?\}')


def _check_template(template: str, key: str) -> None:
    others = _SENTENCE.sub('', template).replace('{end}', '').replace('{mask}', '', 1)
    if '{mask}' not in template or '{a' not in template or re.search('[{}]', others):
        raise ConfigError(
            key,
            f'found {template!r}, expected a text with one {{mask}}, {{a}}, and perhaps {{b}} and {{end}}. '
            'A sentence may be marked as in {a:bare}, {b:rest} or {b:bare:rest}.',
        )
    if any(rest for _, _, rest in _SENTENCE.findall(template.partition('{mask}')[0])):
        raise ConfigError(key, f'found {template!r}, but :rest is only for a sentence after the {{mask}}.')


def _are_words(words: Sequence[str]) -> bool:
    return len(set(words)) == len(words) > 1 and all(map(str.strip, words))


@TASKS.register_module()
class Cloze(Task):
    """One or two sentences go into a template, whose gap is compared with a word for each label.

    The text is cut in two parts, each of which keeps its last token: the one from the gap on to half of
    ``max_length``, and then the one before it to what is left.

    Args:
        template: ``{a}`` and ``{b}`` stand for the sentences, ``{mask}`` for the gap, and ``{end}`` for the
            token that ends a text, which is also added at the end. ``{a:bare}`` drops a final full stop.
            With ``{b:rest}``, the second part is cut to what the first leaves, instead of to half.
        words: One for each label, in their order.
        max_length: The most tokens in the filled template.
    """

    input_attributes = TEXT_INPUTS
    target_attributes = WORD_TARGETS

    def __init__(
        self,
        template: Annotated[str, _check_template],
        words: Annotated[Sequence[str], satisfies(_are_words, 'a list of two or more different words')],
        max_length: Annotated[int, satisfies(lambda n: n >= 4, 'an integer of 4 or more')] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.template = template
        self.words = TargetSet(words)
        self.max_length = max_length
        fields = _SENTENCE.findall(template)
        self._sentences = len({letter for letter, _, _ in fields})
        self._takes_rest = any(rest for _, _, rest in fields)

    def forward(
        self, model: 'UniPerceiver', texts: Sequence[Sequence[str]], labels: Tensor | None = None
    ) -> ModelOutput:
        """The loss, and ``predictions['logits']`` of shape ``[batch, words]``."""
        check_text_lists('texts', texts)
        rows, gaps = zip(*map(self.fill, texts), strict=True)
        ids, real = pad(rows, model.device)
        hidden = model.encode(self, [Segment(model.embedding.text(ids), self.input_attributes)], real)
        places = upload(1 + torch.tensor(gaps, device='cpu'), model.device)
        features = model.head(hidden[torch.arange(len(ids), device=model.device), places])
        return self.output(self.logits(model, features, self.words.features(model, self)), labels)

    def loss_count(self, texts: Sequence[Sequence[str]], labels: Tensor) -> Tensor:
        if (highest := int(labels.max())) >= len(self.words.names):
            raise UserError(f'Found the label {highest}, but {self.name!r} has the words {self.words.names}.')
        return (labels >= 0).sum()

    def bind_datasets(self, model: 'UniPerceiver', training: Any, evaluation: Any) -> None:
        """Each class needs its word. Evaluation numbers its labels as training does."""
        words = self.words.names
        dataset = evaluation if training is None else training
        names = dataset.class_names if offers(dataset, HasClassNames) else []
        if not names:
            return
        first_numbers = (
            training is None and names == [str(label) for label in range(len(words))][: len(names)]
        )
        if len(names) != len(words) and not first_numbers:
            raise ConfigError(
                f'model.tasks.{self.name}.words',
                f'found {words}, expected one for each of the classes {names!r:.200}. '
                'If the data lacks a class, give it class_names.',
            )
        logger.info(f'task {self.name} answers ' + ', '.join(map('{!r} for {!r}'.format, words, names)))
        if offers(evaluation, RenumbersClasses):
            evaluation.use_classes(names)

    def fill(self, sentences: Sequence[str]) -> tuple[list[int], int]:
        """The ids of the filled template, and the place of the gap among them."""
        if len(sentences) != self._sentences:
            raise UserError(
                f'The template of {self.name!r} takes {self._sentences} sentence(s), but a sample has '
                f'{len(sentences)}: {sentences!r:.80}.'
            )
        before, after = (self._ids(part, sentences) for part in self.template.split('{mask}'))
        after = [self.vocabulary.mask_id, *after, self.vocabulary.end_id]
        assert self.max_length is not None
        room = self.max_length - len(before) if self._takes_rest else self.max_length // 2
        after = _cut(after, max(2, room))
        before = _cut(before, self.max_length - len(after))
        return before + after, len(before)

    def _ids(self, template: str, sentences: Sequence[str]) -> list[int]:
        def sentence(field: re.Match) -> str:
            text = sentences['ab'.index(field[1])].strip()
            return text.removesuffix('.').rstrip() if field[2] else text

        ids: list[int] = []
        for piece in template.split('{end}'):
            ids += [*self.vocabulary.tokens(_SENTENCE.sub(sentence, piece)), self.vocabulary.end_id]
        return ids[:-1]


def _cut(ids: list[int], length: int) -> list[int]:
    return ids if len(ids) <= length else ids[: length - 1] + ids[-1:]
