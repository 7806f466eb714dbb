"""The cosine schedule of MindFormers."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from imoe.solver import build_optimizer, build_schedule


def rates(policy, length, steps, epoch_iters=0):
    optimizer = build_optimizer(torch.nn.Linear(1, 1), dict(type='SGD', lr=2.0))
    config = dict(policy='MindFormersCosine', **policy)
    schedule, found = build_schedule(config, optimizer, length, epoch_iters=epoch_iters), []
    for step in steps:
        schedule.apply(step)
        found.append(optimizer.param_groups[0]['lr'])
    return found


@given(st.integers(0, 12), st.integers(1, 10), st.sampled_from([0, 0.5]))
def test_the_originals_formula(warmup, length, end):
    def expected(step):
        rise = max(1, warmup)
        if step < rise:
            return 2 * step / rise
        return end + (2 - end) * (1 + math.cos(math.pi * (step - rise) / max(1, length - warmup))) / 2

    found = rates(dict(warmup_steps=warmup, lr_end=end), length, range(length))
    assert found == pytest.approx([expected(step) for step in range(length)])


def test_it_neither_overshoots_nor_rises_again():
    policy = dict(warmup_steps=2, warmup_lr_init=1.0, lr_end=0.5, total_steps=4)
    assert rates(policy, 7, range(7)) == pytest.approx([1, 1.5, 2, 1.25, 0.5, 0.5, 0.5])


@pytest.mark.parametrize('policy', [dict(warmup_epochs=0.7), dict(warmup_ratio=0.29)])
def test_the_warm_up_is_rounded_down(policy):
    assert rates(policy, 10, range(3), epoch_iters=4) == [0, 1, 2]
