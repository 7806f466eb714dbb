import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from imoe.checkpoint import Checkpoint, CheckpointStore, Contents, writer
from imoe.errors import UserError
from tests.checkpoint.toys import Toy, assert_same, every_kind, flip_last_byte, names, train


@pytest.fixture
def saved(tmp_path):
    model = Toy()
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, range(2))
    CheckpointStore(tmp_path / 'checkpoints').save(
        2, Contents(model, optimizer, every_kind(), [torch.ones(2)])
    )
    return tmp_path / 'checkpoints/iter_2', model


@pytest.mark.parametrize(
    ('kind', 'options'),
    [
        ('AdamW', {'fused': True}),
        ('AdamW', {'foreach': True, 'amsgrad': True}),
        ('SGD', {'momentum': 0.9}),
        ('SGD', {}),
        ('NAdam', {}),
        ('ASGD', {}),
        ('Adagrad', {}),
        ('Adafactor', {}),
    ],
)
def test_resumed_training_equals_unbroken_training(tmp_path, kind, options):
    unbroken, resumed = Toy(0), Toy(1)
    first, second = (
        getattr(torch.optim, kind)(m.parameters(), lr=0.1, **options) for m in (unbroken, resumed)
    )
    train(unbroken, first, range(3))
    CheckpointStore(tmp_path).save(3, Contents(unbroken, first))
    train(unbroken, first, range(3, 6))

    checkpoint = Checkpoint(tmp_path)
    checkpoint.load_model(resumed)
    checkpoint.load_optimizer(resumed, second)
    train(resumed, second, range(3, 6))
    assert_same(resumed.state_dict(), unbroken.state_dict())
    torch.testing.assert_close(second.state_dict()['state'], first.state_dict()['state'], rtol=0, atol=0)
    assert resumed.head.weight is resumed.embed.weight


def test_optimizer_state_follows_names_and_dtypes_and_leaves_the_rate(saved):
    model = Toy(1).double()
    optimizer = torch.optim.AdamW([*model.parameters()][::-1], lr=0.5)
    optimizer.state[model.idle]['stale'] = 1
    Checkpoint(saved[0]).load_optimizer(model, optimizer)
    assert model.idle not in optimizer.state
    state = optimizer.state[model.scale]
    assert (state['step'].item(), state['step'].dtype, state['exp_avg'].dtype) == (
        2,
        torch.float32,
        torch.float64,
    )
    assert optimizer.state[model.embed.weight]['exp_avg'].shape == (7, 3)
    assert optimizer.param_groups[0]['lr'] == 0.5


def test_state_is_read_whole_or_in_part(saved):
    checkpoint = Checkpoint(saved[0])
    assert_same(checkpoint.state(), every_kind())
    assert_same(checkpoint.rank_state(), [torch.ones(2)])
    assert_same(checkpoint.state(at=('a', 'b')), every_kind()['a']['b'])
    (saved[0] / 'state-00000-000.safetensors').unlink()
    assert_same(checkpoint.state(at='plain'), every_kind()['plain'])
    with pytest.raises(UserError, match=r"has no state\['absent'\]"):
        checkpoint.state(at='absent')


def test_files_are_json_and_safetensors_with_tied_weights_once(saved):
    path, model = saved
    for file in path.iterdir():
        assert (
            load_file(file)
            if file.suffix == '.safetensors'
            else json.loads(file.read_text())['format_version']
        )
    stored = load_file(path / 'model-00000-000.safetensors')
    assert torch.equal(stored['embed.weight'], model.embed.weight)
    assert 'head.weight' not in stored


@pytest.mark.filterwarnings('ignore:torch.distributed is disabled')
def test_the_files_say_where_their_blocks_lie_as_torchs_own_writer_does(tmp_path):
    CheckpointStore(tmp_path).save(1, Contents(Toy()))
    ours = tmp_path / 'iter_1/model-00000-000.safetensors'
    storage_writer = dcp.HuggingFaceStorageWriter(str(tmp_path / 'torch'), save_distributed=True)
    dcp.save(load_file(ours), storage_writer=storage_writer, no_dist=True)
    (theirs,) = tmp_path.glob('torch/*.safetensors')
    found, expected = (safe_open(file, 'pt').metadata() for file in (ours, theirs))
    assert json.loads(found.pop('DCP_SHARDING_INFO')) == json.loads(expected.pop('DCP_SHARDING_INFO'))
    assert found == expected


