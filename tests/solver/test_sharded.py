"""Two processes with sharded parameters against one process. This file is also the program that they run."""

import os
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from imoe.errors import ConfigError
from imoe.solver import build_optimizer, plan_groups

# Name: (shape, mesh, placements). Odd sizes give uneven shards, and the single row an empty one.
LAYOUT = {
    'rows': ((5, 4), 'line', [Shard(0)]),
    'columns': ((4, 7), 'line', [Shard(1)]),
    'row': ((1, 4), 'line', [Shard(0)]),
    'vector': ((5,), 'line', [Shard(0)]),
    'copied': ((3, 4), 'line', [Replicate()]),
    'experts': ((4, 3, 5), 'grid', [Shard(1), Shard(0)]),
    'cut_experts': ((2, 2, 5, 3), 'grid', [Shard(0), Shard(2)]),
    'plain': ((3, 3), None, None),
}
TORCH = ['AdamW', 'Adam', 'SGD', 'ASGD', 'Adadelta', 'Adagrad', 'Adamax', 'NAdam', 'RAdam', 'RMSprop']
OWN = ['BertAdam', 'TransformerAdamW', 'LAMB', 'LARS', 'Muon']


def train(name, meshes=None):
    """The weights after three steps, and the number of all-reduces in the last one."""
    torch.manual_seed(0)

    def draw(key):
        shape, mesh, placements = LAYOUT[key]
        tensor = torch.randn(shape)
        return (
            distribute_tensor(tensor, meshes[mesh], placements, src_data_rank=None)
            if meshes and mesh
            else tensor
        )

    cfg = dict(type=name, lr=0.1, paramwise_cfg=dict(custom_keys={'experts': dict(lr_mult=2)}))
    cfg.update({'Muon': dict(ns_dtype='float32'), 'LARS': dict(trust_coefficient=0.5)}.get(name, {}))
    model = nn.Sequential(nn.ParameterDict({key: torch.empty(shape) for key, (shape, *_) in LAYOUT.items()}))
    plan = plan_groups(model, cfg)
    model[0].update({key: nn.Parameter(draw(key)) for key in LAYOUT})
    optimizer = build_optimizer(model, cfg, groups=plan)
    for _ in range(3):
        for key in LAYOUT:
            model[0][key].grad = draw(key)
        if meshes and name in OWN:
            half = model[0]['copied'].grad.to_local() / 2
            model[0]['copied'].grad = DTensor.from_local(half, meshes['line'], [Partial()])
        with mock.patch.object(dist, 'all_reduce', wraps=dist.all_reduce) as all_reduce:
            optimizer.step()
    for param, state in optimizer.state.items():  # Checkpoints rely on this.
        alike = [value for value in state.values() if getattr(value, 'shape', None) == param.shape]
        assert all(isinstance(value, DTensor) == isinstance(param, DTensor) for value in alike)
    weights = {k: p.full_tensor() if isinstance(p, DTensor) else p.data for k, p in model[0].items()}
    return weights, all_reduce.call_count


@pytest.mark.slow
def test_two_processes_equal_one(tmp_path):
    env = dict(
        os.environ, OMP_NUM_THREADS='1', GLOO_SOCKET_IFNAME='lo0' if sys.platform == 'darwin' else 'lo'
    )
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), str(tmp_path)], env=env) for rank in (0, 1)
    ]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in (0, 1):
        results = torch.load(tmp_path / f'{rank}.pt', weights_only=True)
        for name in TORCH + OWN:
            weights, all_reduces = results[name]
            torch.testing.assert_close({name: weights}, {name: train(name)[0]})
            assert all_reduces <= 3  # One for each axis of each mesh.


def main(rank, folder):
    dist.init_process_group('gloo', f'file://{folder}/store', timedelta(seconds=60), world_size=2, rank=rank)
    meshes = {'line': init_device_mesh('cpu', (2,)), 'grid': init_device_mesh('cpu', (1, 2))}
    torch.save({name: train(name, meshes) for name in TORCH + OWN}, f'{folder}/{rank}.pt')
    for name in ('Adafactor', 'Rprop'):
        with pytest.raises(ConfigError, match='sharded parameters'):
            train(name, meshes)
    dist.destroy_process_group()


if __name__ == '__main__':
    main(int(sys.argv[1]), sys.argv[2])
