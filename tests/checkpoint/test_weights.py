import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from imoe.checkpoint import CheckpointStore, Contents, export_weights, load_weights
from imoe.errors import RunError, UserError
from tests.checkpoint.toys import Toy, assert_same, names


def net(seed, classes=2):
    torch.manual_seed(seed)
    return nn.ModuleDict({'body': nn.Linear(3, 3), 'head': nn.Linear(3, classes)})


@pytest.mark.parametrize('prefix', ['', 'module.', '_orig_mod.module.', 'module._orig_mod.'])
@pytest.mark.parametrize(
    ('file', 'write'),
    [
        ('w.safetensors', save_file),
        ('w.bin', torch.save),
        ('w.pth', lambda weights, file: torch.save({'model': weights, 'epoch': 3}, file)),
        (
            'w.pt',
            lambda weights, file: torch.save(
                {'state_dict': weights}, file, _use_new_zipfile_serialization=False
            ),
        ),
    ],
)
def test_every_kind_of_file_loads(tmp_path, file, write, prefix):
    write({prefix + name: tensor for name, tensor in net(0).state_dict().items()}, tmp_path / file)
    model = net(1)
    assert len(load_weights(model, tmp_path / file, strict=True).loaded) == 4
    assert_same(model.state_dict(), net(0).state_dict())


def test_a_module_of_the_model_called_module_keeps_its_name(tmp_path):
    torch.save(nn.ModuleDict({'module': net(0)}).state_dict(), tmp_path / 'w.pth')
    assert len(load_weights(nn.ModuleDict({'module': net(1)}), tmp_path / 'w.pth', strict=True).loaded) == 4


def test_a_checkpoint_and_its_export_load_without_optimizer_files(tmp_path):
    CheckpointStore(tmp_path / 'checkpoints').save(1, Contents(Toy(0)))
    (tmp_path / 'checkpoints/iter_1/optimizer.json').unlink()
    export_weights(tmp_path, tmp_path / 'out/w.safetensors')
    assert_same(
        sorted(load_file(tmp_path / 'out/w.safetensors').items()), sorted(Toy(0).state_dict().items())
    )
    for path in tmp_path, tmp_path / 'out/w.safetensors':
        model = Toy(1)
        load_weights(model, path, strict=True)
        assert_same(model.state_dict(), Toy(0).state_dict())


def test_a_failed_export_keeps_the_old_file(tmp_path, monkeypatch):
    def full(path):
        raise OSError('No space left on device')

    CheckpointStore(tmp_path).save(1, Contents(Toy()))
    (tmp_path / 'w.safetensors').write_text('old')
    monkeypatch.setattr('os.fsync', full)
    with pytest.raises(RunError, match=r'w\.safetensors: No space'):
        export_weights(tmp_path, tmp_path / 'w.safetensors')
    assert (names(tmp_path), (tmp_path / 'w.safetensors').read_text()) == (['iter_1', 'w.safetensors'], 'old')


def test_misfits_are_logged_and_skipped_or_with_strict_refused(tmp_path, caplog):
    weights, file, model = net(0, classes=5).state_dict(), tmp_path / 'w.pth', net(1)
    weights['pooler'] = weights.pop('body.bias')
    torch.save(weights, file)
    with pytest.raises(UserError, match=r'lacks body\.bias, pooler'):
        load_weights(model, file, ['head'], strict=True)
    with pytest.raises(UserError, match=r"allow_missing: 'haed\.bias' matches no name.*'head\.bias'"):
        load_weights(model, file, ['haed.bias'])
    assert_same(model.state_dict(), net(1).state_dict())

    report = load_weights(model, file)
    assert (report.loaded, report.missing, report.unexpected) == (['body.weight'], ['body.bias'], ['pooler'])
    assert report.wrong_shape == {'head.weight': ((5, 3), (2, 3)), 'head.bias': ((5,), (2,))}
    assert all(
        name in caplog.text for name in ('body.bias', 'pooler', 'head.weight (file (5, 3), model (2, 3))')
    )
    assert_same(dict(model.state_dict()), {**net(1).state_dict(), 'body.weight': weights['body.weight']})
    assert load_weights(model, file, ['head.*', '*.bias', 'pooler'], strict=True) == report


def test_nothing_fitting_is_an_error_unless_all_is_allowed(tmp_path):
    save_file({'other': torch.ones(1)}, tmp_path / 'w.safetensors')
    with pytest.raises(UserError, match=r'No tensor in .*w\.safetensors fits'):
        load_weights(net(0), tmp_path / 'w.safetensors', ['head'])
    assert load_weights(net(0), tmp_path / 'w.safetensors', ['head', 'body']).loaded == []


def test_one_name_of_tied_weights_is_enough(tmp_path):
    torch.save(
        {name: value for name, value in Toy(0).state_dict().items() if name != 'head.weight'},
        tmp_path / 'w.pt',
    )
    model = Toy(1)
    assert load_weights(model, tmp_path / 'w.pt', strict=True).missing == []
    assert torch.equal(model.head.weight, Toy(0).head.weight)


def test_the_model_may_read_a_foreign_format(tmp_path):
    model = net(1)
    model.foreign_weights = lambda path: net(0).state_dict() if path.is_dir() else None
    load_weights(model, tmp_path)
    assert_same(model.state_dict(), net(0).state_dict())
    torch.save(net(2).state_dict(), tmp_path / 'w.pth')
    load_weights(model, tmp_path / 'w.pth')
    assert_same(model.state_dict(), net(2).state_dict())


@pytest.mark.parametrize('name', ['w.safetensors', 'w.pth', 'w.txt'])
@pytest.mark.parametrize('kept', [None, 0, 0.5, 0.99])
def test_missing_and_truncated_files_are_named(tmp_path, name, kept):
    file = tmp_path / name
    if kept is not None:
        (save_file if name == 'w.safetensors' else torch.save)(net(0).state_dict(), file)
        os.truncate(file, int(file.stat().st_size * kept))
    with pytest.raises(UserError, match=f'Cannot load weights from {file}'):
        load_weights(net(1), file)


def test_a_file_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'made'),)

    torch.save({'model': net(0).state_dict(), 'meta': MakesFolder()}, tmp_path / 'w.pth')
    assert load_weights(net(1), tmp_path / 'w.pth', strict=True).loaded == list(net(0).state_dict())
    assert names(tmp_path) == ['w.pth']
