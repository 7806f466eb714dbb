"""A model with every awkward kind of tensor, an exact comparison, and a launcher for ranks."""

import math
import multiprocessing
import os
import tempfile
import traceback
from collections import Counter, OrderedDict, deque
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import nn


class Toy(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(7, 3)
        self.norm = nn.BatchNorm1d(3)
        self.head = nn.Linear(3, 7, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.rand(()))
        self.idle = nn.Parameter(torch.rand(2))
        self.register_buffer('mask', torch.tensor([-math.inf, float(seed)]))
        self.register_buffer('flags', torch.tensor([True, seed == 0]))
        self.register_buffer('nothing', torch.zeros(0, 3))
        self.register_buffer('turns', torch.randn(2, 3, dtype=torch.complex64).T)

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens))) * self.scale


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        tokens = (torch.arange(5) + step) % 7
        nn.functional.cross_entropy(model(tokens), tokens.flip(0)).backward()
        optimizer.step()


def every_kind():
    """A tree with every kind of value. The stored format-1 checkpoint holds it, so it must not change."""
    return {
        'plain': [
            None,
            True,
            0,
            -(2**80),
            0.1,
            -0.0,
            1.0,
            math.inf,
            -math.inf,
            math.nan,
            'é\ud800',
            b'\0\xff',
        ],
        'containers': ((), {3, 'a', (1, 2)}, frozenset([1]), deque([1, 2], 5), deque(), torch.Size([2, 3])),
        'dicts': [OrderedDict(b=1, a=2), Counter({30: 2}), {'type': 'tensor', 'key': 'x'}],
        1: torch.tensor(1),
        '1': torch.tensor([True, False]),
        '#1': torch.arange(6, dtype=torch.bfloat16).view(2, 3).T,
        'a/b': torch.zeros(2, 0),
        'a': {'b': torch.tensor([1 + 2j], dtype=torch.complex128)},
        'numpy': [
            np.arange(6, dtype='>u4').reshape(2, 3).T,
            np.array(2.5),
            np.zeros((0, 2), np.float16),
            np.array(['ab', 'c']),
            np.float64(0.1),
            np.bool_(True),
            np.str_(''),
        ],
    }


def assert_same(found, expected):
    """Equal in type, order and every bit."""
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape, found.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple | deque):
        assert getattr(found, 'maxlen', None) == getattr(expected, 'maxlen', None)
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, float):
        assert repr(found) == repr(expected)
    else:
        assert found == expected


def flip_last_byte(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def names(folder):
    return sorted(os.listdir(folder))


def on_ranks(size, work):
    """Calls ``work(rank)`` in forked processes that form a gloo group, and fails if any of them does."""
    context = multiprocessing.get_context('fork')
    failures = context.SimpleQueue()

    def main(rank, meeting):
        torch.set_num_threads(1)
        try:
            dist.init_process_group('gloo', f'file://{meeting}/store', timedelta(seconds=60), size, rank)
            work(rank)
            dist.barrier()
        except BaseException:
            failures.put(f'rank {rank}: {traceback.format_exc()[-3000:]}')
        os._exit(0)

    with tempfile.TemporaryDirectory() as meeting:
        processes = [context.Process(target=main, args=(rank, meeting)) for rank in range(size)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            process.kill()
    assert failures.empty(), failures.get()
    assert [process.exitcode for process in processes] == [0] * size
