"""Spread a model over the ranks, from outside. Parameter names never depend on the layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from imoe.layers import Experts, MoE
from imoe.layers.modules import blocks_of
from imoe.parallel.context import split_sequences
from imoe.parallel.experts import overlap_shared_expert, split_experts
from imoe.parallel.meshes import Meshes
from imoe.parallel.replica import DataParallelReplica, Replica, ShardedReplica
from imoe.parallel.sharding import Sharder, prefetch_explicitly
from imoe.parallel.stage import Stage, keep_only
from imoe.parallel.tensor import split_head, split_linears
from imoe.parallel.world import World


class StagedReplica(ShardedReplica):
    """A language model whose layers or sequences are divided. Its ``roots`` are ``Stage``s."""

    meshes: Meshes


def parallelize(
    model: nn.Module,
    world: World,
    prepare: Callable[[str], None],
    dtype: torch.dtype | None = None,
    find_unused: bool = False,
) -> Replica:
    """Cut ``model``, in place, down to this rank's part. A collective.

    Args:
        prepare: Called with the name of each block that this rank keeps, just before the block is divided,
            and then with ``''`` for the rest. It makes that part real, so only one is ever held whole.
        dtype: The autocast type, in which FSDP then gathers the weights.
        find_unused: Whether DDP must allow for parameters without a gradient. FSDP always does.
    """
    layout = world.layout
    if world.size == 1 or not (layout.fsdp or layout.fewest_ranks > 1):
        for part in (*blocks_of(model), ''):
            prepare(part)
        if world.size == 1 or world.device.type == 'meta':
            return Replica(model, world)
        return DataParallelReplica(model, world, find_unused)

    meshes = Meshes(world)
    context = meshes.context if layout.context > 1 else None
    stages = []
    if layout.pipeline > 1 or context:
        count = layout.pipeline * layout.virtual_pipeline
        own = range(world.pipeline_rank, count, layout.pipeline)
        stages = [Stage(model, i, count, context, getattr(torch, layout.pipeline_dtype)) for i in own]
        keep_only(model, stages)

    sharder = Sharder(model, dtype if layout.fsdp else None)
    for name, block in blocks_of(model).items():
        prepare(name)
        _divide(block, world, meshes, sharder)
        if context:
            split_sequences(block, context)
        sharder.shard(block, meshes.dense)
    prepare('')
    _divide(model, world, meshes, sharder, outside_blocks=True)
    sharder.keep_stream_in_fp32(model)
    roots: list[Any] = stages or [model]
    for root in roots:
        sharder.shard(root, meshes.dense)
    # Only the language model is known to call each of its blocks, in order.
    if layout.fsdp and layout.expert > 1 and hasattr(model, 'token_inputs'):
        for root in roots:
            prefetch_explicitly(root, list(blocks_of(root.part if stages else root).values()))

    replica = (StagedReplica if stages else ShardedReplica)(
        model, world, roots, sharder.whole, meshes.holders
    )
    if isinstance(replica, StagedReplica):
        replica.meshes = meshes
    return replica


def _divide(
    module: nn.Module, world: World, meshes: Meshes, sharder: Sharder, outside_blocks: bool = False
) -> None:
    """Apply expert and tensor parallelism to what in ``module`` does not have it yet."""
    dims = tuple(dim for dim in ('expert', 'tensor') if getattr(world.layout, dim) > 1)
    for experts in [m for m in module.modules() if type(m) is Experts] if dims else ():
        split_experts(experts, meshes.experts[dims])
        if 'expert' in dims:
            sharder.shard(experts, meshes.experts, keep_small=False)
    for moe in module.modules():
        if 'expert' in dims and isinstance(moe, MoE):
            overlap_shared_expert(moe)
    if 'tensor' in dims and not outside_blocks:
        split_linears(module, meshes.dense['tensor'])
    elif 'tensor' in dims and isinstance(module.head, nn.Linear):
        split_head(module.head, meshes.dense['tensor'])
