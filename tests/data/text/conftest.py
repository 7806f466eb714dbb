import json

import pytest
import tokenizers


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """The folder of cached tokens, new for each test."""
    root = tmp_path_factory.mktemp('cache')
    monkeypatch.setenv('IMOE_CACHE_DIR', str(root))
    return root / 'text'


@pytest.fixture
def write(tmp_path):
    """Writes text, bytes, or a list of documents as JSON lines."""

    def write(name, content):
        if isinstance(content, list):
            content = ''.join(json.dumps({'text': text}) + '\n' for text in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def text_of():
    """All that a dataset of bytes holds."""
    return lambda rows: b''.join(bytes(row['input_ids'][: row['lengths']].tolist()) for row in rows).decode()


@pytest.fixture(scope='session')
def bpe_file(tmp_path_factory):
    """A small tokenizer in the style of GPT-2, which adds a start token unless told not to."""
    backend = tokenizers.ByteLevelBPETokenizer()
    with open(json.decoder.__file__) as source:
        backend.train_from_iterator(
            source, vocab_size=500, special_tokens=['<s>', '</s>'], show_progress=False
        )
    backend.post_processor = tokenizers.processors.TemplateProcessing('<s> $A', special_tokens=[('<s>', 0)])
    path = tmp_path_factory.mktemp('bpe') / 'tokenizer.json'
    backend.save(str(path))
    return path
