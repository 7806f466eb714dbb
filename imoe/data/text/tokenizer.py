"""Tokenizers: raw bytes, or anything in the ``tokenizer.json`` format of Hugging Face."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from imoe.errors import UserError

_USUAL_EOS = ('</s>', '<|endoftext|>', '<|end_of_text|>', '<eos>')


class Tokenizer:
    """Text to token ids and back, as :func:`load_tokenizer` returns it. No special token is ever added.

    Attributes:
        vocab_size: One more than the largest id.
        eos_id: The id that ends a text, or None.
    """

    def __init__(self, definition: str, settings: dict[str, Any]) -> None:
        self._definition = definition
        self._backend = tokenizers.Tokenizer.from_str(definition)
        # A saved tokenizer may remember settings that would cut a corpus short, pad it or randomise it.
        self._backend.no_truncation()
        self._backend.no_padding()
        if isinstance(self._backend.model, tokenizers.models.BPE):
            self._backend.model.dropout = None
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1

        eos = settings.get('eos_token')
        eos = eos.get('content') if isinstance(eos, dict) else eos
        added = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        eos = eos or next((token for token in _USUAL_EOS if token in added), None)
        self.eos_id: int | None = self._backend.token_to_id(eos) if eos else None
        # The generic class makes transformers use tokenizer.json as it is, whatever the model's type.
        self._settings = settings | {'tokenizer_class': 'PreTrainedTokenizerFast', 'eos_token': eos}

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of ``ids``. An id beyond the vocabulary, from a model with spare rows, has none."""
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=False)

    def save(self, folder: str | os.PathLike) -> None:
        """Write the files that :func:`load_tokenizer` and transformers' ``AutoTokenizer`` read."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, 'tokenizer.json').write_text(self._definition, encoding='utf-8')
        Path(folder, 'tokenizer_config.json').write_text(json.dumps(self._settings, indent=2) + '\n')

    @cached_property
    def _digest(self) -> str:
        """Tells tokenizers apart by what they do, not by where they came from."""
        return hashlib.sha256(self._definition.encode()).hexdigest()

    def _encode_many(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Unlike ``encode``, this lets other threads run."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]


class _ByteTokenizer(Tokenizer):
    """A token is a byte of UTF-8. The equivalent ``tokenizer.json`` serves for decoding and export."""

    def __init__(self) -> None:
        # The byte-level format spells a printable byte as itself, and the others from U+0100 upwards.
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = (symbol for symbol in alphabet if ord(symbol) >= 256)
        vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        super().__init__(backend.to_str(), {})

    def _encode_many(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def load_tokenizer(name: str | os.PathLike) -> Tokenizer:
    """Load a tokenizer.

    Args:
        name: ``'bytes'``, a ``tokenizer.json``, a folder with one, or a name on the Hugging Face hub.
    """
    if name == 'bytes':
        return _ByteTokenizer()
    path = Path(name).expanduser()
    if path.exists():
        file = path / 'tokenizer.json' if path.is_dir() else path
        settings = file.with_name('tokenizer_config.json')
    else:
        file, settings = _download(name)
    if not file.is_file():
        raise UserError(f'{name} holds no tokenizer.json.')
    options = _load(settings, lambda text: dict(json.loads(text))) if settings.is_file() else {}
    return _load(file, lambda text: Tokenizer(text, options))


def _load(path: Path, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(path.read_text(encoding='utf-8-sig'))
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise UserError(f"{path} is not a tokenizer in Hugging Face's JSON format: {error}") from None


def _download(name: str | os.PathLike) -> tuple[Path, Path]:
    """The places of the hub's ``tokenizer.json`` and ``tokenizer_config.json``. The latter may not exist."""
    import huggingface_hub  # Slow to import, and seldom needed.

    problem = (
        f"found {str(name)!r}, expected 'bytes', a tokenizer.json, a folder with one, or a name on the "
        'Hugging Face hub. There is no such file'
    )
    if not isinstance(name, str) or name.endswith('.json') or name.startswith(('/', '.', '~')):
        raise UserError(f'{problem}.')
    try:
        file = Path(huggingface_hub.hf_hub_download(name, 'tokenizer.json'))
        with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(name, 'tokenizer_config.json')
    except Exception as error:  # Each version of the client has its own kinds of network error.
        reason = ' '.join(str(error).split())
        raise UserError(f'{problem}, and the hub did not give one: {reason:.300}') from None
    return file, file.with_name('tokenizer_config.json')
