"""FSDP2 over the ranks that hold the same weights: sharded, replicated, or both (hybrid sharding)."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from imoe.layers.modules import blocks_of, list_routers
from imoe.tensors import local


class Sharder:
    """Makes modules into FSDP units, innermost first.

    Scalars, vectors and routers stay whole and in fp32 on every rank. They are a sliver of the weights, FSDP
    cannot shard a scalar, and norms and routing need the precision. So do weights that a block shares with
    another part of the model, since a parameter can belong to one unit only.

    Args:
        model: The model, before any of it is sharded.
        dtype: The type in which weights are gathered. Gradients are summed in fp32.

    Attributes:
        whole: The parameters left whole, whose gradients the caller must sum.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        self._dtype = dtype
        self._unsharded = _tied_across_blocks(model) | set(nn.ModuleList(list_routers(model)).parameters())
        self._ignored: set[nn.Parameter] = set()
        self.whole: list[nn.Parameter] = []

    def shard(self, module: nn.Module, mesh: DeviceMesh, keep_small: bool = True) -> None:
        """Make a unit of all in ``module`` that is not yet in one."""
        replicas, shards = mesh['replicate'].size(), mesh['shard'].size()
        if replicas * shards == 1:  # Experts of which no other rank has a copy.
            self._ignored.update(module.parameters())
            return
        if keep_small:
            small = [p for p in module.parameters() if _is_small(p) or p in self._unsharded]
            self.whole += [parameter for parameter in small if parameter not in self._ignored]
            self._ignored.update(small)
        # Autocast converts the inputs where it helps. FSDP would round rotary angles and labels too.
        policy = MixedPrecisionPolicy(self._dtype, self._dtype and torch.float32, cast_forward_inputs=False)
        unit = fully_shard(
            module,
            mesh=mesh['shard'] if replicas == 1 else mesh['replicate', 'shard'],
            shard_placement_fn=lambda parameter: _even_dimension(parameter, shards),
            mp_policy=policy,
            ignored_params={parameter for parameter in module.parameters() if parameter in self._ignored},
        )
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no pre-multiplied sum.
        _reduce_unused_parameters(unit)

    def keep_stream_in_fp32(self, model: nn.Module) -> None:
        """Autocast leaves embeddings, and so the residual stream, in fp32. Do the same for sharded ones."""
        for module in model.modules():
            if self._dtype and isinstance(module, nn.Embedding):
                module.register_forward_hook(_output_to_fp32)


def prefetch_explicitly(root: FSDPModule, blocks: Sequence[nn.Module]) -> None:
    """All-gather each block's weights, with those of its experts, while the block before it runs.

    FSDP's implicit prefetch relies on the host running ahead of the GPU, which the host sync of expert
    parallelism prevents. Every pass must call all ``blocks`` in order: weights that are prefetched and then
    not used would be taken for the current ones later.
    """
    units: list[list[FSDPModule]] = [
        [m for m in block.modules() if isinstance(m, FSDPModule)] for block in blocks
    ]
    root.set_modules_to_forward_prefetch(units[0])
    for earlier, later in itertools.pairwise(units):
        earlier[0].set_modules_to_forward_prefetch(later)
        # This replaces the default, by which a block prefetches its own experts.
        later[0].set_modules_to_backward_prefetch(later[1:] + earlier)


def follow_frozen_weights(model: nn.Module) -> None:
    """Call it after ``requires_grad`` has changed.

    A unit takes the dtypes of its gradients from the weights that are trained when it first runs. One that
    had none would sum them in half precision.
    """
    for module in model.modules():
        if isinstance(module, FSDPModule):
            group = module._get_fsdp_state()._fsdp_param_group
            if group is not None:
                group._init_mp_dtypes()


def _reduce_unused_parameters(unit: Any) -> None:
    """Make ``unit`` reduce zeros for the parameters that got no gradient on this rank.

    By default FSDP packs only the gradients that exist into its reduce-scatter, so ranks that used different
    parameters would add up unrelated gradients, or hang.
    """
    if hasattr(unit, 'set_reduce_scatter_unused_params'):
        unit.set_reduce_scatter_unused_params(True)
        return
    # Older releases of torch have neither that setting nor a hook that runs just before the reduction.
    group = unit._get_fsdp_state()._fsdp_param_group
    if group is None:
        return
    post_backward = group.post_backward

    def fill_and_reduce(*args: Any) -> None:
        if group.reduce_grads:
            _fill_missing_gradients(group.fsdp_params)
        post_backward(*args)

    group.post_backward = fill_and_reduce


def _fill_missing_gradients(fsdp_parameters: Iterable[Any]) -> None:
    for parameter in fsdp_parameters:
        gathered = getattr(parameter, '_unsharded_param', None)  # It is absent until the unit first runs.
        if gathered is None or not gathered.requires_grad:
            continue
        if gathered.grad is None and parameter.unsharded_accumulated_grad is None:
            gathered.grad = torch.zeros_like(gathered)


def _output_to_fp32(module: nn.Module, inputs: tuple, output: Tensor) -> Tensor:
    return output.float()


def _tied_across_blocks(model: nn.Module) -> set[nn.Parameter]:
    blocks = set(blocks_of(model).values())
    owners = defaultdict(set)

    def visit(module: nn.Module, part: nn.Module) -> None:
        for parameter in module.parameters(recurse=False):
            owners[parameter].add(part)
        for child in module.children():
            visit(child, child if child in blocks else part)

    visit(model, model)
    return {parameter for parameter, parts in owners.items() if len(parts) > 1}


def _is_small(parameter: nn.Parameter) -> bool:
    return local(parameter) is parameter and parameter.ndim <= 1


def _even_dimension(parameter: nn.Parameter, shards: int) -> Shard:
    """FSDP pads the first dimension: 8 experts over 64 ranks would take the memory of 64."""
    taken = {getattr(placement, 'dim', None) for placement in getattr(parameter, 'placements', ())}
    shape = local(parameter).shape
    if not parameter.is_floating_point():  # A quantised row is read and converted as a whole.
        shape = shape[:-1]
    even = [dim for dim, size in enumerate(shape) if size % shards == 0]
    return Shard(min(even, key=lambda dim: dim in taken, default=0))
