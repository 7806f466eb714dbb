import pickle

import pytest
import torch

from imoe.data import read_class_names
from imoe.errors import UserError


@pytest.mark.parametrize('text', ['\ufeffsea lion \r\n\r\ncafé\r\n', 'café\t1\nsea lion\t0'])
def test_text_files(tmp_path, text):
    (tmp_path / 'names.txt').write_bytes(text.encode())
    assert read_class_names(tmp_path / 'names.txt') == ['sea lion', 'café']


@pytest.mark.parametrize(
    ('text', 'message'), [('\n', 'no class names'), ('a\t0\nb\t0', 'line 2'), ('a\t0\nb', 'line 2')]
)
def test_mistakes_in_text_files(tmp_path, text, message):
    (tmp_path / 'names.txt').write_text(text)
    with pytest.raises(UserError, match=message):
        read_class_names(tmp_path / 'names.txt')


def test_pickled_token_ids_need_their_tokenizer(tmp_path):
    path, entries = tmp_path / 'names.pkl', [torch.tensor(list(b'cat')), [torch.tensor(list(b'dog'))] * 2]
    path.write_bytes(pickle.dumps({'data': entries, 'modality': 'text'}))
    assert read_class_names(path, 'bytes') == ['cat', 'dog']
    with pytest.raises(UserError, match='holds token ids'):
        read_class_names(path)
    path.write_bytes(pickle.dumps({'data': [torch.tensor([596, 49407])]}))
    with pytest.raises(UserError, match=r'class 0.*below 256'):
        read_class_names(path, 'bytes')
