"""An image is read as a viewer shows it, or the log says why not. Its size is limited."""

import gzip
import io
import itertools
import struct
import tarfile
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from imoe.data import CaptionedImages, FashionMNIST, LabelledImages, Loader
from imoe.data.vision import Stripes, Unreadable, transforms
from imoe.errors import ConfigError, UserError
from imoe.registry import DATASETS

RAW = dict(mean=[0, 0, 0], std=[1, 1, 1])
NOISE = np.random.default_rng(0).integers(0, 256, (6, 8, 4), np.uint8)
RAMP = np.linspace(0, 1, 64).reshape(8, 8)
GREEN = [0, 200, 0]


def levels(pixels):
    return (255 * pixels).round().permute(1, 2, 0).numpy().astype(int)


def read(path, **settings):
    return levels(LabelledImages(None, **RAW, **settings).prepare(path))


def assert_near(found, expected, tolerance=1):
    assert found.shape[:2] == expected.shape[:2]
    assert np.abs(found - np.atleast_3d(expected)).max() <= tolerance


def by_opencv(path):
    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


def over(image, background):
    rgba = np.asarray(image.convert('RGBA'), float)
    opacity = rgba[..., 3:] / 255
    return opacity * rgba[..., :3] + (1 - opacity) * background


def png_chunk(kind, content):
    return struct.pack('>I', len(content)) + kind + content + struct.pack('>I', zlib.crc32(kind + content))


def orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def save_transparent(path, mode, **options):
    image = Image.fromarray(NOISE)
    if 'A' in mode:
        image.convert(mode).save(path, lossless=True, exact=True, **options)
    else:
        image = image.convert('RGB').convert(mode)
        image.save(path, transparency=image.getpixel((1, 1)), **options)
    return path


TRANSPARENT = [
    *[(mode, 'a.png') for mode in ('RGBA', 'LA', 'P', 'L', 'RGB')],
    ('RGBA', 'a.webp'),
    ('RGBA', 'a.tif'),
    ('LA', 'a.tif'),
    ('P', 'a.gif'),
]


@pytest.mark.parametrize(('mode', 'name'), TRANSPARENT)
def test_transparency_is_laid_over_the_background(tmp_path, caplog, mode, name):
    path = save_transparent(tmp_path / name, mode)
    with Image.open(path) as image:
        assert_near(read(path, background=GREEN), over(image, GREEN))
    assert not caplog.text


@pytest.mark.parametrize(('mode', 'name'), TRANSPARENT)
def test_by_default_alpha_is_dropped_with_a_warning(tmp_path, caplog, mode, name):
    path = save_transparent(tmp_path / name, mode)
    assert_near(read(path), by_opencv(path), 0)
    assert f'{path} has transparency' in caplog.text and 'set background' in caplog.text


@pytest.mark.parametrize(('ink', 'paper'), [(0, 255), (255, 0)])
def test_a_transparent_png_of_one_colour_stays_visible(tmp_path, caplog, ink, paper):
    rgba = np.full((8, 8, 4), ink, np.uint8)
    rgba[..., 3] = 255 * np.eye(8)
    Image.fromarray(rgba).save(tmp_path / 'stroke.png')
    assert_near(read(tmp_path / 'stroke.png'), np.where(np.eye(8), ink, paper), 0)
    assert 'stroke.png would be blank' in caplog.text


def test_ordinary_images_keep_the_pixels_of_opencv_in_silence(tmp_path, caplog):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile('sRGB')).tobytes()
    kinds = dict(
        jpg='RGB L CMYK', png='RGB RGBA LA L P 1', tif='RGB RGBA L CMYK', webp='RGB', bmp='RGB', gif='P'
    )
    for ending, modes in kinds.items():
        for mode, turn in itertools.product(modes.split(), (1, 6)):
            path = tmp_path / f'{mode}.{ending}'
            Image.fromarray(NOISE[..., :3]).convert(mode).save(path, exif=orientation(turn), icc_profile=srgb)
            assert_near(read(path), by_opencv(path), 0)
    for ending, channels in itertools.product(('png', 'tif'), (1, 3)):
        path = str(tmp_path / f'deep.{ending}')
        cv2.imwrite(path, NOISE[..., :channels].astype(np.uint16) * 251)
        assert_near(read(path), by_opencv(path), 0)
    assert not caplog.text


@pytest.mark.parametrize('name', ['a.png', 'a.webp', 'a.tif'])
def test_transparent_images_are_upright(tmp_path, name):
    for turn in range(1, 9):
        path = save_transparent(tmp_path / name, 'RGBA', exif=orientation(turn))
        expected = Image.fromarray(NOISE)
        expected.info['exif'] = orientation(turn).tobytes()
        assert_near(read(path, background=GREEN), over(ImageOps.exif_transpose(expected), GREEN))


