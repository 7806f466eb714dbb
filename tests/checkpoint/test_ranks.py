import logging
import math
import resource
import time
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from imoe.checkpoint import Checkpoint, CheckpointStore, Contents, export_weights, load_weights
from imoe.errors import RunError, UserError
from tests.checkpoint.toys import assert_same, flip_last_byte, names, on_ranks

pytestmark = pytest.mark.slow


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def mlp(seed, mesh_shape=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1))
    if mesh_shape:
        mesh = init_device_mesh('cpu', mesh_shape, mesh_dim_names=('data', 'tensor'))
        if mesh_shape[1] > 1:
            parallelize_module(model, mesh['tensor'], {'0': ColwiseParallel(), '2': RowwiseParallel()})
        fully_shard(model, mesh=mesh['data'])
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, foreach=True)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.randn(4, 5, generator=torch.Generator().manual_seed(step))).square().mean().backward()
        optimizer.step()
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def test_a_run_on_four_ranks_continues_in_any_layout(tmp_path):
    def resume(mesh_shape):
        model, optimizer = mlp(1, mesh_shape)
        checkpoint = Checkpoint(tmp_path)
        checkpoint.load_model(model)
        checkpoint.load_optimizer(model, optimizer)
        assert checkpoint.rank_state() == (dist.get_rank() if mesh_shape in ((2, 2), (4, 1)) else None)
        return train(model, optimizer, range(3, 6))

    def first(rank):
        model, optimizer = mlp(0, (2, 2))
        assert isinstance(model[0].weight.placements[0], _StridedShard)
        train(model, optimizer, range(3))
        store = CheckpointStore(tmp_path)
        store.save(3, Contents(model, optimizer, {}, rank), background=True)
        unbroken = train(model, optimizer, range(3, 6))
        store.wait()
        assert_same(resume((2, 2)), unbroken)
        torch.testing.assert_close(resume((4, 1)), unbroken, rtol=0, atol=1e-5)

    def matches(mesh_shape):
        torch.testing.assert_close(resume(mesh_shape), train(*mlp(0), range(6)), rtol=0, atol=1e-5)

    on_ranks(4, first)
    on_ranks(3, lambda rank: matches((3, 1)))
    on_ranks(2, lambda rank: matches((1, 2)))
    matches(None)


def test_every_placement_loads_into_every_other(tmp_path):
    layouts = [
        [Replicate(), Replicate()],
        [Shard(0), Shard(0)],
        [Shard(1), Shard(0)],
        [Replicate(), Shard(1)],
        [_StridedShard(0, split_factor=2), Shard(0)],
        [_StridedShard(1, split_factor=3), Replicate()],
    ]
    values = {'even': torch.randn(8, 12), 'uneven': torch.randn(5, 7), 'tiny': torch.randn(1, 2)}

    def work(rank):
        mesh = init_device_mesh('cpu', (2, 2))

        def build(layout, scale):
            shards = {
                name: distribute_tensor(value * scale, mesh, layout, src_data_rank=None)
                for name, value in values.items()
            }
            return nn.ParameterDict(shards)

        for number, saved in enumerate(layouts):
            CheckpointStore(tmp_path).save(number, Contents(build(saved, 1)))
            checkpoint = Checkpoint(tmp_path)
            assert_same(sorted(checkpoint.weights().items()), sorted(values.items()))
            for layout in layouts:
                model = build(layout, 0)
                checkpoint.load_model(model)
                for name, expected in build(layout, 1).items():
                    assert torch.equal(model[name].to_local(), expected.to_local())

    on_ranks(4, work)
    assert [file.name for file in tmp_path.glob('iter_0/*.safetensors')] == ['model-00000-000.safetensors']
    export_weights(tmp_path, tmp_path / 'w.safetensors')
    assert_same(sorted(load_file(tmp_path / 'w.safetensors').items()), sorted(values.items()))


def test_a_pending_sum_is_saved_and_loaded_as_its_value(tmp_path):
    def work(rank):
        model, mesh = nn.Module(), init_device_mesh('cpu', (2,))
        model.register_buffer('count', DTensor.from_local(torch.tensor([rank + 1.0]), mesh, [Partial()]))
        CheckpointStore(tmp_path).save(1, Contents(model))
        model.count.to_local().fill_(9)
        Checkpoint(tmp_path).load_model(model)
        assert model.count.full_tensor().item() == 3

    on_ranks(2, work)


