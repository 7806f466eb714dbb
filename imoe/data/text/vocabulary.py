"""The ids that a text encoder sees, which must be the same in pre-training and in fine-tuning."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from imoe import storage
from imoe.arguments import under_key
from imoe.data.text.fairseq_file import BOS, EOS, PAD, UNKNOWN, Dictionary
from imoe.data.text.tokenizer import LazyTokenizer, Tokenizer, load_tokenizer
from imoe.errors import ConfigError, UserError
from imoe.protocols import keeps_all_data
from imoe.storage import Location


class EncoderVocabulary:
    """A tokenizer with BOS, EOS and padding ids. Those that it lacks are appended to its vocabulary.

    Args:
        tokenizer: As for ``load_tokenizer``. By default ``'bytes'``, or the vocabulary of ``dictionary``.
        dictionary: fairseq's ``dict.txt``, which then decides all ids. Together with ``tokenizer``, its
            symbols are that tokenizer's ids in decimal, as in RoBERTa's corpora.

    Attributes:
        tokenizer: The tokenizer that gives these ids, or None if a dictionary renumbers them.
    """

    def __init__(self, tokenizer: Location | None = None, dictionary: Location | None = None) -> None:
        with under_key('dictionary'):
            path = None if dictionary is None else storage.fetch(storage.expand(dictionary))
            self.dictionary = None if path is None else Dictionary(path)
        if self.dictionary and tokenizer is None:
            self._base_tokenizer = self.dictionary.word_tokenizer()
        else:
            with under_key('tokenizer'):
                self._base_tokenizer = load_tokenizer('bytes' if tokenizer is None else tokenizer)

        self._table: np.ndarray | None = None
        if self.dictionary:
            self.bos_id, self.pad_id, self.eos_id = BOS, PAD, EOS
            self.vocab_size = self.dictionary.vocab_size
            if tokenizer is not None:
                self._table = _dictionary_ids(self._base_tokenizer, self.dictionary)
        else:
            spare = itertools.count(self._base_tokenizer.vocab_size)
            self.bos_id, self.pad_id, self.eos_id = (
                next(spare) if own is None else own for own in _special_ids(self._base_tokenizer)
            )
            self.vocab_size = next(spare)
        self.tokenizer = self._base_tokenizer if self._table is None else None

    @cached_property
    def _digest(self) -> str:
        table = b'' if self._table is None else self._table.tobytes()
        return hashlib.sha256(self._base_tokenizer._digest.encode() + table).hexdigest()

    def _encode_many(self, texts: Sequence[str]) -> list[np.ndarray]:
        parts = self._base_tokenizer._encode_many(texts)
        return parts if self._table is None else [self._table[part] for part in parts]


class EncoderText(Dataset[dict[str, Tensor]]):
    """Rows of any length, each of which begins with the start token.

    Attributes:
        vocab_size: One more than the largest id, special ones included.
        bos_id: With ``pad_id`` and ``eos_id``, the ids of start, padding and end.
    """

    def __init__(self, tokenizer: Location | None, dictionary: Location | None) -> None:
        self._vocabulary = LazyTokenizer(EncoderVocabulary, tokenizer, dictionary)
        vocabulary = self._vocabulary.loaded
        self.vocab_size = vocabulary.vocab_size
        self.bos_id = vocabulary.bos_id
        self.pad_id = vocabulary.pad_id
        self.eos_id = vocabulary.eos_id

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that gives the ids of the rows, or None if a dictionary renumbers them."""
        return self._vocabulary.loaded.tokenizer

    @keeps_all_data
    def collate(self, samples: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """Pad the rows on the right to the longest of them."""
        columns = {key: [sample[key] for sample in samples] for key in samples[0]}
        ids = pad_sequence(columns.pop('input_ids'), batch_first=True, padding_value=self.pad_id)
        return {'input_ids': ids} | {key: torch.stack(values) for key, values in columns.items()}


def _special_ids(tokenizer: Tokenizer) -> tuple[int | None, int | None, int | None]:
    """Its own ids for start, padding and end. BERT's tokenizers call two of them ``cls`` and ``sep``."""

    def find(role: str, *usual: str) -> int | None:
        token = tokenizer._special(tokenizer._settings.get(f'{role}_token'), usual)
        return tokenizer.token_id(token) if token else None

    bos = find('cls', '[CLS]') if tokenizer.bos_id is None else tokenizer.bos_id
    eos = find('sep', '[SEP]') if tokenizer.eos_id is None else tokenizer.eos_id
    pad = find('pad', '<pad>', '[PAD]')
    # A model does not train the embedding of padding, so no other token may share it.
    return bos, None if pad in (bos, eos) else pad, eos


def _dictionary_ids(tokenizer: Tokenizer, dictionary: Dictionary) -> np.ndarray:
    """The dictionary's id for each id of the tokenizer."""
    if _special_ids(tokenizer) == (BOS, PAD, EOS):
        raise ConfigError(
            'dictionary',
            "the tokenizer already gives fairseq's ids, as RoBERTa's does. Set dictionary to None, or name "
            "the tokenizer that the corpus was encoded with, such as 'openai-community/gpt2'.",
        )
    numbers = [int(symbol) for symbol in dictionary.ids if symbol.isdecimal()]
    with under_key('tokenizer'):
        # All but the implicit symbols and fairseq's padding words.
        if 2 * len(numbers) < dictionary.size - 12:
            raise UserError(f'the symbols of {dictionary.path} are words, not ids. Set tokenizer to None.')
        if max(numbers, default=0) >= tokenizer.vocab_size:
            raise UserError(
                f'has {tokenizer.vocab_size} tokens, but {dictionary.path} lists the id {max(numbers)}. '
                'Name the tokenizer that the corpus was encoded with.'
            )
    return np.array([dictionary.ids.get(str(own), UNKNOWN) for own in range(tokenizer.vocab_size)], '<u4')
