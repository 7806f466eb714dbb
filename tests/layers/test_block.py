import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from imoe.errors import ConfigError
from imoe.layers import (
    Attention,
    Block,
    DotProductAttention,
    FeedForward,
    KeyValueCache,
    MoE,
    build_feed_forwards,
    recompute,
    rotary_angles,
)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def dense_block(**options):
    return Block(16, Attention(16, 4, bias=True), FeedForward(16, 24, 'gelu', bias=True), **options)


@pytest.mark.parametrize('pre_norm', [True, False])
def test_matches_pytorchs_encoder_layer(pre_norm):
    block = dense_block(pre_norm=pre_norm)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.3)
    peer = nn.TransformerEncoderLayer(16, 4, 24, 0.0, 'gelu', batch_first=True, norm_first=pre_norm)
    peer.norm1, peer.norm2 = block.attention_norm, block.feed_forward_norm
    peer.linear1, peer.linear2 = block.feed_forward.up, block.feed_forward.down
    peer.self_attn.out_proj = block.attention.o
    qkv = (block.attention.q, block.attention.k, block.attention.v)
    peer.self_attn.in_proj_weight.data = torch.cat([linear.weight for linear in qkv])
    peer.self_attn.in_proj_bias.data = torch.cat([linear.bias for linear in qkv])

    x, keys = torch.randn(2, 5, 16), torch.arange(5) < torch.tensor([[5], [3]])
    assert_close(block(x, attention_mask=keys).hidden, peer(x, src_key_padding_mask=~keys))
    pairs = (torch.rand(5, 5) < 0.5) | torch.eye(5, dtype=torch.bool)
    assert_close(block(x, attention_mask=pairs.expand(2, 5, 5)).hidden, peer(x, src_mask=~pairs))


def test_layer_scale_multiplies_each_branch():
    block, x = dense_block(layer_scale=0.1), torch.randn(2, 5, 16)
    middle = x + 0.1 * block.attention(block.attention_norm(x))
    branch = block.feed_forward(block.feed_forward_norm(middle))
    assert_close(tuple(block(x)), (middle + 0.1 * branch, None, branch))


def test_drop_path_drops_whole_rows_in_training_only():
    residual = dense_block(drop_path=0.2).attention_residual
    x, branch = torch.zeros(2000, 3, 16), torch.ones(2000, 3, 16)
    rows = residual(x, branch).flatten(1)
    assert torch.equal(rows.amin(1), rows.amax(1))
    assert rows.unique().tolist() == [0, 1.25]
    assert rows.mean() == pytest.approx(1, abs=0.04)
    assert torch.equal(residual.eval()(x, branch), branch)


def test_dropout_acts_in_training_only():
    x = torch.randn(2, 5, 16)
    for module in (dense_block(dropout=0.5), Attention(16, 4, core=DotProductAttention(dropout=0.5))):
        assert not torch.equal(module(x)[0], module(x)[0])
        assert torch.equal(module.eval()(x)[0], module(x)[0])


def test_a_cache_fed_in_pieces_equals_one_pass():
    attention = Attention(16, 4, 2, head_size=6, core=DotProductAttention(causal=True))
    x, cache = torch.randn(2, 9, 16), KeyValueCache(9)
    pieces = [
        attention(x[:, at], rotary=rotary_angles(at, 6, 100.0), cache=cache)
        for at in torch.arange(9).split([4, 1, 3, 1])
    ]
    assert_close(torch.cat(pieces, 1), attention(x, rotary=rotary_angles(torch.arange(9), 6, 100.0)))
    with pytest.raises(ValueError, match='holds 9 positions'):
        attention(x, cache=cache)


def run(block, x):
    """The results and gradients of one pass, and the number of values kept for backward."""
    torch.manual_seed(1)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        hidden, sums, _ = block(x, x[..., 0] > -1, rotary=rotary_angles(torch.arange(6), 4, 100.0))
    grads = torch.autograd.grad(hidden.square().sum() + sums.aux_loss + sums.z_loss, [x, *block.parameters()])
    return (hidden, sums, grads), sum(kept)


def test_recomputation_changes_only_what_is_kept():
    moe = MoE(16, 8, 4, 2, noise_std=0.5, capacity_factor=1.0, z_loss_coef=0.1)
    plain = Block(16, Attention(16, 4), moe, dropout=0.1, drop_path=0.2, layer_scale=0.5)
    lean = recompute(recompute(copy.deepcopy(plain)))
    x = torch.randn(3, 6, 16, requires_grad=True)
    (expected, plain_size), (found, lean_size) = run(plain, x), run(lean, x)
    assert_close(found, expected, rtol=0, atol=0)
    assert lean_size < 2 * x.numel() < plain_size
    assert list(lean.state_dict()) == list(plain.state_dict())


def test_a_copy_of_a_recomputed_block_uses_its_own_weights():
    original = recompute(nn.Linear(2, 2, bias=False))
    twin = copy.deepcopy(original)
    nn.init.zeros_(twin.weight)
    assert original(torch.ones(2)).all()
    assert not twin(torch.ones(2)).any()


@pytest.mark.parametrize(
    ('layers', 'expected'), [('all', [0, 1, 2, 3]), ('even', [0, 2]), ('odd', [1, 3]), ([3, 0], [0, 3])]
)
def test_experts_go_to_the_chosen_layers(layers, expected):
    moe = {'num_experts': 3, 'top_k': 1, 'ffn_hidden_size': 4, 'layers': layers}
    built = build_feed_forwards(4, 8, 16, moe, activation='gelu', bias=True)
    assert [index for index, layer in enumerate(built) if isinstance(layer, MoE)] == expected
    assert built[expected[0]].experts.up_bias.shape == (3, 1, 4)
    assert all(layer.up.out_features == 16 for layer in built if not isinstance(layer, MoE))


@pytest.mark.parametrize('layers', [[], [4], [-1], 'first', 2])
def test_a_bad_choice_of_layers_is_named(layers):
    with pytest.raises(ConfigError, match=r'^moe\.layers'):
        build_feed_forwards(4, 8, 16, {'num_experts': 3, 'top_k': 1, 'layers': layers})
