"""A language model with its tokenizer, and the generation settings of the folder that it came from."""

import dataclasses
import datetime
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from imoe.arguments import Fraction, NonNegativeFloat, PositiveFactor, PositiveInt
from imoe.data.blend import corpus_sections
from imoe.data.chat import ChatTemplate
from imoe.data.text import Tokenizer
from imoe.errors import ConfigError, UserError
from imoe.layers import MoE
from imoe.logs import logger
from imoe.pretrained.source import source_of
from imoe.protocols import StreamsTokens, offers

T = TypeVar('T')

# Keys of a generation config that imoe does not follow, each with the value that does nothing.
_UNSUPPORTED = dict(
    num_beams=1,
    min_p=0,
    typical_p=1,
    min_length=0,
    min_new_tokens=0,
    no_repeat_ngram_size=0,
    epsilon_cutoff=0,
    eta_cutoff=0,
    bad_words_ids=[],
    suppress_tokens=[],
    begin_suppress_tokens=[],
    stop_strings=[],
)


def pad_left(prompts: Sequence[Tensor | Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """``[batch, longest]`` ids, and the mask of the real ones."""
    rows = [torch.as_tensor(prompt, dtype=torch.long, device=device) for prompt in prompts]
    if not rows or any(row.ndim != 1 or not len(row) for row in rows):
        raise UserError('Expected a list of prompts, each a list of one or more token ids.')
    ones = [torch.ones_like(row, dtype=torch.bool) for row in rows]
    ids, mask = (pad_sequence(each, batch_first=True, padding_side='left') for each in (rows, ones))
    return ids, mask


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How the next token is chosen. The default is greedy decoding."""

    temperature: NonNegativeFloat = 0.0
    top_k: PositiveInt | None = None
    top_p: Fraction | None = None
    repetition_penalty: PositiveFactor = 1.0


class TextModel:
    """What ``generate``, ``chat`` and ``eval`` share.

    Attributes:
        settings: The folder's ``generation_config.json``, or an empty dict.
        end_tokens: The tokenizer's end-of-text token, and those that the folder names.
    """

    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.device = next(model.parameters()).device
        source = source_of(model)
        given = source.generation_config if source else {}
        self.settings = {key: value for key, value in given.items() if value is not None}
        named = source.eos_token_ids if source and source.has_ids_of(tokenizer) else []
        self.end_tokens = sorted(token for token in {tokenizer.eos_id, *named} if token is not None)

    @classmethod
    def of_run(cls, model: Any, dataset: Any) -> 'TextModel':
        """With the tokenizer of its training data, which adds a start token if the model has seen one."""
        source = source_of(model)
        tokenizer = getattr(dataset, 'tokenizer', None) or (source and source.tokenizer)
        if not isinstance(tokenizer, Tokenizer):
            raise UserError('needs a tokenizer, and neither the model nor the training data has one.')
        starts = getattr(dataset, 'prepend_bos', None)
        if starts or (starts is False and source is None):
            tokenizer = tokenizer.adding_bos(starts)
        return cls(model, tokenizer)

    def chat_template(self, config: Mapping[str, Any]) -> ChatTemplate:
        """The tokenizer's. It has the date and variables of the run in ``config``, or else today's date."""
        if self.tokenizer.chat_template is None:
            raise UserError('This model has no chat template, as is usual for a base model.')
        section = (config.get('train_data') or {}).get('dataset')
        if not section:
            return ChatTemplate(self.tokenizer, date=datetime.date.today().isoformat())
        parts = [part for part in corpus_sections(section) or [section] if isinstance(part, Mapping)]
        given = {key: part[key] for part in parts for key in ('date', 'template_args') if part.get(key)}
        return ChatTemplate(self.tokenizer, **given)

    def encode(self, text: str) -> list[int]:
        """With the start token, if the tokenizer adds one and the text has none."""
        ids, bos = self.tokenizer.encode(text), self.tokenizer.bos_id
        return [bos, *ids] if bos is not None and self.tokenizer.adds_bos and ids[:1] != [bos] else ids

    def sampling(self, **changes: Any) -> Sampling:
        """The folder's settings, with transformers' defaults, and then the ``changes`` that are not None.

        Giving ``temperature``, ``top_k`` or ``top_p`` switches sampling on, unless ``do_sample`` is False.
        """
        changes = {key: value for key, value in changes.items() if value is not None}
        asked = {'do_sample': True} if changes.keys() & {'temperature', 'top_k', 'top_p'} else {}
        values = self.settings | asked | changes
        penalty = values.get('repetition_penalty', 1.0)
        if not values.get('do_sample'):
            return Sampling(repetition_penalty=penalty)
        return Sampling(
            values.get('temperature', 1.0), values.get('top_k', 50) or None, values.get('top_p'), penalty
        )

    def warn_of_unsupported_settings(self) -> None:
        if keys := [key for key, idle in _UNSUPPORTED.items() if self.settings.get(key, idle) != idle]:
            logger.warning(f'imoe does not follow {", ".join(keys)} of generation_config.json.')

    def generator(self, seed: int) -> torch.Generator:
        if not 0 <= seed < 2**64:
            raise ConfigError('seed', f'found {seed}, expected an integer from 0 to 2**64 - 1.')
        return torch.Generator(self.device).manual_seed(seed)

    def map_batches(
        self, work: Callable[[list[Sequence[int]]], Iterable[T]], rows: Sequence[Sequence[int]], size: int
    ) -> list[T]:
        """``work``'s result for each row, in order. It gets batches of similar lengths, the longest first."""
        if any(isinstance(part, MoE) and part.capacity.factor(False) for part in self.model.modules()):
            size = 1  # Padding and other rows would change which tokens find their expert full.
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        results: dict[int, T] = {}
        for start in range(0, len(order), size):
            indices = order[start : start + size]
            results.update(zip(indices, work([rows[index] for index in indices]), strict=True))
        return [results[index] for index in range(len(rows))]

    def steps(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: Sampling,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
    ) -> Generator[list[int], None, None]:
        """The next token of each row, step by step, from a model that ``StreamsTokens``."""
        ids, mask = pad_left(prompts, self.device)
        options = dict(attention_mask=mask, generator=generator, eos_token_id=self.end_tokens)
        with closing(self.model.stream(ids, max_new_tokens, **options, **vars(sampling))) as steps:
            for tokens in steps:
                yield tokens.tolist()

    def complete(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: Sampling,
        seed: int | None = None,
        stop: Sequence[str] = (),
    ) -> list[list[int]]:
        """The new tokens of each prompt, up to and with an end token or a ``stop`` text.

        With a ``seed``, each row draws what it would draw alone.
        """
        if not offers(self.model, StreamsTokens):
            return [self._complete_alone(prompt, max_new_tokens, sampling, seed or 0) for prompt in prompts]
        generators = None if seed is None else [self.generator(seed) for _ in prompts]
        added: list[list[int]] = [[] for _ in prompts]
        running = list(range(len(prompts)))
        with closing(self.steps(prompts, max_new_tokens, sampling, generators)) as steps:
            for tokens in steps:
                for row in running:
                    added[row].append(tokens[row])
                running = [row for row in running if not self._has_ended(added[row], stop)]
                if not running:
                    break
        return added

    def _complete_alone(self, prompt: Sequence[int], count: int, sampling: Sampling, seed: int) -> list[int]:
        """For a model that only ``GeneratesText``."""
        ids = self.model.generate(
            torch.tensor([prompt], device=self.device),
            count,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            generator=self.generator(seed),
            eos_token_id=self.tokenizer.eos_id,
        )
        return ids[0, len(prompt) :].tolist()

    def _has_ended(self, tokens: Sequence[int], stop: Sequence[str]) -> bool:
        if tokens[-1] in self.end_tokens:
            return True
        # A token has at least one byte. One more is decoded, since the first may lose its leading space.
        return any(text in self.tokenizer.decode(tokens[-len(text.encode()) - 1 :]) for text in stop)


def decode_gradually(tokenizer: Tokenizer, tokens: Iterable[int]) -> Iterator[str]:
    """Pieces that join up to the decoded text. A character that spans tokens waits for its last byte."""
    ids: list[int] = []
    text, shown = '', 0
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids)
        whole = text.rstrip('\N{REPLACEMENT CHARACTER}')
        if len(whole) > shown:
            yield whole[shown:]
            shown = len(whole)
    if text[shown:]:
        yield text[shown:]