@pytest.mark.parametrize('channels', [1, 3])
@pytest.mark.parametrize(
    ('name', 'kind', 'black', 'white'),
    [
        ('a.png', 'uint16', 0, 255),
        ('a.png', 'uint16', 0, 1023),
        ('a.png', 'uint16', 0, 4095),
        ('a.tif', 'uint16', 0, 4095),
        ('a.tif', 'int16', -1000, 3000),
        ('a.tif', 'int32', 0, 10**6),
        ('a.tif', 'float32', 0, 1),
        ('a.tif', 'float32', 0, 255),
        ('a.tif', 'float32', -2.5, 2.5),
        ('a.tif', 'float64', 0, 3),
    ],
)
def test_16_bit_and_float_images_keep_their_levels(tmp_path, caplog, channels, name, kind, black, white):
    shares = np.dstack([RAMP, RAMP.T, 1 - RAMP][:channels])
    values = (black + shares * (white - black)).astype(kind)
    cv2.imwrite(str(tmp_path / name), values[..., ::-1], [cv2.IMWRITE_TIFF_COMPRESSION, 1] * ('tif' in name))
    assert_near(read(tmp_path / name), 255 * shares)
    assert (f'{name} holds {kind} values' in caplog.text) == (white != 1)


def test_pixel_range_reads_all_files_alike(tmp_path, caplog):
    values = (RAMP * 1000).astype(np.uint16)
    Image.fromarray(values).save(tmp_path / 'a.png')
    assert_near(read(tmp_path / 'a.png', pixel_range=[0, 4095]), values / 4095 * 255, 0.5)
    assert_near(read(tmp_path / 'a.png', pixel_range=[200, 455]), (values - 200.0).clip(0, 255), 0)
    assert_near(read(tmp_path / 'a.png', pixel_range=[0, 65535]), cv2.imread(str(tmp_path / 'a.png')), 0)
    assert not caplog.text


def test_floats_that_are_no_numbers_do_not_spoil_the_rest(tmp_path):
    Image.fromarray(np.float32([[np.nan, np.inf, -np.inf, 0.2, 1]])).save(tmp_path / 'a.tif')
    assert read(tmp_path / 'a.tif')[0, :, 0].tolist() == [0, 255, 0, 51, 255]


@pytest.mark.parametrize('name', ['a.png', 'a.tif'])
def test_16_bit_alpha_is_blended(tmp_path, name):
    cv2.imwrite(str(tmp_path / name), NOISE[..., [2, 1, 0, 3]].astype(np.uint16) * 257)
    assert_near(read(tmp_path / name, background=GREEN), over(Image.fromarray(NOISE), GREEN))


@pytest.mark.parametrize(
    'content',
    [
        b'P5 3 1 15\n\0\3\x0f',
        b'P2 3 1 15\n0 3 15\n',
        b'P5\n# 9 9\n3 1\n4095\n\0\0\3\x33\x0f\xff',
        b'P2 3 1 1000\n0 200 1000\n',
    ],
    ids=['4 bits', '4 bits as text', '12 bits', '10 bits as text'],
)
def test_a_pgm_states_its_white(tmp_path, caplog, content):
    (tmp_path / 'a.pgm').write_bytes(content)
    assert read(tmp_path / 'a.pgm')[0, :, 0].tolist() == [0, 51, 255] and not caplog.text


def test_float_channels_in_separate_planes_are_refused_not_scrambled(tmp_path):
    data = cv2.imencode('.tif', np.zeros((4, 4, 3), np.float32))[1].tobytes()
    interleaved, planar = (struct.pack('<HHIH', 284, 3, 1, value) for value in (1, 2))
    (tmp_path / 'a.tif').write_bytes(data.replace(interleaved, planar))
    with pytest.raises(Unreadable, match='separate planes'):
        read(tmp_path / 'a.tif')


def test_16_bit_grey_and_alpha_in_separate_planes_are_refused(tmp_path):
    planes = np.full((2, 4, 4), 65535, '<u2')
    planes[0] = np.arange(16).reshape(4, 4) * 4096
    # Width, height, bits, black is zero, strip offsets, channels, strip sizes, planar, alpha.
    tags = {
        256: [4],
        257: [4],
        258: [16, 16],
        262: [1],
        273: [8, 40],
        277: [2],
        279: [32, 32],
        284: [2],
        338: [2],
    }
    entries = [
        struct.pack('<HHIHH', tag, 3, len(values), values[0], values[-1]) for tag, values in tags.items()
    ]
    directory = struct.pack('<H', len(tags)) + b''.join(entries) + bytes(4)
    (tmp_path / 'a.tif').write_bytes(b'II*\0' + struct.pack('<I', 72) + planes.tobytes() + directory)
    with pytest.raises(Unreadable, match='separate planes'):
        read(tmp_path / 'a.tif')


