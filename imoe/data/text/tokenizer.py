"""Tokenizers: raw bytes, CLIP's BPE, or anything in the ``tokenizer.json`` format of Hugging Face."""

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

from imoe import storage
from imoe.data.text import clip, definitions
from imoe.errors import UserError
from imoe.storage.reading import read_text

_FORMAT_VERSION = 1
_OLD_LIBRARY = tokenizers.__version__.startswith('0.')  # transformers still needs it.
_MERGES_FILES = ('.txt', '.gz')
_USUAL_BOS = ('<s>', '<|startoftext|>', '<|begin_of_text|>', '<bos>')
_USUAL_EOS = ('</s>', '<|endoftext|>', '<|end_of_text|>', '<eos>')


class Tokenizer:
    """Text to token ids and back, as :func:`load_tokenizer` returns it. No special token is ever added.

    Attributes:
        vocab_size: One more than the largest id.
        bos_id: The id that starts a text, or None.
        eos_id: The id that ends a text, or None.
    """

    def __init__(self, definition: str, settings: dict[str, Any]) -> None:
        of_clip = clip.from_json(definition)
        self._definition = of_clip or definition
        self._clean: Callable[[str], str] = clip.clean if of_clip else str
        self._finish: Callable[[str], str] = clip.restore_spaces if of_clip else str
        document = json.loads(self._definition)
        self._backend = _compile(document)
        self._added = {token['content'] for token in document.get('added_tokens', ())}
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1

        bos = self._special(settings.get('bos_token'), _USUAL_BOS)
        eos = self._special(settings.get('eos_token'), _USUAL_EOS)
        self.bos_id, self.eos_id = (self.token_id(token) if token else None for token in (bos, eos))
        # The generic class makes transformers use tokenizer.json as it is, whatever the model's type.
        self._settings = settings | {'tokenizer_class': 'PreTrainedTokenizerFast', 'eos_token': eos}

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(self._clean(text), add_special_tokens=False).ids

    def token_id(self, token: str) -> int | None:
        """The id of one entry of the vocabulary, such as ``'<|spe|>'``, or None."""
        return self._backend.token_to_id(token)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of ``ids``. An id beyond the vocabulary, from a model with spare rows, has none."""
        return self._finish(self._backend.decode([int(token) for token in ids], skip_special_tokens=False))

    def save(self, folder: str | os.PathLike) -> None:
        """Write the files that :func:`load_tokenizer` and transformers' ``AutoTokenizer`` read."""
        settings = json.dumps(self._settings, indent=2) + '\n'
        for name, text in (('tokenizer.json', self._definition), ('tokenizer_config.json', settings)):
            with storage.atomic_write(Path(folder, name)) as partial:
                partial.write_text(text, encoding='utf-8')

    def to_text(self) -> str:
        """The whole tokenizer as JSON, for a checkpoint that must not depend on any other file."""
        stored = {'format_version': _FORMAT_VERSION, 'tokenizer': self._definition, 'config': self._settings}
        return json.dumps(stored, ensure_ascii=False)

    @staticmethod
    def from_text(text: str) -> 'Tokenizer':
        """The tokenizer that ``to_text`` wrote."""
        stored = json.loads(text)
        if stored['format_version'] > _FORMAT_VERSION:
            raise UserError('The tokenizer was stored by a newer imoe. Upgrade to read it.')
        return Tokenizer(stored['tokenizer'], stored['config'])

    def _special(self, named: Any, usual: Sequence[str]) -> str | None:
        """The token that the settings name, or else the one of the usual spellings that is special here."""
        named = named.get('content') if isinstance(named, dict) else named
        return named or next((token for token in usual if token in self._added), None)

    @cached_property
    def _digest(self) -> str:
        """Tells tokenizers apart by what they do, not by where they came from."""
        return hashlib.sha256(self._definition.encode()).hexdigest()

    def _encode_many(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Unlike ``encode``, this lets other threads run."""
        encode = self._backend.encode_batch_fast if _OLD_LIBRARY else self._backend.encode_batch
        encodings = encode(list(map(self._clean, texts)), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]


class _ByteTokenizer(Tokenizer):
    """A token is a byte of UTF-8. The equivalent ``tokenizer.json`` serves for decoding and export."""

    def __init__(self) -> None:
        super().__init__(definitions.of_bytes(), {})

    def _encode_many(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def _compile(document: dict[str, Any]) -> Any:
    """The library's object that encodes and decodes."""
    # A saved tokenizer may remember settings that would cut a corpus short, pad it or randomise it.
    document = document | dict(truncation=None, padding=None)
    if document['model'].get('dropout'):
        document['model'] = document['model'] | dict(dropout=None)
    backend: Any = tokenizers.Tokenizer.from_str(json.dumps(document))
    return backend if _OLD_LIBRARY else backend.compile()


def load_tokenizer(name: str | os.PathLike) -> Tokenizer:
    """Load a tokenizer.

    Args:
        name: ``'bytes'``, a ``tokenizer.json``, a folder with one, a name on the Hugging Face hub, or
            CLIP's merges file (``.txt`` or ``.txt.gz``). A file or folder may be a URL.
    """
    if name == 'bytes':
        return _ByteTokenizer()
    if storage.is_url(name) and not str(name).endswith(_MERGES_FILES):
        return _from_files(*_fetch(str(name)))
    path = storage.fetch(storage.expand(name))
    if path.name.endswith(_MERGES_FILES) and path.is_file():
        return _load(path, lambda text: Tokenizer(clip.from_merges(text), {}), "CLIP's merges file")
    if path.exists():
        file = path / 'tokenizer.json' if path.is_dir() else path
        settings = file.with_name('tokenizer_config.json')
    else:
        file, settings = _download(name)
    if not file.is_file():
        raise UserError(f'{name} holds no tokenizer.json.')
    return _from_files(file, settings if settings.is_file() else None)


def _fetch(url: str) -> tuple[Path, Path | None]:
    """Copies of a ``tokenizer.json`` and of the ``tokenizer_config.json`` beside it, if there is one."""
    file = storage.look_up(url if url.endswith('.json') else storage.join(url, 'tokenizer.json'))
    if (file := file or storage.look_up(url)) is None:
        raise UserError(f'{url} is neither a tokenizer.json nor a folder with one.')
    settings = storage.look_up(storage.join(storage.parent(file.url), 'tokenizer_config.json'))
    return storage.fetch(file), storage.fetch(settings) if settings else None


def _from_files(file: Path, settings: Path | None) -> Tokenizer:
    options = _load(settings, lambda text: dict(json.loads(text))) if settings else {}
    return _load(file, lambda text: Tokenizer(text, options))


def _load(
    path: Path, parse: Callable[[str], Any], form: str = "a tokenizer in Hugging Face's JSON format"
) -> Any:
    text = read_text(path)
    try:
        return parse(text)
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise UserError(f'{path} is not {form}: {error}') from None


def _download(name: str | os.PathLike) -> tuple[Path, Path]:
    """The places of the hub's ``tokenizer.json`` and ``tokenizer_config.json``. The latter may not exist."""
    import huggingface_hub  # Slow to import, and seldom needed.

    problem = (
        f"found {str(name)!r}, expected 'bytes', a tokenizer.json, a folder with one, CLIP's merges file, or "
        'a name on the Hugging Face hub. There is no such file'
    )
    if (
        not isinstance(name, str)
        or name.endswith(('.json', *_MERGES_FILES))
        or name.startswith(('/', '.', '~'))
    ):
        raise UserError(f'{problem}.')
    try:
        file = Path(huggingface_hub.hf_hub_download(name, 'tokenizer.json'))
        with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(name, 'tokenizer_config.json')
    except Exception as error:  # Each version of the client has its own kinds of network error.
        raise UserError(f'{problem}, and the hub did not give one: {storage.hub_reason(error)}.') from None
    return file, file.with_name('tokenizer_config.json')
