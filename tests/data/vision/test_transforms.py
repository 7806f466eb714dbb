import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import load_file

from imoe.data.vision.augment import OPERATIONS
from imoe.data.vision.mixing import Mixup
from imoe.data.vision.pipeline import IMAGENET_MEAN, IMAGENET_STD, Pipeline
from imoe.errors import UserError
from imoe.seeding import seed_all

SEEDS, SIDES = st.integers(0, 1000), st.integers(8, 40)


def frames(height=20, width=33, count=1):
    return np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)


def apply(clip, kind, **arguments):
    return Pipeline([dict(type=kind, **arguments)]).transform(clip)


@pytest.mark.golden
@pytest.mark.parametrize(('rounded', 'tolerance'), [(False, 1e-5), (True, 2 / 255)])
def test_resizing_without_antialiasing_gives_the_original_crops(golden_dir, rounded, tolerance):
    """Whole numbers can be one level off, of 255 that span -1 to 1."""
    size = json.loads((golden_dir / 'uni_perceiver_data.json').read_text())['IMG_INPUT_SIZE']
    tensors = load_file(golden_dir / 'uni_perceiver_data.safetensors')
    resize = dict(type='Resize', size=size, interpolation='bilinear', antialias=False, rounded=rounded)
    pixels = Pipeline([resize], [0.5] * 3, [0.5] * 3)(tensors['inputs.frames'])
    crops = torch.stack([pixels[..., :size, :size], pixels[..., -size:, -size:]])
    np.testing.assert_allclose(crops, tensors['outputs.test_crops'][::2], rtol=0, atol=tolerance)


@pytest.mark.parametrize('rounded', [True, False])
def test_the_evaluation_recipe_equals_antialiased_bicubic_resizing(rounded):
    clip = frames(50, 75) // 2 + 64  # Without overshoot, which whole numbers would clip.
    steps = [dict(type='Resize', size=32, rounded=rounded), dict(type='CenterCrop', size=28)]
    resized = F.interpolate(
        torch.tensor(clip).permute(0, 3, 1, 2) / 255, (32, 48), mode='bicubic', antialias=True
    )
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
    tolerance = 1.25 / 255 / min(IMAGENET_STD) if rounded else 1e-4  # Pillow rounds after each axis.
    expected = (resized[..., 2:30, 10:38] - mean) / std
    torch.testing.assert_close(Pipeline(steps)(clip), expected, rtol=0, atol=tolerance)


@given(SEEDS, SIDES, SIDES)
def test_a_clip_is_treated_as_each_of_its_frames_would_be(seed, height, width):
    steps = [
        dict(type='RandomResize', sizes=[12, 20], antialias=False),
        dict(type='RandomFlip'),
        dict(type='RandomCrop', size=[12, 11]),
        dict(type='RandomResizedCrop', size=9),
        dict(type='RandAugment', prob=1),
        dict(type='RandomErasing', prob=0.5),
    ]
    pipeline, clip = Pipeline(steps), frames(height, width, 3)

    def run(part):
        seed_all(seed)
        return pipeline(part)

    assert torch.equal(run(clip), torch.cat([run(clip[i : i + 1]) for i in range(3)]))
    assert run(clip).shape == (3, 3, 9, 9) and pipeline.transform(clip).dtype == np.uint8
    assert np.array_equal(clip, frames(height, width, 3))


def test_crops_and_flips_reach_every_place():
    seed_all(0)
    clip = np.arange(12, dtype=np.uint8).reshape(1, 3, 4, 1).repeat(3, 3)
    assert {apply(clip, 'RandomCrop', size=2)[0, 0, 0, 0] for _ in range(60)} == {0, 1, 2, 4, 5, 6}
    assert {apply(clip, 'RandomFlip')[0, 0, 0, 0] for _ in range(20)} == {0, 3}
    assert {apply(clip, 'RandomResize', sizes=[3, 6]).shape[1:3] for _ in range(60)} == {
        (3, 4),
        (4, 5),
        (5, 6),
        (6, 8),
    }


def test_random_resized_crops_keep_to_their_ranges():
    seed_all(0)
    places = np.stack([*np.mgrid[:200, :200], np.zeros((200, 200))], -1).astype(np.uint8)[None]

    def sides(clip, **ranges):
        crop = apply(clip, 'RandomResizedCrop', size=200, interpolation='nearest', **ranges)
        return np.ptp(crop, axis=(0, 1, 2))[:2].astype(int) + 1

    rows, columns = np.array([sides(places, scale=[0.2, 0.5]) for _ in range(100)]).T
    for values, low, high in ((rows * columns / 200**2, 0.2, 0.5), (columns / rows, 3 / 4, 4 / 3)):
        assert values.min() == pytest.approx(low, rel=0.08) and values.max() == pytest.approx(high, rel=0.08)
    assert sides(places[:, :30], scale=[0.9, 1]).tolist() == [30, 40]  # Nothing fits: the widest centre.


