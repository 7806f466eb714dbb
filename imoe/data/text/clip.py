"""CLIP's byte-level BPE (Radford et al., 2021), with the three tokens that Uni-Perceiver adds to it."""

import html
import json

import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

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


def _vocabulary(merges: list[list[str]]) -> dict[str, int]:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, *(symbol + _WORD_END for symbol in alphabet), *map(''.join, merges), *_SPECIAL]
    return {token: index for index, token in enumerate(tokens)}


def _define(merges: list[list[str]]) -> str:
    pairs = [(left, right) for left, right in merges]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(_vocabulary(merges), pairs, end_of_word_suffix=_WORD_END)
    )
    backend.normalizer = normalizers.Lowercase()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), 'removed', invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace(_WORD_END, ' ')])
    backend.add_special_tokens(list(_SPECIAL))
    return backend.to_str()
