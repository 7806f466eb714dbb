"""Write ``tokenizer.json`` definitions without the ``tokenizers`` library, whose classes differ by version.

Token caches and streamed runs know a tokenizer by the hash of its text, so that text must never change.
"""

import json
from collections.abc import Sequence
from typing import Any

Component = dict[str, Any]

TO_BYTES: Component = dict(type='ByteLevel', add_prefix_space=False, trim_offsets=True, use_regex=False)
FROM_BYTES: Component = dict(type='ByteLevel', add_prefix_space=True, trim_offsets=True, use_regex=True)


def byte_symbols() -> list[str]:
    """How byte-level BPE spells each byte: a printable one as itself, the others from U+0100 upwards."""
    symbols = [chr(byte) for byte in range(256)]
    hidden = [byte for byte in range(256) if symbols[byte] == ' ' or not symbols[byte].isprintable()]
    for code, byte in enumerate(hidden, 256):
        symbols[byte] = chr(code)
    return symbols


def of_bytes() -> str:
    """The tokenizer whose ids are the bytes of UTF-8."""
    vocabulary = {symbol: byte for byte, symbol in enumerate(byte_symbols())}
    return of_bpe(vocabulary, [], pre_tokenizer=TO_BYTES, decoder=FROM_BYTES)


def of_words(vocabulary: dict[str, int], unknown: str) -> str:
    """The tokenizer that splits at white space and looks each word up."""
    model = dict(type='WordLevel', vocab=vocabulary, unk_token=unknown)
    return json.dumps(_document(model, pre_tokenizer=dict(type='WhitespaceSplit')))


def of_bpe(
    vocabulary: dict[str, int],
    merges: Sequence[Sequence[str]],
    word_end: str | None = None,
    special: Sequence[str] = (),
    **components: Component,
) -> str:
    """A BPE tokenizer. The ``special`` tokens must be in the vocabulary."""
    model = dict(
        type='BPE',
        dropout=None,
        unk_token=None,
        continuing_subword_prefix=None,
        end_of_word_suffix=word_end,
        fuse_unk=False,
        byte_fallback=False,
        ignore_merges=False,
        vocab=dict(sorted(vocabulary.items(), key=lambda entry: entry[1])),
        merges=merges,
    )
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)
    added = [dict(id=vocabulary[token], content=token, **flags) for token in special]
    document = _document(model, added_tokens=added, **components)
    return json.dumps(document, ensure_ascii=False, separators=(',', ':'))


def _document(model: Component, **parts: Any) -> dict[str, Any]:
    keys = 'truncation', 'padding', 'added_tokens', 'normalizer', 'pre_tokenizer', 'post_processor', 'decoder'
    return {'version': '1.0', **dict.fromkeys(keys), 'added_tokens': [], **parts, 'model': model}
