import argparse
import collections
import os
import pickle
import sys
import types

import numpy as np
import pytest
import torch

from imoe.errors import UserError
from imoe.pickles import Foreign, read_pickle

SAVERS = {
    'zip': torch.save,
    'older': lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
    'pickle 2': lambda value, path: path.write_bytes(pickle.dumps(value, 2)),
    'pickle 5': lambda value, path: path.write_bytes(pickle.dumps(value, 5)),
}
each_format = pytest.mark.parametrize('save', SAVERS.values(), ids=SAVERS)


@each_format
def test_tensors_arrays_and_namespaces_come_back(tmp_path, save):
    base = torch.arange(24.0).view(4, 6)
    tensors = {
        'view': base.T[1:, ::2],
        'half': base.bfloat16(),
        'empty': torch.zeros(0, 2),
        'one': torch.tensor(7),
    }
    tensors |= {'parameter': torch.nn.Parameter(base), 'state': torch.nn.BatchNorm1d(2).state_dict()}
    array = np.asfortranarray(np.arange(6, dtype='>i2').reshape(2, 3))
    plain = [{1, 2}, b'\xff', b'', np.float32(0.5), collections.defaultdict(list, a=[1]), torch.Size([2])]
    save(
        dict(tensors=tensors, array=array, plain=plain, args=argparse.Namespace(lr=[0.1])), tmp_path / 'a.pt'
    )
    found = read_pickle(tmp_path / 'a.pt')
    torch.testing.assert_close(found['tensors'], tensors, rtol=0, atol=0)
    assert type(found['array']) is np.ndarray and np.array_equal(found['array'], array)
    assert (found['plain'], found['args']) == (plain, {'lr': [0.1]})


@each_format
def test_a_call_is_recorded_and_not_made(tmp_path, save):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'made'),)

    save([MakesFolder(), collections.deque([1, 2])], tmp_path / 'a.pt')
    call, queue = read_pickle(tmp_path / 'a.pt')
    assert isinstance(call, Foreign) and call.name.endswith('.mkdir') and not os.path.exists(*call.args)
    assert queue.contents == {0: 1, 1: 2}


def test_omegaconf_nodes_become_plain_without_their_library(tmp_path, monkeypatch):
    module = types.ModuleType('omegaconf')
    module.Node = type('Node', (types.SimpleNamespace,), {'__module__': 'omegaconf'})
    config = module.Node(_parent=None)
    config._content = {'betas': module.Node(_parent=config, _content=[module.Node(_parent=config, _val=0.9)])}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, 'omegaconf', module)
        torch.save({'cfg': config}, tmp_path / 'a.pt')
    assert read_pickle(tmp_path / 'a.pt') == {'cfg': {'betas': [0.9]}}


@each_format
def test_a_truncated_file_is_named(tmp_path, save):
    save(torch.ones(1000), path := tmp_path / 'cut.pt')
    os.truncate(path, path.stat().st_size - 500)
    with pytest.raises(UserError, match=r'cut\.pt is damaged'):
        read_pickle(path)


def test_arrays_of_objects_and_missing_files_are_refused(tmp_path):
    with pytest.raises(UserError, match='Cannot read'):
        read_pickle(tmp_path / 'a.pkl')
    (tmp_path / 'a.pkl').write_bytes(pickle.dumps(np.array([None])))
    with pytest.raises(UserError, match='an array of object'):
        read_pickle(tmp_path / 'a.pkl')
