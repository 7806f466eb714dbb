"""Faults planted in a model, to show that the simulated device finds them."""

import re

import pytest
import torch
import torch.distributed as dist

from imoe.engine.prefetch import Uploads
from imoe.models import MoELM
from tests.device import runs
from tests.device.test_prefetch import train_ahead
from tests.toys import toy_config

pytestmark = pytest.mark.slow


def observe_with(fault, work_dir):
    """A run of the language model in which ``fault`` sees the last hidden states. Or else its error."""
    features = MoELM.features

    def faulty(*args, **kwargs):
        hidden, routing = features(*args, **kwargs)
        return fault(hidden), routing

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MoELM, 'features', faulty)
        try:
            return runs.observe(runs.lm(work_dir, model_device='cuda', total_iters=3))
        except RuntimeError as error:
            return str(error)


def forget_the_device(hidden):
    return hidden + torch.zeros(hidden.shape)


def take_another_card(hidden):
    return hidden + torch.zeros(hidden.shape, device='cuda:1')


def read_a_value(hidden):
    return hidden if hidden.isfinite().all() else torch.zeros_like(hidden)


def read_a_gradient(hidden):
    if hidden.requires_grad:
        hidden.register_hook(lambda grad: grad / max(grad.abs().max().item(), 1))
    return hidden


@pytest.mark.parametrize(('fault', 'other'), [(forget_the_device, 'cpu'), (take_another_card, 'cuda:1')])
def test_a_tensor_on_the_wrong_device_is_refused(on_simulated, tmp_path, fault, other):
    assert f'aten::add.Tensor found cuda:0 and {other}' in on_simulated(observe_with, fault, tmp_path)


@pytest.mark.parametrize('fault', [read_a_value, read_a_gradient])
def test_an_extra_sync_is_reported_with_its_line(on_simulated, tmp_path, fault):
    *extra, usual = on_simulated(observe_with, fault, tmp_path).syncs[2]
    assert len(extra) == 2  # One for each micro-batch.
    assert all(re.match(r'tests/device/test_simulated\.py:\d+ ', place) for place in extra)
    assert usual.startswith('imoe/tensors.py')


def train_with_unguarded_copies(work_dir):
    def take(uploads, tensor):
        return uploads._started[tensor][0] if tensor in uploads._started else tensor.cuda()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError) as caught:
        patch.setattr(Uploads, '_take', take)
        train_ahead(toy_config(work_dir))
    return str(caught.value)


def test_a_side_copy_that_is_used_too_early_is_refused(on_simulated, tmp_path):
    assert "before ['record_stream', 'wait_event']" in on_simulated(train_with_unguarded_copies, tmp_path)


def all_reduce_on_both_devices():
    total = torch.ones(2, device='cuda')
    dist.all_reduce(total)
    with pytest.raises(RuntimeError, match='No backend type associated with device type cpu'):
        dist.all_reduce(torch.ones(2))
    return str(total.device), total.tolist()


def test_collectives_take_only_tensors_on_the_device(ranks_of):
    results = ranks_of('simulated', 2).run(all_reduce_on_both_devices)
    assert results == [('cuda:0', [2, 2]), ('cuda:1', [2, 2])]
