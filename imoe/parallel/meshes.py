"""The groups of ranks that a layout calls for."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from imoe.parallel.world import World


class Meshes:
    """Views of the same ranks, whose order is always pipeline, data, context, tensor.

    Neighbouring ranks, which share a machine, thus communicate the most. Each NCCL communicator costs GPU
    memory and time at the start, so dimensions with the same ranks share one, and those of size 1 have none.

    Attributes:
        dense: (pipeline, replicate, shard, tensor): who holds which weights.
        experts: (pipeline, replicate, shard, expert, tensor): the same for experts.
        holders: The ranks with different tokens for the same weights.
        context: The ranks that split a sequence.
        pipeline: The ranks that split the layers.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        layout = world.layout
        self._groups: dict[tuple[int, int], ProcessGroup] = {}
        holders = world.data_ranks * layout.context
        shards = layout.fsdp_shards(world.size)
        self.dense = self.experts = self._mesh(replicate=holders // shards, shard=shards)
        if layout.expert > 1:
            shards = max(1, shards // layout.expert)
            replicas = holders // (shards * layout.expert)
            self.experts = self._mesh(replicate=replicas, shard=shards, expert=layout.expert)
        self.holders = self._group(holders, stride=layout.tensor)
        self.context = self._group(layout.context, stride=layout.tensor)
        self.pipeline = self.dense.get_group('pipeline')

    def _mesh(self, **sizes: int) -> DeviceMesh:
        sizes = dict(pipeline=self._world.layout.pipeline, **sizes, tensor=self._world.layout.tensor)
        ranks = torch.arange(self._world.size, device='cpu').view(*sizes.values())
        groups = [self._group(size, stride) for size, stride in zip(ranks.shape, ranks.stride(), strict=True)]
        kind = 'cpu' if self._world.device.type == 'meta' else self._world.device.type
        return DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=tuple(sizes))

    def _group(self, size: int, stride: int) -> ProcessGroup:
        """This rank's group of ``size`` ranks that lie ``stride`` apart. A collective."""
        key = (size, stride if size > 1 else 1)
        if key not in self._groups:
            self._groups[key] = self._new_group(size, stride)
            if self._world.timeout:
                set_timeout(self._groups[key], self._world.timeout)
        return self._groups[key]

    def _new_group(self, size: int, stride: int) -> ProcessGroup:
        everyone: Any = dist.group.WORLD
        if size == self._world.size:
            return everyone
        if size == 1:  # FSDP and DTensor ask such a group for its size, and send nothing through it.
            backend = None if self._world.device.type == 'meta' else 'gloo'
            return dist.new_group([self._world.rank], backend=backend, use_local_synchronization=True)
        ranks = torch.arange(self._world.size, device='cpu').view(-1, size, stride)
        members = ranks.mT.reshape(-1, size).tolist()
        if everyone.bound_device_id:  # NCCL then makes all of the groups in one step.
            return dist.split_group(split_ranks=members)  # type: ignore[return-value]
        return dist.new_subgroups_by_enumeration(members)[0]


def set_timeout(group: ProcessGroup | None, seconds: float) -> None:
    """A new group takes torch's default, whatever the timeout of the job is."""
    timeout = timedelta(seconds=seconds)
    if hasattr(dist, 'set_timeout'):
        dist.set_timeout(timeout, group)
    else:  # Before torch 2.14, the function is private.
        dist.distributed_c10d._set_pg_timeout(timeout, group)