def test_rand_augment_at_magnitude_nine_follows_the_formulas():
    image = frames(20, 200)[0]
    values, fill = image.astype(int), (124, 116, 104)

    def run(name, level=0.9):
        how = dict(resample=Image.Resampling.NEAREST, fillcolor=fill)
        return np.asarray(OPERATIONS[name](Image.fromarray(image), level, **how))

    assert len(OPERATIONS) == 15 and len({run(name).tobytes() for name in OPERATIONS}) == 15
    assert np.array_equal(run('posterize', -0.9), image & 128)
    assert np.array_equal(run('posterize', 0), image & 240) and not run('posterize', 1).any()
    assert all(run(name, level).shape == image.shape for name in OPERATIONS for level in (-1, 0, 1))
    assert np.array_equal(run('solarize'), np.where(values < 26, values, 255 - values))
    assert np.array_equal(run('solarize_add'), np.where(values < 128, values + 99, values))
    assert np.abs(run('brightness', -0.9) - 0.19 * values).max() <= 1
    assert np.array_equal(run('shift_x')[:, :119], image[:, 81:]) and (run('shift_x')[:, 119:] == fill).all()
    assert np.array_equal(run('shear_x')[10, :100], image[10, 3:103])
    seed_all(0)
    pipeline = Pipeline([dict(type='RandAugment')])
    untouched = np.mean([np.shares_memory(pipeline.transform(image[None]), image) for _ in range(400)])
    assert untouched == pytest.approx(0.25, abs=0.06)


def test_erasing_fills_one_box_with_standard_noise():
    seed_all(0)
    pipeline = Pipeline([dict(type='RandomErasing', prob=1, scale=[0.25, 0.25])], mean=[0, 0, 0])
    pixels = pipeline(np.zeros((1, 100, 100, 3), np.uint8))[0]
    box = pixels[:, pixels.any(0).any(1)][:, :, pixels.any(0).any(0)]
    assert box.all() and box[0].numel() == pytest.approx(2500, rel=0.03)
    assert (box.mean().item(), box.std().item()) == pytest.approx((0, 1), abs=0.05)


@given(
    SEEDS, st.integers(1, 7), st.sampled_from(['batch', 'pair', 'sample']), st.sampled_from([(3,), (2, 3)])
)
def test_mixed_labels_are_the_shares_of_the_pixels(seed, size, mode, leading):
    seed_all(seed)
    pixels = torch.zeros(size, *leading, 6, 9)
    pixels += torch.arange(size).view(-1, *[1] * (len(leading) + 2))
    mixed, labels = Mixup(0.8, 1.0, prob=0.8, mode=mode)(pixels, torch.arange(size), 8)
    torch.testing.assert_close(mixed.flatten(1).mean(1), labels @ torch.arange(8.0))
    torch.testing.assert_close(labels.sum(1), torch.ones(size))
    own = labels.diagonal()
    assert mode == 'sample' or torch.equal(own, own.flip(0))


@pytest.mark.parametrize(
    ('arguments', 'blends', 'pastes'),
    [
        (dict(alpha=1), 1, 0),
        (dict(cutmix_alpha=1), 0, 1),
        (dict(alpha=1, cutmix_alpha=1, prob=0.5, switch_prob=0.8), 0.1, 0.4),
    ],
)
def test_mixup_blends_and_cutmix_pastes_as_often_as_asked(arguments, blends, pastes):
    seed_all(0)
    pixels = torch.zeros(800, 1, 32, 32)
    pixels[400:] = 1
    mixed = Mixup(mode='pair', **arguments)(pixels, torch.zeros(800, dtype=torch.long), 1)[0][:400].flatten(1)
    assert (mixed.amin(1) > 0).float().mean().item() == pytest.approx(blends, abs=0.05)
    assert (mixed.amin(1) < mixed.amax(1)).float().mean().item() == pytest.approx(pastes, abs=0.05)


@pytest.mark.parametrize(
    ('steps', 'message'),
    [
        ([dict(type='RandomFlp')], r"transforms\[0\].type.*'RandomFlip'"),
        ([dict(type='Resize', size=4, antialiased=True)], r"transforms\[0\].antialiased.*'antialias'"),
        ([dict(type='Resize', size=[4, 0])], r'size\[1\]'),
        ([dict(type='RandomResizedCrop', size=4, scale=[1, 0.2])], 'lowest, highest'),
        ([dict(type='RandomErasing'), dict(type='RandomFlip')], 'must come before RandomErasing'),
        ([dict(type='Resize', size=4, rounded=False), dict(type='RandAugment')], 'needs whole numbers'),
        ([dict(type='CenterCrop', size=21)], 'Put a Resize before it'),
    ],
)
def test_mistakes_are_explained(steps, message):
    with pytest.raises(UserError, match=message):
        Pipeline(steps)(frames())
