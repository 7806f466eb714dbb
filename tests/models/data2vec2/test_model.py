import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from imoe.errors import ConfigError, UserError
from imoe.layers import count_parameters
from imoe.models import Data2VecText, Data2VecTextClassifier
from imoe.models.data2vec2.decoder import ConvDecoder
from imoe.models.data2vec2.masking import draw_masks, split_positions
from imoe.protocols import Spread
from tests.models.data2vec2.tiny import DECODER, MOE, SIZES, randomize, tiny

PAD = SIZES['pad_id']
IDS = torch.tensor([[256, 5, 6, 7, 8, 9, 10, 258], [256, 11, 258, PAD, PAD, PAD, PAD, PAD]])
LENGTHS, SEED, REAL = torch.tensor([8, 3]), torch.tensor([1, 2]), IDS != PAD


def hiding_all_but(*kept):
    return torch.ones(len(kept), 8, dtype=torch.bool).scatter(1, torch.tensor(kept), False)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(1, 4), st.floats(0.01, 0.99), st.integers(0, 2**63 - 2))
def test_masks_keep_a_fixed_number_and_depend_on_their_own_seed(length, copies, ratio, seed):
    mask = draw_masks(torch.tensor([3, seed]), length, copies, ratio)
    assert (~mask).sum(1).tolist() == [max(1, int(length * (1 - ratio)))] * 2 * copies
    assert torch.equal(mask[copies:], draw_masks(torch.tensor([seed]), length, copies, ratio))
    kept, hidden = split_positions(mask)
    assert mask.gather(1, hidden).all() and not mask.gather(1, kept).any()


def test_every_position_is_hidden_equally_often():
    mask = draw_masks(torch.arange(500), 8, 8, 0.25)
    torch.testing.assert_close(mask.float().mean(0), torch.full([8], 0.25), atol=0.03, rtol=0)


def test_padding_changes_no_real_token_and_lengths_override_its_ids():
    model = tiny()
    features = model.features(IDS)
    torch.testing.assert_close(features[1, :3], model.features(IDS[1:, :3])[0])
    assert torch.equal(features, model.features(IDS.masked_fill(~REAL, 0), LENGTHS))


def test_the_rows_of_padding_start_at_zero_and_get_no_gradient():
    model = Data2VecText(**SIZES, decoder=DECODER)
    model(IDS, LENGTHS, SEED).losses['regression'].backward()
    for table, row in ((model.embedding.tokens, PAD), (model.embedding.positions, 1)):
        assert not table.weight[row].any() and not table.weight.grad[row].any()
        assert table.weight.grad.any()


@pytest.mark.parametrize('moe', [None, MOE])
def test_a_copy_of_nothing_but_padding_is_finite_and_changes_no_other(moe):
    model = tiny(moe=moe)
    usual = model(IDS, mask=hiding_all_but([0, 1], [2, 5], [0, 6], [1, 2]))
    output = model(IDS, mask=hiding_all_but([0, 1], [2, 5], [0, 6], [4, 7]))
    sum(output.losses.values()).backward()
    assert all(loss.isfinite() for loss in output.losses.values())
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    torch.testing.assert_close(*(o.predictions['predictions'][:18] for o in (output, usual)))


def test_hidden_padding_counts_in_the_loss_and_kept_padding_is_not_routed():
    model, mask = tiny(moe=MOE), hiding_all_but([0, 1], [2, 5], [0, 6], [4, 7])
    output, counts = model(IDS, mask=mask), model.loss_counts(IDS, mask=mask)
    assert counts == dict(regression=24, aux_loss=10, z_loss=10)
    assert len(output.predictions['targets']) == 24
    assert [int(sums.tokens) for sums in output.routing.values()] == [5, 5]


def test_the_student_sees_no_hidden_token():
    model, mask = tiny(), hiding_all_but([0, 1], [1, 2], [0, 6], [1, 2])
    first, second = (model(ids, mask=mask).predictions for ids in (IDS, IDS.masked_fill(IDS == 8, 99)))
    assert torch.equal(first['predictions'], second['predictions'])
    assert not torch.equal(first['targets'], second['targets'])


NORMS = dict(
    batch=lambda x: F.batch_norm(x.mT, None, None, training=True).mT,
    instance=lambda x: F.instance_norm(x.mT).mT,
    layer=lambda x: F.layer_norm(x, x.shape[-1:]),
)


@pytest.mark.parametrize(
    ('top_layers', 'source', 'layer_norms', 'final_norms'),
    [
        (3, 'feed_forward', ['instance'], []),
        (2, 'feed_forward', ['batch'], ['layer']),
        (1, 'block', [], ['instance']),
        (2, 'block', ['batch', 'instance', 'layer'], ['layer', 'instance']),
    ],
)
def test_targets_match_torchs_norms_over_padding_too(top_layers, source, layer_norms, final_norms):
    targets = dict(top_layers=top_layers, source=source, layer_norms=layer_norms, final_norms=final_norms)
    model = tiny(num_layers=3, targets=targets).double()
    x = embedded = model.embedding(IDS, REAL)
    layers = []
    for block in model.teacher:
        x, _, branch = block(x, attention_mask=REAL)
        layers.append(x if source == 'block' else branch)
        for norm in layer_norms:
            layers[-1] = NORMS[norm](layers[-1])
    expected = sum(layers[-top_layers:]) / top_layers
    for norm in final_norms:
        expected = NORMS[norm](expected)
    torch.testing.assert_close(model.teacher(embedded, REAL), expected)


