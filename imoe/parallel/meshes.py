"""The groups of ranks that a layout calls for."""

from datetime import timedelta

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from imoe.parallel.world import World


class Meshes:
    """Three views of the same ranks, whose order is always pipeline, data, context, tensor.

    Neighbouring ranks, which share a machine, thus exchange the most.

    Attributes:
        tokens: (pipeline, data, context, tensor): who sees which tokens.
        dense: (pipeline, replicate, shard, tensor): who holds which weights.
        experts: (pipeline, replicate, shard, expert, tensor): the same for experts.
    """

    def __init__(self, world: World) -> None:
        layout, self._world = world.layout, world
        holders = world.data_ranks * layout.context  # Ranks with different tokens for the same weights.

        def spread(ranks: int) -> dict[str, int]:
            return dict(replicate=1, shard=ranks) if layout.fsdp else dict(replicate=ranks, shard=1)

        self.tokens = self._mesh(data=world.data_ranks, context=layout.context)
        self.dense = self.experts = self._mesh(**spread(holders))
        if layout.expert > 1:
            self.experts = self._mesh(**spread(holders // layout.expert), expert=layout.expert)
        self.holders = self._mesh(holders=holders).get_group('holders')

    def _mesh(self, **sizes: int) -> DeviceMesh:
        sizes = dict(pipeline=self._world.layout.pipeline, **sizes, tensor=self._world.layout.tensor)
        kind = 'cpu' if self._world.device.type == 'meta' else self._world.device.type
        mesh = init_device_mesh(kind, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups() if self._world.timeout else ():
            set_timeout(group, self._world.timeout)
        return mesh


def set_timeout(group: dist.ProcessGroup | None, seconds: float) -> None:
    """A new group takes torch's default, whatever the timeout of the job is."""
    timeout = timedelta(seconds=seconds)
    if hasattr(dist, 'set_timeout'):
        dist.set_timeout(timeout, group)
    else:  # Before torch 2.14, the function is private.
        dist.distributed_c10d._set_pg_timeout(timeout, group)
