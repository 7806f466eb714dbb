"""The kernels and bytes of the GPU's op sequence at real sizes, counted on the meta device.

A kernel counts each operand and result once. A host sync would fail, since meta tensors hold no data.
"""

import math
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from imoe.layers.head import LMHead
from tests.ops.triton_offline import launching_with, layer_step

pytest.importorskip('triton')


class Kernel(NamedTuple):
    name: str
    bytes: int


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []

    def launch(self, kernel, programs, *arguments, **options):
        self.note(kernel.__name__, arguments)

    def note(self, name, operands):
        tensors = {id(t): t for t in tree_leaves(operands) if isinstance(t, torch.Tensor)}
        self.kernels.append(Kernel(name, sum(map(stored_bytes, tensors.values()))))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == 'imoe':  # Its real body, not the one that only gives shapes.
            with self:
                return torch._library.custom_ops.OPDEFS[op._name]._init_fn(*args, **kwargs)
        result, name = op(*args, **kwargs), op.overloadpacket.__name__
        if name.startswith('new_') or name.endswith('_like'):  # These do not read their argument.
            args = ()
        if not (op.is_view or 'empty' in name or name == '_unsafe_view'):
            self.note(name, (args, kwargs, result))
        return result


def stored_bytes(tensor):
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return tensor.element_size() * math.prod(sizes)


def count(step):
    traffic = Traffic()
    with launching_with(traffic.launch), traffic:
        step()
    return traffic.kernels


def test_the_layer_moves_at_most_six_and_a_half_gigabytes_in_35_kernels():
    kernels = count(layer_step(40960, 768, 256, 128, 8))
    names = [kernel.name for kernel in kernels]
    assert [name for name in names if name in ('up', 'project', 'down_backward', 'outer')] == [
        *('up', 'project'),
        *('down_backward', 'project', 'outer', 'outer'),
    ]
    assert len(kernels) <= 35, names
    assert sum(kernel.bytes for kernel in kernels) <= 6.5e9


def test_the_lm_head_passes_over_its_logits_once_between_its_matmuls():
    with torch.device('meta'):
        head = LMHead(4096, 32000).bfloat16()
        hidden = torch.empty(32768, 4096, dtype=torch.bfloat16, requires_grad=True)
        targets = torch.empty(32768, dtype=torch.int64)
    kernels = count(lambda: head(hidden, targets))
    logits = 32768 * 32000 * 2
    assert (
        logits <= sum(kernel.bytes for kernel in kernels if kernel.name == '_cross_entropy') < 1.01 * logits
    )
    assert sum(kernel.name in ('mm', 'addmm') for kernel in kernels) == 3 * 32768 // 8192