def test_pipeline_stages_are_merged_and_split_again(tmp_path):
    values = {name: torch.randn(3, 2) for name in 'abc'}

    def stage(own, mesh, scale):
        model = nn.ParameterDict({n: distribute_tensor(values[n] * scale, mesh, [Shard(0)]) for n in own})
        ema = {name: tensor.detach() * 2 for name, tensor in model.items()}
        return (
            model,
            torch.optim.SGD(model.parameters(), momentum=0.9),
            {'hooks': [{'ema': ema}], 'iter': scale},
        )

    def save(rank):
        model, optimizer, state = stage(
            ['ab', 'c'][rank // 2], init_device_mesh('cpu', (2, 2), mesh_dim_names=('p', 'd'))['d'], 1
        )
        for name in set(model) - {'b'}:
            optimizer.state[model[name]]['momentum_buffer'] = -model[name].detach()
        CheckpointStore(tmp_path).save(1, Contents(model, optimizer, state))

    def load(rank):
        own = ['a', 'bc'][rank]
        mesh = [DeviceMesh('cpu', [member]) for member in range(2)][rank]
        model, optimizer, like = stage(own, mesh, 0)
        checkpoint = Checkpoint(tmp_path)
        checkpoint.load_model(model)
        checkpoint.load_optimizer(model, optimizer)
        state = checkpoint.state(like)
        assert (list(state['hooks'][0]['ema']), state['iter'], len(optimizer.state)) == (list(own), 1, 1)
        for name, tensor in state['hooks'][0]['ema'].items():
            assert torch.equal(tensor.full_tensor(), 2 * values[name])
            assert torch.equal(model[name].full_tensor(), values[name])
        assert torch.equal(optimizer.state[model[own[-1]]]['momentum_buffer'].full_tensor(), -values[own[-1]])

    def load_from(rank):
        model = stage(
            ['a', 'c'][rank // 2], init_device_mesh('cpu', (2, 2), mesh_dim_names=('p', 'd'))['d'], 0
        )[0]
        with pytest.raises(UserError, match=r'Not in the model: b$'):
            Checkpoint(tmp_path).load_model(model)
        for path in tmp_path, tmp_path / 'w.pth':
            nn.init.zeros_(*model.parameters())
            report = load_weights(model, path, ['b'], strict=True)
            assert (report.loaded, report.missing, report.unexpected) == (['a', 'c'], [], ['b'])
            assert all(torch.equal(tensor.full_tensor(), values[name]) for name, tensor in model.items())

    torch.save(values, tmp_path / 'w.pth')
    on_ranks(4, save)
    on_ranks(2, load)
    on_ranks(4, load_from)
    assert_same(
        Checkpoint(tmp_path).state(), {'hooks': [{'ema': {n: 2 * v for n, v in values.items()}}], 'iter': 1}
    )


def test_trouble_on_one_rank_is_raised_on_all(tmp_path):
    def work(rank):
        model, store, log = nn.Linear(2, 2), CheckpointStore(tmp_path, keep=2), BufferingHandler(99)
        logging.getLogger('imoe').addHandler(log)
        store.save(1, Contents(model, state={'clock': rank}))
        assert store.newest().state() == {'clock': 0}
        assert ["state['clock']" in record.getMessage() for record in log.buffer] == [True] * (rank == 0)

        with pytest.raises(UserError, match=r"rank_state\['bad'\]"):
            store.save(2, Contents(model, rank_state={'bad': object() if rank else 0}))
        with pytest.raises(RunError, match='must be a DTensor'):
            store.save(2, Contents(nn.Linear(2, 2 + rank)))
        with pytest.raises(RunError, match='contains nan'):
            store.save(2, Contents(nn.ParameterDict({'w': torch.tensor([0, math.nan][rank] * 1.0)})))

        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        large = Contents(model, rank_state=torch.zeros(1 << 19))
        with pytest.raises(RunError, match=r'Cannot write .*iter_2'):
            store.save(2, large)
        store.save(2, large, background=True)
        with pytest.raises(RunError, match=r'Cannot write .*iter_2'):
            for _ in range(3000):
                dist.all_reduce(torch.ones(1))  # Would fail if a rank left the loop alone.
                store.poll()
                time.sleep(0.01)
        assert names(tmp_path) == ['iter_1']

        store.save(2, Contents(model), background=True)
        store.wait()
        if rank == 1:
            flip_last_byte(tmp_path / 'iter_2/rank00001.json')
        assert store.newest().iteration == 1
        assert store.set_aside_after(1).is_dir()
        with pytest.raises(UserError, match=r'absent\.pth'):
            load_weights(model, tmp_path / 'absent.pth')

    on_ranks(2, work)
