"""Sharded ranks that use different parameters, against one process."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from imoe.checkpoint import Checkpoint
from imoe.layers import MoE
from imoe.registry import DATASETS, MODELS
from tests.parallel.runs import assert_same_run, on_ranks, train_all
from tests.parallel.test_agreement import own_config


@DATASETS.register_module(force=True)
class NumberedRows:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        inputs = torch.randn(4, generator=torch.Generator().manual_seed(index))
        return dict(inputs=inputs, labels=torch.tensor(index % 3), numbers=torch.tensor(index))


class Branches(nn.Module):
    """Rows take turns at the first three layers, row 0 alone takes the fourth, and none takes the fifth."""

    def __init__(self):
        super().__init__()
        self.ways = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))
        self.frozen = nn.Linear(4, 4).requires_grad_(False)

    def forward(self, x, number):
        x = self.ways[number % 3](self.frozen(x)).tanh()
        return self.ways[3](x) if number == 0 else x


class BranchingBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches, self.moe = Branches(), MoE(4, 8, 4, 4)

    def forward(self, x, number):
        return x + self.moe(self.branches(x, number))[0]


@MODELS.register_module(force=True)
class Branching(nn.Module):
    """It branches in a block and outside it, which FSDP reduces at different points of the backward pass."""

    def __init__(self):
        super().__init__()
        self.branches, self.block, self.head = Branches(), BranchingBlock(), nn.Linear(4, 3)

    def blocks(self):
        return [self.block]

    def forward(self, inputs, labels, numbers):
        hidden = self.block(self.branches(inputs, int(numbers)), int(numbers))
        return F.cross_entropy(self.head(hidden), labels)


def branching_config(work_dir, **changes):
    """Three updates. On two ranks, each accumulates two micro-batches of one row."""
    base = dict(
        model=dict(type='Branching'),
        train_data=dict(dataset=dict(type='NumberedRows'), batch_size=1, global_batch_size=4),
        val_data=None,
        optimizer__weight_decay=0.1,
        total_epochs=1,
        custom_imports=dict(imports=['tests.parallel.test_unused']),
    )
    return own_config(work_dir, **base | changes)


@pytest.mark.slow
def test_ranks_that_use_different_parameters_match_one_process(tmp_path):
    runs = {
        'fsdp': dict(parallel=dict(fsdp=True)),
        'replicated': dict(parallel=dict(expert=2)),  # It reduces only after the last micro-batch.
        'recomputed': dict(parallel=dict(fsdp=True, expert=2), recompute=True),
        'hybrid': dict(parallel=dict(fsdp=True, hybrid_shard=1)),
        'bf16': dict(parallel=dict(fsdp=True), bf16=True),
    }
    train_all([branching_config(tmp_path / 'one'), branching_config(tmp_path / 'start', optimizer__lr=0.0)])
    on_ranks(2, train_all, [branching_config(tmp_path / name, **changes) for name, changes in runs.items()])

    initial = dict(Checkpoint(tmp_path / 'start').weights())
    idle = {name for name in initial if 'ways.4' in name or 'frozen' in name}
    for name in runs:
        assert_same_run(tmp_path / name, tmp_path / 'one', tolerance=2e-2 if name == 'bf16' else 1e-5)
        weights = Checkpoint(tmp_path / name).weights()
        unchanged = {key for key in initial if torch.equal(weights[key], initial[key])}
        assert unchanged == idle, name
