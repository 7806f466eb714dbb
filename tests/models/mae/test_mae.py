"""The models on their own, against formulas and plain loops."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from imoe.builder.plan import describe_run
from imoe.checkpoint import load_weights
from imoe.config import load_config
from imoe.errors import UserError
from imoe.models import MAE, ViTClassifier
from imoe.models.mae.patches import seeded_noise, to_patches, to_pixels
from imoe.solver import plan_groups
from tests.models.mae.tiny import DECODER, ENCODER, MOE, RECIPES, autoencoder, classifier, inputs, mean_loss


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 4))
def test_patches_are_row_major_and_invertible(channels, grid, size):
    pixels = torch.randn(2, channels, grid * size, grid * size)
    patches = to_patches(pixels, size)
    assert torch.equal(patches[1, grid - 1], pixels[1, :, :size, -size:].permute(1, 2, 0).flatten())
    assert torch.equal(to_pixels(patches, size), pixels)


def test_seeds_hide_patches_evenly_and_independently():
    noise = seeded_noise(torch.arange(8000), 16)  # Neighbouring seeds are the hardest case.
    assert noise.sort().values.diff().all()
    assert torch.equal(seeded_noise(torch.tensor([77]), 16)[0], noise[77])
    visible = (noise.argsort().argsort() < 4).double()
    expected = torch.full((16, 16), 4 * 3 / (16 * 15)).fill_diagonal_(1 / 4).double()
    torch.testing.assert_close(visible.T @ visible / 8000, expected, atol=0.02, rtol=0)
    assert (visible[1:] * visible[:-1]).mean() == pytest.approx(1 / 16, abs=0.005)


def test_positions_put_the_column_first():
    table = MAE(num_layers=1, ffn_hidden_size=4, **DECODER).encoder.positions[0]
    assert table[1 + 2 * 14 + 3, ::192].tolist() == pytest.approx([0.1411, -0.99, 0.9093, -0.4161], abs=1e-4)
    assert not table[0].any()


@pytest.mark.parametrize(
    ('init', 'patch_bound', 'query_fans'), [('original', 0.0625, 4 * 768), ('mindformers', 0.00551, 2 * 768)]
)
def test_initial_weights(init, patch_bound, query_fans):
    encoder = MAE(num_layers=1, ffn_hidden_size=32, moe=MOE, init=init, init_std=0.1, **DECODER).encoder
    block = encoder.layers[0]
    for weight, bound in [
        (encoder.patches.weight, patch_bound),
        (block.attention.q.weight, (6 / query_fans) ** 0.5),
        (block.attention.o.weight, (6 / 1536) ** 0.5),
        (block.feed_forward.experts.up_weight, (6 / 800) ** 0.5),
    ]:
        assert weight.abs().max().item() == pytest.approx(bound, rel=2e-3)
    assert encoder.class_token.std().item() == pytest.approx(0.1, rel=0.15)
    assert not any(tensor.any() for name, tensor in encoder.named_parameters() if name.endswith('bias'))


def test_the_loss_with_mindformers_variance():
    model, batch = autoencoder(unbiased_variance=False).eval(), inputs()
    found = model(**batch).predictions
    target = F.layer_norm(to_patches(batch['pixels'], 8), [192], eps=1e-6)
    expected = F.mse_loss(found['patches'][found['mask']], target[found['mask']])
    torch.testing.assert_close(mean_loss(model, batch), expected)
    torch.testing.assert_close(mean_loss(model.train(), batch), expected)


def test_skips_can_start_from_the_norm():
    block, x = autoencoder(skip_from_norm=True).encoder.layers[0], torch.randn(2, 5, 16)
    normed = block.attention_norm(x)
    normed = block.feed_forward_norm(normed + block.attention(normed))
    torch.testing.assert_close(block(x, first=2)[0], (normed + block.feed_forward(normed))[:, 2:])


@pytest.mark.parametrize('option', ['dropout', 'attention_dropout', 'drop_path'])
def test_dropping_acts_in_training_only(option):
    plain, model, batch = autoencoder(), autoencoder(**{option: 0.5}), inputs()
    assert abs(mean_loss(model, batch) - mean_loss(plain, batch)) > 1e-4
    torch.testing.assert_close(mean_loss(model.eval(), batch), mean_loss(plain, batch))


def test_an_unreadable_picture_counts_in_no_loss():
    model, batch = autoencoder(moe=MOE), inputs()
    marked, rest = (
        batch | dict(readable=torch.tensor([True, True, False])),
        {k: v[:2] for k, v in batch.items()},
    )
    torch.testing.assert_close(model(**marked).losses, model(**rest).losses)
    assert model.loss_counts(**marked) == model.loss_counts(**rest) == dict(reconstruction=24, aux_loss=20)
    model, labels = classifier().eval(), torch.tensor([1, 2, -1])
    torch.testing.assert_close(
        model(batch['pixels'], labels).losses, model(rest['pixels'], labels[:2]).losses
    )
    assert model.loss_counts(batch['pixels'], labels) == dict(cross_entropy=2)


def test_the_auxiliary_loss_is_a_tenth_of_the_usual():
    default, usual = (autoencoder(moe=MOE | moe)(**inputs()).losses for moe in ({}, dict(aux_loss_coef=0.01)))
    torch.testing.assert_close(10 * default['aux_loss'], usual['aux_loss'])


def test_pictures_of_a_perfect_prediction_are_the_input():
    model, batch = autoencoder().eval(), inputs()
    patches = to_patches(batch['pixels'], 8)
    perfect = (patches - patches.mean(-1, keepdim=True)) / patches.std(-1, keepdim=True)
    pictures = model.pictures(model(**batch).predictions | dict(patches=perfect), batch)
    torch.testing.assert_close(pictures['reconstructed'], batch['pixels'])
    assert (pictures['masked'] == pictures['original']).float().mean() == 0.25


def test_a_classifier_takes_the_encoder_at_another_size(tmp_path):
    source, model = autoencoder(), classifier(image_size=64)
    torch.save(source.state_dict(), tmp_path / 'mae.pth')
    assert load_weights(model, tmp_path / 'mae.pth').missing == [
        'norm.weight',
        'norm.bias',
        'head.weight',
        'head.bias',
    ]
    corners = model.encoder.positions[0, [0, 1, 8, 64]], source.encoder.positions[0, [0, 1, 4, 16]]
    torch.testing.assert_close(*corners)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(mask_ratio=0.95), 'mask_ratio: .* 0 of 16'),
        (dict(mask_ratio=0), 'mask_ratio: .* 16 of 16'),
        (dict(image_size=30), 'image_size: .* multiple of patch_size'),
        (dict(hidden_size=18), '^hidden_size: .* multiple of 4'),
        (dict(decoder_num_heads=5), 'decoder_num_heads: .* decoder_hidden_size'),
        (dict(norm_pix_loss=False, unbiased_variance=False), 'unbiased_variance: has no effect'),
        (dict(image_size=64), r'shape \[3, 32, 32\]'),
        (dict(patch_size=4), r'noise has shape \[3, 16\], expected \[3, 64\]'),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(UserError, match=message):
        MAE(**ENCODER | DECODER | options)(**inputs())


@pytest.mark.parametrize(
    ('recipe', 'count'),
    [('vit_base', 111_655_680), ('vit_base_finetune', 86_567_656), ('vit_base_probe', 86_567_656)],
)
def test_parameter_counts(recipe, count):
    assert f'{count:,} in total' in describe_run(load_config(RECIPES / f'{recipe}.py'))


def test_the_fine_tuning_recipe_decays_rates_by_layer():
    with torch.device('meta'):
        model = ViTClassifier(1000)
    optimizer = load_config(RECIPES / 'vit_base_finetune.py').to_dict()['optimizer']
    settings = {name: optimizer | g.settings for g in plan_groups(model, optimizer) for name in g.names}
    for name, power, decay in [
        ('encoder.positions', 13, 0),
        ('encoder.class_token', 13, 0),
        ('encoder.patches.weight', 13, 0.05),
        ('encoder.layers.0.attention.q.weight', 12, 0.05),
        ('encoder.layers.11.attention.q.bias', 1, 0),
        ('norm.weight', 0, 0),
        ('head.weight', 0, 0.05),
    ]:
        assert (settings[name]['lr'], settings[name]['weight_decay']) == (
            pytest.approx(5e-4 * 0.65**power),
            decay,
        )
