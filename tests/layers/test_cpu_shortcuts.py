"""The quicker CPU forms of the norm, rotary embedding and causal attention, against torch's own in fp64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from imoe.layers.attention import DotProductAttention
from imoe.layers.norm import RMSNorm
from imoe.layers.rotary import rotary_angles, rotate


def assert_same(output, inputs, reference):
    grad, wide = torch.randn_like(output), [x.detach().double().requires_grad_() for x in inputs]
    expected = reference(*wide)
    pairs = zip(
        [output, *torch.autograd.grad(output, inputs, grad)],
        [expected, *torch.autograd.grad(expected, wide, grad.double())],
        strict=True,
    )
    for found, wanted in pairs:
        torch.testing.assert_close(found, wanted.float())


@pytest.mark.parametrize('shape', [(7,), (3, 5, 24), (0, 8)])
@pytest.mark.parametrize('strided', [False, True])
@pytest.mark.parametrize('backend', ['auto', 'torch'])
def test_norm(monkeypatch, backend, shape, strided):
    monkeypatch.setenv('IMOE_OPS', backend)
    torch.manual_seed(0)
    norm, x = RMSNorm(shape[-1], 1e-5), torch.randn(shape) + 3
    x = (x.transpose(0, -1).contiguous().transpose(0, -1) if strided else x).requires_grad_()
    torch.nn.init.normal_(norm.weight)
    assert_same(norm(x), [x, norm.weight], lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-5))
    norm.requires_grad_(False)
    assert_same(norm(x), [x], lambda x: F.rms_norm(x, norm.weight.shape, norm.weight.double(), 1e-5))
    norm.weight[0] = 0  # The input can then not be found from the output.
    assert_same(norm(x), [x], lambda x: F.rms_norm(x, norm.weight.shape, norm.weight.double(), 1e-5))


@given(rows=st.integers(0, 70), width=st.integers(2, 40))
def test_norm_at_any_size(rows, width):
    torch.manual_seed(0)
    norm, x = RMSNorm(width, 1e-5), (torch.randn(rows, width) + 3).requires_grad_()
    torch.nn.init.normal_(norm.weight)
    assert_same(norm(x), [x, norm.weight], lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-5))


def test_the_norms_gradient_does_not_depend_on_the_threads():
    torch.manual_seed(0)
    norm, x = RMSNorm(64, 1e-5), torch.randn(3000, 64)
    before, found = torch.get_num_threads(), []
    for threads in 1, 3, before:
        torch.set_num_threads(threads)
        found += torch.autograd.grad(norm(x), norm.weight, x)
    assert torch.equal(found[0], found[1])


def turned(x, cos, sin):
    """Each pair of entries as a complex number, times the unit number of its angle."""
    half = cos.shape[-1] // 2
    first, second, rest = x.tensor_split([half, 2 * half], -1)
    pairs = torch.complex(first, second) * torch.complex(cos[..., half:], sin[..., half:])
    return torch.cat([pairs.real, pairs.imag, rest], -1)


@given(
    shape=st.tuples(st.integers(0, 3), st.integers(0, 5), st.integers(1, 3)),
    pairs=st.integers(1, 20),
    unturned=st.integers(0, 3),
    positions_of=st.sampled_from(['all', 'one row', 'each row', 'one token']),
    strided=st.booleans(),
)
def test_rotary_embedding(shape, pairs, unturned, positions_of, strided):
    torch.manual_seed(0)
    batch, length, _ = shape
    x = torch.randn(*shape, 2 * pairs + unturned, 1 + strided)[..., 0].requires_grad_()
    sizes = {'all': (length,), 'one row': (1, length), 'each row': (batch, length), 'one token': (1,)}
    factors = rotary_angles(torch.randint(100, sizes[positions_of]), 2 * pairs, 1e4)
    output = rotate(x, *factors)
    assert_same(output, [x], lambda x: turned(x, *factors))
    with torch.no_grad():
        assert torch.equal(rotate(x, *factors), output)


@pytest.mark.parametrize('learned', [False, True])
def test_rotary_embedding_has_a_second_derivative_and_one_by_its_angles(learned):
    torch.manual_seed(0)
    x, positions = torch.randn(2, 5, 3, 8, requires_grad=True), torch.arange(5.0, requires_grad=learned)
    inputs, results = [x, positions] if learned else [x], []
    for function in rotate, turned:
        output = function(x, *rotary_angles(positions, 6, 10))
        first = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
        results.append((first, torch.autograd.grad(sum(part.square().mean() for part in first), inputs)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ('length', 'kv_heads', 'size'), [(256, 4, 8), (257, 2, 64), (600, 1, 8), (300, 2, 72)]
)
@pytest.mark.parametrize('backend', ['auto', 'torch'])
def test_causal_attention(monkeypatch, backend, length, kv_heads, size):
    monkeypatch.setenv('IMOE_OPS', backend)
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, length, size, requires_grad=True) for heads in (4, kv_heads, kv_heads)]
    output = DotProductAttention(causal=True)(*inputs)
    assert_same(
        output, inputs, lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
    )


@pytest.mark.parametrize('frozen', [False, True])
def test_the_norm_has_torchs_second_derivative(frozen):
    torch.manual_seed(0)
    x, weight = torch.randn(3, 5, 8, requires_grad=True), torch.randn(8)
    results = []
    for norm in RMSNorm(8, 1e-5), torch.nn.RMSNorm(8, 1e-5):
        norm.load_state_dict({'weight': weight})
        norm.requires_grad_(not frozen)
        inputs = [x] if frozen else [x, norm.weight]
        first = torch.autograd.grad(norm(x).sin().sum(), inputs, create_graph=True)
        results.append((first, torch.autograd.grad(sum(part.square().mean() for part in first), inputs)))
    torch.testing.assert_close(*results)