@pytest.mark.parametrize('name', ['a.png', 'a.jpg', 'a.tif', 'a.webp'])
def test_a_colour_profile_is_applied_on_request(tmp_path, caplog, name):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile('sRGB')).tobytes()
    red_is_blue = srgb.replace(b'rXYZ', b'?XYZ').replace(b'bXYZ', b'rXYZ').replace(b'?XYZ', b'bXYZ')
    Image.fromarray(NOISE[..., :3]).save(tmp_path / name, icc_profile=red_is_blue)
    assert_near(read(tmp_path / name, to_srgb=True), by_opencv(tmp_path / name)[..., ::-1])
    Image.fromarray(NOISE[..., :3]).save(tmp_path / 'b.png', icc_profile=b'invalid')
    assert_near(read(tmp_path / 'b.png', to_srgb=True), NOISE[..., :3], 0)
    assert not caplog.text
    assert_near(read(tmp_path / name), by_opencv(tmp_path / name), 0)
    assert f'{name} has a colour profile' in caplog.text and 'to_srgb=True' in caplog.text


@pytest.mark.parametrize('name', ['a.gif', 'a.png', 'a.webp', 'a.tif'])
def test_an_animation_gives_its_first_frame_and_says_so(tmp_path, caplog, name):
    first, second = (Image.new('RGB', (4, 4), colour) for colour in ('red', 'blue'))
    first.save(tmp_path / name, save_all=True, append_images=[second], lossless=True)
    assert_near(read(tmp_path / name), np.asarray(first), 0)
    assert f'{name} has several frames' in caplog.text


def test_one_file_is_named_however_many_workers_meet_its_like(tmp_path, caplog):
    for number in range(3):
        save_transparent(tmp_path / f'{number}.png', 'RGBA')
    data = LabelledImages(tmp_path, labelled=False)
    data[0], data[1], data[0]
    assert caplog.text.count('has transparency') == 1 and '0.png' in caplog.text
    caplog.clear()
    data = LabelledImages(tmp_path, labelled=False)
    list(Loader(data, 1, num_workers=1).updates(0, 1))
    data[0]
    assert not caplog.text  # The worker has said it.


def test_a_dataset_without_the_key_does_not_advise_it(tmp_path, caplog):
    assert Stripes(None).prepare(save_transparent(tmp_path / 'a.png', 'RGBA')).shape == (3, 32, 32)
    assert 'a.png has transparency' in caplog.text and 'background' not in caplog.text.partition('a.png')[2]


def test_images_in_a_shard_are_read_alike(tmp_path, caplog):
    path = save_transparent(tmp_path / 'a.png', 'RGBA')
    (tmp_path / 'a.txt').write_text('noise')
    with tarfile.open(tmp_path / 'shard.tar', 'w') as shard:
        shard.add(path, 'a.png')
        shard.add(tmp_path / 'a.txt', 'a.txt')
    sample = CaptionedImages(tmp_path / 'shard.tar', background=GREEN, **RAW)[0]
    assert_near(levels(sample['pixels']), over(Image.fromarray(NOISE), GREEN))
    CaptionedImages(tmp_path / 'shard.tar')[0]
    assert 'shard.tar/a.png has transparency' in caplog.text


def encoded(kind):
    file = io.BytesIO()
    Image.fromarray(NOISE[..., :3]).save(file, kind)
    return file.getvalue()


OTHER_FILES = {
    'HEIC image.*Convert it': b'\0\0\0\x18ftypheic\0\0\0\0mif1heic',
    'JPEG XL': b'\xff\x0a\xfa\x1f',
    'PCX format.*Convert it': encoded('PCX'),
    'SVG': b'<?xml version="1.0"?>\n<svg/>',
    'web page': b'<!DOCTYPE html><html><svg/></html>',
    'a video': b'\0\0\0\x20ftypisom',
    'git lfs pull': b'version https://git-lfs.github.com/spec/v1\n',
    'empty': b'',
    'damaged': encoded('PNG')[:60],
}


@pytest.mark.parametrize('advice', OTHER_FILES)
def test_a_file_that_cannot_be_decoded_gets_the_right_advice(tmp_path, advice):
    (tmp_path / 'a.jpg').write_bytes(OTHER_FILES[advice])
    with pytest.raises(Unreadable, match=rf'a\.jpg: it is .*{advice}'):
        read(tmp_path / 'a.jpg')


@pytest.mark.parametrize('name', ['a.png', 'a.tif', 'a.webp', 'a.gif', 'a.jpg'])
def test_overwritten_bytes_give_pixels_or_a_named_error(tmp_path, name):
    path, random = (
        save_transparent(tmp_path / name, {'a.gif': 'P', 'a.jpg': 'RGB'}.get(name, 'RGBA')),
        np.random.default_rng(0),
    )
    whole = path.read_bytes()
    data = LabelledImages(None, background=GREEN, to_srgb=True, transforms=[dict(type='CenterCrop', size=1)])
    for at in random.integers(len(whole), size=40):
        path.write_bytes(whole[:at] + random.bytes(1) + whole[at + 1 :])
        try:
            assert data.prepare(path).shape == (3, 1, 1)
        except Unreadable as error:
            assert name in str(error)