@pytest.mark.parametrize(
    ('site', 'seen'),
    [
        ('embedding', True),
        *(
            (s, False)
            for s in ('input', 'attention', 'attention_output', 'activation', 'feed_forward', 'layer')
        ),
    ],
)
def test_each_dropout_acts_on_the_student_and_only_the_embeddings_on_the_teacher(site, seen):
    off = dict(embedding=0, attention=0, attention_output=0, feed_forward=0)
    model, plain = tiny(dropout=off | {site: 0.9}).train(), tiny()(IDS, seed=SEED).predictions
    torch.manual_seed(0)
    found = model(IDS, seed=SEED).predictions
    assert not torch.equal(found['predictions'], plain['predictions'])
    assert torch.equal(found['targets'], plain['targets']) != seen
    torch.testing.assert_close(model.eval()(IDS, seed=SEED).predictions, plain)


def test_the_smooth_loss_and_the_default_scale():
    output = tiny(loss_beta=0.7, loss_scale=None)(IDS, seed=SEED)
    z = (output.predictions['predictions'] - output.predictions['targets']).abs()
    torch.testing.assert_close(
        output.losses['regression'], torch.where(z < 0.7, z**2 / 1.4, z - 0.35).sum() / 4
    )


def test_routing_losses_grow_with_the_main_one_and_are_left_out_of_evaluation():
    model = tiny(moe=MOE, loss_scale=3)
    output = model(IDS, seed=SEED)
    torch.testing.assert_close(
        output.losses['aux_loss'], 3 * 16 * sum(s.aux_loss for s in output.routing.values())
    )
    assert (
        model.eval()(IDS, seed=SEED).losses.keys()
        == model.loss_counts(IDS, seed=SEED).keys()
        == {'regression'}
    )


def test_a_grouped_residual_decoder_with_an_even_kernel():
    decoder = ConvDecoder(6, 4, 2, 4, groups=2, residual=True, projection_layers=1, noise_std=0).eval()
    encoded, (kept, hidden) = torch.randn(1, 2, 6), split_positions(hiding_all_but([1, 4]))
    x = torch.zeros(8, 6).index_copy(0, kept[0], encoded[0])
    for index, layer in enumerate(decoder.convolutions):
        y = F.conv1d(F.pad(x.T, (2, 1)), layer.weight, layer.bias, groups=2).T
        x = F.gelu(F.layer_norm(y, [4])) + (x if index else 0)
    torch.testing.assert_close(decoder(encoded, kept, hidden)[0], decoder.projections[0](x)[hidden[0]])


def test_noise_fills_the_hidden_positions_only():
    torch.manual_seed(0)
    filled = ConvDecoder(500, 4, input_dropout=0, noise_std=0.5).fill(
        torch.ones(1, 1, 500), torch.tensor([[0]]), 9
    )
    assert filled[0, 0].eq(1).all()
    assert filled[0, 1:].std().item() == pytest.approx(0.5, abs=0.03)


def test_spreads_pool_exactly_around_a_large_mean():
    vectors = 100 + 0.01 * torch.randn(50, 7, generator=torch.Generator().manual_seed(0))
    pooled = Spread(sum(Spread.of(part).sums for part in vectors.split([0, 1, 19, 30])))
    assert float(pooled) == pytest.approx((vectors.double().var(0) + 1e-6).sqrt().mean().item(), rel=1e-3)


def test_the_teacher_starts_as_a_frozen_copy_and_is_not_counted():
    model = Data2VecText(**SIZES, decoder=DECODER, moe=MOE)
    assert all(torch.equal(a, w) and not a.requires_grad for _, a, w in model.teacher_pairs())
    total = sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert count_parameters(model) == (total, total - 2 * 2 * (2 * 16 * 64 + 64 + 16))


@pytest.mark.parametrize(
    ('arguments', 'key'),
    [
        (dict(pad_id=259), 'pad_id'),
        (dict(targets=dict(top_layers=3)), 'targets.top_layers'),
        (dict(decoder=dict(groups=3)), 'decoder.groups'),
        (dict(ema=dict(decai=0.9)), 'ema.decai'),
        (dict(moe=MOE, dropout=dict(activation=0.1)), 'dropout.activation'),
    ],
)
def test_bad_arguments_are_named(arguments, key):
    with pytest.raises(ConfigError, match=f'^{key}:'):
        tiny(**arguments)


@pytest.mark.parametrize(
    ('batch', 'message'),
    [
        (dict(input_ids=IDS), 'needs a seed'),
        (dict(input_ids=IDS.repeat(1, 2), seed=SEED), 'max_positions, 12'),
        (dict(input_ids=IDS, mask=REAL), r'expected \[4, 8\]'),
        (dict(input_ids=IDS, mask=~REAL.repeat(2, 1)), r'keeps \[3, 8\] positions'),
    ],
)
def test_bad_batches_are_refused(batch, message):
    with pytest.raises(UserError, match=message):
        tiny()(**batch)


def test_mean_pooling_and_the_loss_leave_out_padding_and_negative_labels():
    model = randomize(Data2VecTextClassifier(num_classes=3, pooling='mean', dropout=0, **SIZES))
    labels = torch.tensor([-100, 2])
    alone = model(IDS[1:, :3]).predictions['logits']
    torch.testing.assert_close(model(IDS, labels).losses['cross_entropy'], -alone.log_softmax(1)[0, 2])
    assert model.loss_counts(IDS, labels) == dict(cross_entropy=1)
