"""CLIP's byte-level BPE (Radford et al., 2021), with the three tokens that Uni-Perceiver adds to it."""

import html
import json

from imoe.data.text import definitions

_SPECIAL = ('<|startoftext|>', '<|endoftext|>', '<|mask|>', '<|gen|>', '<|spe|>')
_MERGES = 48894  # OpenAI's file goes on, but its models stop here.
_WORD_END = '</w>'
_WORDS = r"'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


def from_merges(text: str) -> str:
    """The ``tokenizer.json`` for a file that has a heading, then a pair of symbols in each line."""
    lines = [line for line in text.split('\n')[1:] if line.strip()][:_MERGES]
    if not any(line.rstrip().endswith(_WORD_END) for line in lines):
        raise ValueError(f'no merge ends in {_WORD_END}')
    return _define([line.split() for line in lines])


def from_json(text: str) -> str | None:
    """The same for a ``tokenizer.json`` that is CLIP's, such as the hub's. None for any other."""
    if _WORD_END not in text or _SPECIAL[0] not in text:
        return None
    definition = json.loads(text)
    model, added = definition['model'], {token['content'] for token in definition['added_tokens']}
    if model.get('end_of_word_suffix') != _WORD_END or not added <= set(_SPECIAL):
        return None
    merges = [pair.split() if isinstance(pair, str) else pair for pair in model['merges']]
    return _define(merges) if model['vocab'].items() <= _vocabulary(merges).items() else None


def clean(text: str) -> str:
    """The repairs that CLIP makes first, which a ``tokenizer.json`` cannot express."""
    import ftfy  # Slow to import, and seldom needed.

    return html.unescape(html.unescape(ftfy.fix_text(text))).lower()


def restore_spaces(decoded: str) -> str:
    """The last step of decoding, which ``tokenizers`` 1.0 leaves out for a byte-level model."""
    return decoded.replace(_WORD_END, ' ')


def _vocabulary(merges: list[list[str]]) -> dict[str, int]:
    alphabet = sorted(definitions.byte_symbols())
    tokens = [*alphabet, *(symbol + _WORD_END for symbol in alphabet), *map(''.join, merges), *_SPECIAL]
    return {token: index for index, token in enumerate(tokens)}


def _define(merges: list[list[str]]) -> str:
    words = dict(type='Split', pattern=dict(Regex=_WORDS), behavior='Removed', invert=True)
    spaces = dict(type='Replace', pattern=dict(String=_WORD_END), content=' ')
    return definitions.of_bpe(
        _vocabulary(merges),
        [(left, right) for left, right in merges],
        _WORD_END,
        _SPECIAL,
        normalizer=dict(type='Lowercase'),
        pre_tokenizer=dict(type='Sequence', pretokenizers=[words, definitions.TO_BYTES]),
        decoder=dict(type='Sequence', decoders=[definitions.FROM_BYTES, spaces]),
    )