def test_a_huge_image_after_resizing_is_unreadable_by_name(tmp_path):
    Image.new('1', (1, 60000)).save(tmp_path / 'thin.png')
    with pytest.raises(Unreadable, match=r'thin\.png: Resize would turn its 60,000 x 1 into .* 134,217,728'):
        read(tmp_path / 'thin.png', transforms=[dict(type='Resize', size=256)])
    assert read(tmp_path / 'thin.png', transforms=[dict(type='Resize', size=[8, 8])]).shape == (8, 8, 3)


@pytest.mark.parametrize(('height', 'width'), [(12000, 12000), (30000, 30000), (2_000_000, 1)])
def test_a_decompression_bomb_is_refused_by_its_header(tmp_path, height, width):
    header = png_chunk(b'IHDR', struct.pack('>2I5B', width, height, 8, 6, 0, 0, 0))
    (tmp_path / 'a.png').write_bytes(b'\x89PNG\r\n\x1a\n' + header + png_chunk(b'IDAT', b''))
    with pytest.raises(Unreadable, match=r'a\.png: it has .*limit'):
        read(tmp_path / 'a.png')


@pytest.mark.parametrize('progressive', [False, True])
def test_so_is_a_jpeg(tmp_path, progressive):
    Image.new('RGB', (9, 7)).save(tmp_path / 'a.jpg', progressive=progressive, exif=orientation(1))
    data = (tmp_path / 'a.jpg').read_bytes()
    small, huge = struct.pack('>BHH', 8, 7, 9), struct.pack('>BHH', 8, 20000, 30000)
    (tmp_path / 'a.jpg').write_bytes(data.replace(small, huge))
    with pytest.raises(Unreadable, match='it has 20,000 x 30,000 pixels'):
        read(tmp_path / 'a.jpg')


def test_so_is_a_tiff_that_pillow_does_not_open(tmp_path):
    data = cv2.imencode('.tif', np.zeros((7, 7, 3), np.float32))[1].tobytes()
    for tag in 256, 257:
        data = data.replace(struct.pack('<HHIH', tag, 3, 1, 7), struct.pack('<HHIH', tag, 3, 1, 20000))
    (tmp_path / 'a.tif').write_bytes(data)
    with pytest.raises(Unreadable, match='it has 20,000 x 20,000 pixels'):
        read(tmp_path / 'a.tif')


def test_a_small_image_and_a_lack_of_memory_name_the_file(tmp_path, monkeypatch):
    Image.new('RGB', (4, 4)).save(tmp_path / 'a.png')
    with pytest.raises(UserError, match=r'a\.png: CenterCrop cannot cut'):
        read(tmp_path / 'a.png', transforms=[dict(type='CenterCrop', size=8)])
    monkeypatch.setattr(transforms.Resize, '__call__', lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(UserError, match=r'not enough memory for .*a\.png'):
        read(tmp_path / 'a.png', transforms=[dict(type='Resize', size=8)])


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        (struct.pack('>4I', 2051, 2**31, 28, 28), 'declares 1,683,627,180,032 bytes, and the limit'),
        (struct.pack('>4I', 2051, 1, 2, 2) + bytes(10**6), 'does not hold the 4 bytes'),
        (b'<html>Not found</html>', 'not an idx file'),
    ],
    ids=['terabytes', 'too long', 'other'],
)
def test_an_idx_header_is_not_believed(tmp_path, content, message):
    (tmp_path / 't10k-images-idx3-ubyte.gz').write_bytes(gzip.compress(content))
    with pytest.raises(ConfigError, match=f'root: .*ubyte.gz .*{message}'):
        FashionMNIST('test', root=tmp_path)


@pytest.mark.parametrize(
    ('settings', 'key'),
    [
        (dict(background=[256, 0, 0]), 'background'),
        (dict(pixel_range=[5, 5]), 'pixel_range'),
        (dict(transforms=[dict(type='Resize', size=10**5)]), 'transforms[0].size'),
        (dict(transforms=[dict(type='RandomResizedCrop', size=[8, 10**5])]), 'transforms[0].size[1]'),
        (dict(transforms=[dict(type='RandomResize', sizes=[8, 10**5])]), 'transforms[0].sizes[1]'),
    ],
)
def test_a_mistake_names_its_key(settings, key):
    with pytest.raises(ConfigError) as raised:
        DATASETS.build(dict(type='LabelledImages', files=None, **settings), 'dataset')
    assert raised.value.key == f'dataset.{key}'
