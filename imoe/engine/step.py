"""The values of one update, and the single host sync that fetches them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from imoe.engine.executor import FurtherPass
from imoe.engine.metrics import ExpertLoad, PendingMetrics, routing_metrics
from imoe.parallel import World
from imoe.parallel.gradients import partial_norms
from imoe.parallel.reducer import HostReducer


class Step:
    """``runner.step``: the current update's values, which stay on the device until ``sync``.

    Attributes:
        metrics: ``runner.metrics``.
        routing: ``runner.routing``.
        expert_counts: By task (None without tasks), then by MoE layer or gate: each expert's assignments.
        failed: Whether the update was skipped for another reason than a routine fp16 overflow.
        applied: Whether the optimizer hook has unscaled the present gradients, and stepped or skipped.
        further_losses: The loss of each pass that ``runner.forward_backward`` has run in this update.
        latest_pass: The function and the keyword arguments of the latest pass.
    """

    def __init__(self, world: World, perplexity: bool = False) -> None:
        self._world = world
        self._perplexity = perplexity
        self._reducer = HostReducer(world)
        self.routing: dict[str, ExpertLoad] = {}
        self.expert_counts: Mapping[Any, dict[str, Any]] = {}
        self.reset()

    def reset(self) -> None:
        """Begin an update. The Runner calls it before ``before_train_iter``."""
        self.metrics: dict[str, Any] = {}
        self.failed = False
        self.applied = False
        self.further_losses: list[float] = []
        self.latest_pass = FurtherPass(None, {})
        self.pending: PendingMetrics | None = None  # What the forward passes returned.
        self._added: dict[str, Tensor] = {}
        self._norm_orders: dict[str, float] = {}
        self._values: dict[str, Any] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        """Have the next ``sync`` sum ``tensor`` over all ranks, and over all calls with this name."""
        self._added[name] = self._added.get(name, 0) + tensor.detach()

    def add_norm(self, name: str, tensors: Sequence[Tensor], order: float = 2) -> None:
        """Have the next ``sync`` give the norm of all ranks' weights or gradients, sharded or not."""
        self._added[name] = partial_norms(tensors, order, self._world)
        self._norm_orders[name] = order

    def read_further(self, pending: PendingMetrics) -> dict[str, Any]:
        """A further pass's metrics over all ranks, for a host sync. The update's own stay as they are."""
        metrics = pending.read(self._world, {}, self._reducer, self._perplexity)[0].metrics
        self.further_losses.append(metrics['loss'])
        return metrics

    def sync(self) -> dict[str, Any]:
        """Fill ``metrics``, and return all that was added in this update, as numbers and NumPy arrays.

        Whatever is still pending takes one device-to-host copy and one collective. If nothing is, it is free.
        """
        if not (self.pending or self._added):
            return self._values
        pending = self.pending or PendingMetrics({}, {}, {})
        summary, sums = pending.read(self._world, self._added, self._reducer, self._perplexity)
        if self.pending:
            self.routing = summary.routing
            self.expert_counts = summary.expert_counts
            merged = summary.metrics | self.metrics | routing_metrics(summary.routing)
            self.metrics.clear()  # In place, since a hook may hold it, and with the losses first.
            self.metrics.update(merged)
        if self._world.size > 1:
            for name, order in self._norm_orders.items():
                sums[name] = torch.linalg.vector_norm(torch.from_numpy(sums[name]), order).item()
        self._values |= sums
        self.pending = None
        self._added.clear()
        self._norm_orders.clear()
        return self._values
