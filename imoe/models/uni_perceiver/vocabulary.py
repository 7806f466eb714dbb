"""The tokenizer, and the two tokens that the model needs beside its own."""

import functools
import itertools
import re
from collections.abc import Sequence

from imoe.arguments import under_key
from imoe.data.text import Tokenizer, load_tokenizer
from imoe.errors import UserError

END_OF_TEXT = '<|endoftext|>'  # Not every tokenizer has this mark, which ``Passages`` puts after a line.


class Vocabulary:
    """Reads the tokenizer only when a text needs it, so a dry run and a checkpoint can do without its file.

    The last id leads every sequence; in CLIP's vocabulary it is ``<|spe|>``. The id before it ends every
    text, unless the tokenizer has a token for that.
    """

    def __init__(self, source: str, size: int, max_length: int) -> None:
        self._source = source
        self.size = size
        self._max_length = max_length
        self._tokenizer: Tokenizer | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            with under_key('model.tokenizer'):
                self._tokenizer = self._checked(load_tokenizer(self._source))
        return self._tokenizer

    @property
    def end_id(self) -> int:
        return self.size - 2 if self.tokenizer.eos_id is None else self.tokenizer.eos_id

    @property
    def mask_id(self) -> int:
        """It stands for a word that is asked for. It is the one that leads every sequence."""
        return self.size - 1

    def tokens(self, text: str) -> Sequence[int]:
        """The ids of ``text`` alone."""
        return _tokens(self.tokenizer, self.end_id, text)

    def encode(self, text: str, max_length: int | None = None) -> list[int]:
        """The ids of ``text``, and the one that ends it. With ``max_length``, a longer text is cut to fit."""
        ids = [*self.tokens(text)[: None if max_length is None else max_length - 1], self.end_id]
        if len(ids) > self._max_length:
            raise UserError(
                f'{text!r:.80} has {len(ids)} tokens, but model.max_text_length is {self._max_length}.'
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text before the first id that ends one."""
        return self.tokenizer.decode(itertools.takewhile(self.end_id.__ne__, ids)).strip()

    def words(self, ids: Sequence[int]) -> list[list[int]]:
        """``ids`` cut wherever the tokenizer writes a space. CLIP's writes one after each of its words."""
        words = [[*ids[:1]]]
        tokenizer, end_id = self.tokenizer, self.end_id
        for left, right in itertools.pairwise(ids):
            if end_id in (left, right) or _has_space_between(tokenizer, left, right):
                words.append([])
            words[-1].append(right)
        return words

    def describe(self) -> str | None:
        """The whole tokenizer as text, if it has been read."""
        return None if self._tokenizer is None else self._tokenizer.to_text()

    def restore(self, text: str | None) -> None:
        """Take up what ``describe`` gave, unless a tokenizer has been read already."""
        if text is not None and self._tokenizer is None:
            self._tokenizer = Tokenizer.from_text(text)

    def _checked(self, tokenizer: Tokenizer) -> Tokenizer:
        has_lead = tokenizer.token_id('<|spe|>') == tokenizer.vocab_size - 1
        needed = tokenizer.vocab_size + (2 if tokenizer.eos_id is None else 0 if has_lead else 1)
        if self.size < needed or (has_lead and self.size != needed):
            raise UserError(f'{self._source} needs model.vocab_size={needed}, but that is {self.size}.')
        return tokenizer


@functools.lru_cache(8192)  # A batch is counted before it is run. This is more than a rank's in an update.
def _tokens(tokenizer: Tokenizer, end_id: int, text: str) -> tuple[int, ...]:
    if re.search('[\ud800-\udfff]', text):  # How Python keeps the stray bytes of a folder's name.
        raise UserError(f'{text!r:.80} is not UTF-8 text. Rename it.')
    first, *rest = map(tokenizer.encode, re.split(f' ?{re.escape(END_OF_TEXT)} ?', text))
    return (*first, *(token for ids in rest for token in (end_id, *ids)))


@functools.lru_cache(1 << 20)  # Decoding each pair anew would take longer than a GPU's update.
def _has_space_between(tokenizer: Tokenizer, left: int, right: int) -> bool:
    before = tokenizer.decode([left])
    after = tokenizer.decode([left, right])[len(before) :]
    return after[:1].isspace() or (before[-1:].isspace() and not before.isspace())
