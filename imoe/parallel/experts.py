"""Experts divided over ranks: whole ones over the expert ranks, and their width over the tensor ranks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from imoe.layers import Experts
from imoe.ops import combine, expert_ffn, gather, group_by_expert
from imoe.parallel.collectives import exchange, share, sum_parts

_BY_WIDTH = dict(up_weight=Shard(2), down_weight=Shard(2), up_bias=Shard(2), down_bias=Replicate())


def split_experts(experts: Experts, mesh: DeviceMesh) -> None:
    """Keep this rank's part of each weight. ``mesh`` has the dimensions ``expert``, ``tensor`` or both."""
    dims = mesh.mesh_dim_names or ()
    for name, whole in list(experts.named_parameters()):
        placements = [Shard(0) if dim == 'expert' else _BY_WIDTH[name] for dim in dims]
        part = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None)
        setattr(experts, name, nn.Parameter(part, whole.requires_grad))
    experts.__class__ = SplitExperts
    for dim in ('expert', 'tensor'):
        setattr(experts, f'{dim}_group', mesh.get_group(dim) if dim in dims else None)


class SplitExperts(Experts):
    """Computes what ``Experts`` does. Every rank runs the same collectives, whatever tokens it has."""

    expert_group: ProcessGroup | None
    tensor_group: ProcessGroup | None

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, keep: Tensor | None = None) -> Tensor:
        if self.tensor_group:
            x, weights = share(x, self.tensor_group), share(weights, self.tensor_group)
        if self.expert_group:
            output = self._dispatch(x, ids, weights, keep, self.expert_group)
        else:
            output = self._compute(x, ids, weights, keep)
        return sum_parts(output, self.tensor_group) if self.tensor_group else output

    def _dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor, keep: Tensor | None, group: ProcessGroup
    ) -> Tensor:
        """1. Sort the assignments by expert, and so by rank. 2. Tell each rank how many each of its experts
        gets. 3. Send the rows, and compute there. 4. Send the results back, and combine them.
        """
        ranks, held = group.size(), len(self.up_weight) // group.size()
        grouping = group_by_expert(ids, ranks * held, keep)
        outgoing = grouping.offsets.diff()
        incoming = exchange(outgoing, [held] * ranks, [held] * ranks, group)  # [ranks * held]
        sent, received = torch.stack([outgoing, incoming]).view(2, ranks, held).sum(2).tolist()

        if torch.is_autocast_enabled(x.device.type):  # The products would round it anyway.
            x = x.to(torch.get_autocast_dtype(x.device.type))
        rows = exchange(gather(x, grouping)[: sum(sent)], sent, received, group)
        owners = torch.arange(held, device=x.device).repeat(ranks)
        owners = owners.repeat_interleave(incoming, output_size=len(rows))[:, None]
        rows = exchange(self._compute(rows, owners, weights.new_ones(owners.shape)), received, sent, group)
        if keep is not None:  # The rows of dropped assignments are never read, but must exist.
            rows = F.pad(rows, (0, 0, 0, ids.numel() - len(rows)))
        return combine(rows, weights, grouping)

    def _compute(self, x: Tensor, ids: Tensor, weights: Tensor, keep: Tensor | None = None) -> Tensor:
        up, down, up_bias, down_bias = (
            None if (part := getattr(self, name)) is None else part.to_local() for name in _BY_WIDTH
        )
        assert up is not None and down is not None
        if down_bias is not None and self.tensor_group:  # The ranks' outputs are summed, so only one adds it.
            down_bias = share(down_bias, self.tensor_group) * (self.tensor_group.rank() == 0)
        grouping = group_by_expert(ids, len(up), keep)
        return expert_ffn(x, weights, grouping, up, down, up_bias, down_bias, activation=self.activation)
