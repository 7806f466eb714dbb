"""Conversations for supervised fine-tuning, with the loss on the assistant's turns."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from imoe.arguments import under_key
from imoe.data.chat.cache import ChatCache, read_conversation, read_index
from imoe.data.chat.encoder import ChatEncoder
from imoe.data.chat.layouts import Columns
from imoe.data.chat.packing import pack_rows
from imoe.data.chat.preview import preview
from imoe.data.chat.selection import ConversationIndex
from imoe.data.chat.template import DEFAULT_DATE, ChatTemplate, with_template
from imoe.data.digests import fingerprint_of
from imoe.data.files.sources import Files, find_files
from imoe.data.text.packed import RowLength
from imoe.data.text.tokenizer import LazyTokenizer, Tokenizer, load_tokenizer
from imoe.logs import logger
from imoe.ops.reference import IGNORE_INDEX
from imoe.protocols import keeps_all_data
from imoe.registry import DATASETS


@DATASETS.register_module()
class ChatText(Dataset[dict[str, Tensor]]):
    """Conversations, rendered by the tokenizer's chat template.

    A sample has int64 tensors: ``input_ids``, their number ``lengths``, and ``labels``, which are the same
    ids (the model shifts them) but -100 outside the assistant's turns. A packed sample also has
    ``position_ids``, which restart at 0 with each conversation. Only ``collate`` pads.

    Args:
        files: A file, a folder, a glob pattern or a list of them: JSON, JSON lines, Parquet or CSV. Rows
            hold ``messages``, or are in the ShareGPT, Alpaca, prompt-completion or question-answer layout.
        seq_len: The maximum sequence length, in tokens.
        tokenizer: A ``tokenizer.json``, a folder with one, or a name on the Hugging Face hub. A config may
            leave it out if its model is a ``PretrainedLM``.
        pack: Fill each sample with several whole conversations. Otherwise sample i is conversation i, of
            those that are not dropped.
        overlong: What becomes of a conversation of more than ``seq_len`` tokens.
        messages_key: The column with a list of messages, if it has an unusual name.
        prompt_key: The column of the user's turn, or several, which are joined by blank lines.
        completion_key: The column of the assistant's turn.
        system_key: The column of the system prompt.
        chat_template: Replaces the tokenizer's: Jinja text, a file, or the name of one of its templates.
        date: The day that the template takes for today, as YYYY-MM-DD.
        template_args: Further variables of the template, such as ``enable_thinking``.

    Attributes:
        vocab_size: The tokenizer's vocabulary size.
        fingerprint: Changes when the samples do.
        needs_separation: Whether the samples are packed, so that the model must keep conversations apart.
    """

    def __init__(
        self,
        files: Files,
        seq_len: RowLength,
        tokenizer: str | os.PathLike,
        pack: bool = True,
        overlong: Literal['truncate', 'drop'] = 'truncate',
        messages_key: str | None = None,
        prompt_key: str | Sequence[str] | None = None,
        completion_key: str | None = None,
        system_key: str | None = None,
        chat_template: str | os.PathLike | None = None,
        date: str = DEFAULT_DATE,
        template_args: Mapping[str, Any] | None = None,
    ) -> None:
        self.seq_len = seq_len
        columns = Columns(messages_key, prompt_key, completion_key, system_key)
        self._tokenizer = LazyTokenizer(_load_tokenizer, tokenizer, chat_template)
        self.vocab_size = self.tokenizer.vocab_size
        make_encoder = functools.partial(_make_encoder, self._tokenizer, date, template_args, columns)
        encoder = make_encoder()
        if not encoder.turns.ends_turns:
            logger.warning(
                'The chat template ends an answer with no token, so the model may not learn to stop.'
            )
        cache = ChatCache(make_encoder, [encoder.recipe, date])
        with under_key('files'):
            sources = find_files(files, whole_rows=True)
            self._files = [cache.get(source) for source in sources]
        indices = [read_index(file) for file in self._files]
        conversations = ConversationIndex(sources, indices)
        kept = conversations.select(seq_len, overlong)

        self._file_numbers = conversations.file_numbers[kept]
        self._starts = conversations.starts[kept]
        self._lengths = conversations.index['length'][kept].astype(np.int64).clip(max=seq_len)
        self._content = fingerprint_of(conversations.index['crc'][kept], self._lengths)
        self.unpack()
        if pack:
            self.needs_separation = True
            self._order, self._bounds = pack_rows(self._lengths, seq_len)
        self._log()

    @property
    def tokenizer(self) -> Tokenizer:
        """With the chat template that the samples were made with."""
        return self._tokenizer.loaded

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self._content.encode(), self._order, self._bounds)

    def unpack(self) -> None:
        """From here on a sample is one conversation, for a model that cannot keep several apart."""
        self.needs_separation = False
        self._order, self._bounds = np.arange(len(self._lengths)), np.arange(len(self._lengths) + 1)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(len(self))[index]
        members = self._order[self._bounds[index] : self._bounds[index + 1]]
        ids, learnt = map(np.concatenate, zip(*map(self._read, members), strict=True))
        sample = dict(input_ids=ids, labels=np.where(learnt, ids, IGNORE_INDEX), lengths=len(ids))
        if self.needs_separation:
            sample['position_ids'] = np.concatenate([np.arange(length) for length in self._lengths[members]])
        return {key: torch.as_tensor(value) for key, value in sample.items()}

    @keeps_all_data
    def collate(self, samples: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """Pad the rows on the right to the longest of them."""
        batch = dict(lengths=torch.stack([sample['lengths'] for sample in samples]))
        for key, padding in dict(input_ids=0, labels=IGNORE_INDEX, position_ids=0).items():
            if key in samples[0]:
                rows = [sample[key] for sample in samples]
                batch[key] = pad_sequence(rows, batch_first=True, padding_value=padding)
        return batch

    def _read(self, conversation: int) -> tuple[np.ndarray, np.ndarray]:
        file = self._files[self._file_numbers[conversation]]
        return read_conversation(file, int(self._starts[conversation]), int(self._lengths[conversation]))

    def _log(self) -> None:
        tokens = int(self._lengths.sum())
        summary = f'{len(self._lengths):,} conversations of {tokens:,} tokens'
        if self.needs_separation:
            summary += (
                f', packed into {len(self):,} rows that are {tokens / len(self) / self.seq_len:.1%} full'
            )
        sample = preview(self.tokenizer, *self._read(0))
        logger.info(f'{summary}. The first, with the learnt tokens in double brackets:\n{sample}')


def _load_tokenizer(name: str | os.PathLike, chat_template: str | os.PathLike | None) -> Tokenizer:
    with under_key('tokenizer'):
        tokenizer = load_tokenizer(name)
    return with_template(tokenizer, chat_template)


def _make_encoder(
    tokenizer: LazyTokenizer[Tokenizer], date: str, template_args: Mapping[str, Any] | None, columns: Columns
) -> ChatEncoder:
    return ChatEncoder(tokenizer.loaded, ChatTemplate(tokenizer.loaded, None, date, template_args), columns)