def test_large_parts_are_split_into_files(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, 'FILE_BYTES', 40)
    CheckpointStore(tmp_path).save(1, Contents(Toy()))
    assert len(list(tmp_path.glob('iter_1/model-*'))) > 3
    assert_same(dict(Checkpoint(tmp_path).weights()), dict(Toy().state_dict()))


def test_a_checkpoint_its_folder_and_the_work_directory_all_open(saved):
    path = saved[0]
    assert [Checkpoint(given).path for given in (path, path.parent, str(path.parents[1]))] == [path] * 3
    with pytest.raises(UserError, match='iter_9: it does not exist'):
        Checkpoint(path.parent / 'iter_9')


@pytest.mark.parametrize('damage', [flip_last_byte, Path.unlink, lambda file: file.write_bytes(b'{}')])
def test_damage_to_any_file_is_named(saved, damage):
    path = saved[0]
    for name in names(path):
        whole = (path / name).read_bytes()
        damage(path / name)
        with pytest.raises(UserError, match=f'iter_2 is damaged: {name}'):
            Checkpoint(path)
        (path / name).write_bytes(whole)


def test_an_altered_iteration_is_damage(saved):
    manifest = saved[0] / 'checkpoint.json'
    manifest.write_text(manifest.read_text().replace('"iteration": 2', '"iteration": 3'))
    with pytest.raises(UserError, match='damaged'):
        Checkpoint(saved[0])


def test_weights_open_without_the_optimizer_files(saved):
    path, model = saved
    for file in path.glob('optimizer*'):
        file.unlink()
    checkpoint = Checkpoint(path, optimizer=False)
    assert_same(dict(checkpoint.weights()), dict(model.state_dict()))
    with pytest.raises(UserError, match='damaged: optimizer'):
        checkpoint.load_optimizer(model, torch.optim.AdamW(model.parameters()))


def test_another_model_is_refused_unchanged_with_the_differences(saved):
    model = Toy(1)
    del model.idle
    model.extra, model.scale = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(2))
    with pytest.raises(
        UserError, match=r'checkpoint: extra\n.*model: idle\n.*scale \(saved \(\), model \(2,\)'
    ):
        Checkpoint(saved[0]).load_model(model)
    assert torch.equal(model.embed.weight, Toy(1).embed.weight)


def test_a_model_on_the_meta_device_is_refused(saved):
    with pytest.raises(UserError, match='meta device'):
        Checkpoint(saved[0]).load_model(Toy().to('meta'))


def test_extra_state_of_a_module_comes_back(tmp_path):
    class Noted(nn.Linear):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, note):
            self.note = note

    first, second = Noted(1, 1), Noted(1, 1)
    first.note = {'seen': torch.arange(3)}
    CheckpointStore(tmp_path).save(0, Contents(first))
    Checkpoint(tmp_path).load_model(second)
    assert_same(second.state_dict(), first.state_dict())


def test_the_stored_format_1_checkpoint_opens():
    """Two ranks wrote it. It is never written again: every later release must pass this as it stands."""
    checkpoint = Checkpoint(Path(__file__).parent / 'format_1')
    model = nn.ParameterDict({name: torch.zeros(5, 2) for name in ('rows', 'strided')})
    model['tied'] = model['rows']
    optimizer = torch.optim.AdamW(model.parameters())
    checkpoint.load_model(model)
    checkpoint.load_optimizer(model, optimizer)
    whole = torch.arange(10.0).view(5, 2)
    assert (checkpoint.iteration, checkpoint.world_size, checkpoint.rank_state()) == (7, 2, None)
    assert_same(dict(model.state_dict()), {'rows': whole, 'strided': -whole, 'tied': whole})
    assert_same(list(optimizer.state.values()), [{'step': torch.tensor(7.0), 'exp_avg': whole / 2}])
    assert_same(checkpoint.state(), every_kind())
