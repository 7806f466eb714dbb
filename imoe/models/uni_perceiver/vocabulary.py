"""The tokenizer, and the two tokens that the model needs beside its own."""

import re

from imoe.arguments import under_key
from imoe.data.text import Tokenizer, load_tokenizer
from imoe.errors import UserError


class Vocabulary:
    """Reads the tokenizer only when a text needs it, so a dry run and a checkpoint can do without its file.

    The last id leads every sequence; in CLIP's vocabulary it is ``<|spe|>``. The id before it ends every
    text, unless the tokenizer has a token for that.
    """

    def __init__(self, source: str, size: int, max_length: int) -> None:
        self._source, self._size, self._max_length = source, size, max_length
        self._tokenizer: Tokenizer | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            with under_key('model.tokenizer'):
                self._tokenizer = self._checked(load_tokenizer(self._source))
        return self._tokenizer

    def encode(self, text: str) -> list[int]:
        """The ids of ``text``, and the one that ends it."""
        if re.search('[\ud800-\udfff]', text):  # How Python keeps the stray bytes of a folder's name.
            raise UserError(f'{text!r:.80} is not UTF-8 text. Rename it.')
        end = self.tokenizer.eos_id
        ids = [*self.tokenizer.encode(text), self._size - 2 if end is None else end]
        if len(ids) > self._max_length:
            raise UserError(
                f'{text!r:.80} has {len(ids)} tokens, but model.max_text_length is {self._max_length}.'
            )
        return ids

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
        if self._size < needed or (has_lead and self._size != needed):
            raise UserError(f'{self._source} needs model.vocab_size={needed}, but that is {self._size}.')
        return tokenizer
