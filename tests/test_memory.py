"""How much memory there is, and which errors mean that it ran out."""

import errno
import math
import pickle
import resource
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from imoe import memory
from imoe.errors import UserError

GIB = 2**30
CPU = torch.device('cpu')


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out the kernel's files for a machine with 64 GiB, and sets the process's limits."""

    def machine(files=(), swap=0, limits=()):
        meminfo = f'MemTotal:  {64 * 2**20} kB\nMemFree:  5 kB\nSwapTotal:  {swap * 2**20} kB\n'
        for name, content in {'proc/meminfo': meminfo, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f'{content}\n')
        monkeypatch.setattr(
            resource, 'getrlimit', lambda kind: (dict(limits).get(kind, unlimited), unlimited)
        )

    unlimited = resource.RLIM_INFINITY
    monkeypatch.setattr(memory, '_PROC', tmp_path / 'proc')
    monkeypatch.setattr(memory, '_CGROUPS', tmp_path / 'cgroup')
    return machine


SLURM = {
    'proc/self/cgroup': '0::/slurm/job_1/step_0',
    'cgroup/slurm/job_1/memory.max': 8 * GIB,
    'cgroup/slurm/job_1/step_0/memory.max': 'max',
}
OLD_DOCKER = {
    'proc/self/cgroup': '5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc',
    'cgroup/memory/memory.limit_in_bytes': 2 * GIB,
}


@pytest.mark.parametrize(
    ('setup', 'gibibytes', 'source'),
    [
        ({}, 64, 'machine'),
        (dict(swap=4), 68, 'machine'),
        (dict(files=SLURM), 8, 'cgroup'),
        (dict(files=SLURM, swap=4), 12, 'cgroup'),
        (dict(files=OLD_DOCKER), 2, 'cgroup'),
        (dict(files=SLURM, limits={resource.RLIMIT_AS: 3 * GIB}), 3, 'ulimit -v'),
        (dict(limits={resource.RLIMIT_DATA: 5 * GIB}), 5, 'ulimit -d'),
    ],
)
def test_the_lowest_bound_counts(machine, setup, gibibytes, source):
    machine(**setup)
    memory.require_memory(gibibytes * GIB, CPU, 'model', 'its weights', '')
    with pytest.raises(UserError, match=f'^model: its weights need at least .*{source}.* {gibibytes}.0 GiB'):
        memory.require_memory(gibibytes * GIB + 1, CPU, 'model', 'its weights', '')


def test_a_system_that_tells_nothing_has_no_bound(machine, tmp_path):
    machine()
    (tmp_path / 'proc/meminfo').unlink()
    assert memory.capacity(CPU).size == math.inf


def test_a_gpu_has_its_own_memory(machine, monkeypatch):
    machine()
    monkeypatch.setattr(torch.cuda, 'get_device_properties', lambda _: SimpleNamespace(total_memory=80 * GIB))
    assert memory.capacity(torch.device('cuda', 0)).size == 80 * GIB


def throw(error):
    raise error


@pytest.mark.parametrize(
    'allocate',
    [
        lambda: torch.empty(2**60),
        lambda: torch.empty(2**40, 2**40, device='meta'),
        lambda: torch.empty(10**20, 2),
        lambda: np.empty(2**59),
        lambda: bytearray(2**62),
        lambda: throw(OSError(errno.ENOMEM, 'no room')),
        lambda: throw(torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB')),
        pytest.param(lambda: torch.empty(2**45, device='cuda'), marks=pytest.mark.gpu),
    ],
)
def test_a_failed_allocation_names_the_key(allocate):
    with pytest.raises(UserError, match=r'^model: ran out of memory here\. Lower it\.') as caught:
        memory.explaining_memory('model', 'here', 'Lower it.')(allocate)()
    # A script that searches for the largest batch size catches one of these, perhaps from a worker.
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, torch.OutOfMemoryError) and isinstance(copy, MemoryError) and copy.key == 'model'


@pytest.mark.parametrize('error', [RuntimeError('shapes differ'), OSError(errno.ENOSPC, 'full'), KeyError(1)])
def test_other_errors_pass(error):
    with pytest.raises(type(error)) as caught, memory.explaining_memory('model', 'here', ''):
        raise error
    assert caught.value is error


def test_the_error_does_not_keep_the_activations():
    seen = []

    def forward():
        activations = torch.ones(3)
        seen.append(weakref.ref(activations))
        torch.empty(2**60)

    with pytest.raises(UserError) as caught, memory.explaining_memory('model', 'here', ''):
        forward()
    assert caught.value.__cause__ and seen[0]() is None
