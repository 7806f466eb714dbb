import gzip
import os
import pickle
import struct
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from imoe.builder import build_runner
from imoe.builder.checking import check_config
from imoe.data import FashionMNIST, LabelledImages, Loader
from imoe.data.vision.decoding import ImageDecoder
from imoe.data.vision.media import read_media
from imoe.data.vision.opencv import import_mmcv
from imoe.errors import UserError
from imoe.registry import DATASETS, MODELS
from tests.toys import records, toy_config, train

RAW = dict(mean=[0, 0, 0], std=[1, 1, 1])
SMALL = [dict(type='Resize', size=[4, 4])]
AUGMENT = [dict(type='RandomResizedCrop', size=4), dict(type='RandAugment'), dict(type='RandomErasing')]
COLOURS = {'blue': (0, 0, 200), 'green': (0, 200, 0), 'red': (200, 0, 0)}


def read_image(path):
    """The pixels as a dataset decodes them by default."""
    return ImageDecoder()(read_media(path), str(path), warn=lambda notice, problem: None)


@MODELS.register_module()
class PixelClassifier(torch.nn.Linear):
    def __init__(self):
        super().__init__(48, 3)
        self.class_names = list(COLOURS)

    def forward(self, pixels, labels):
        logits = super().forward(pixels.flatten(1))
        ignored = {} if labels.is_floating_point() else {'ignore_index': -1}
        return dict(
            loss=F.cross_entropy(logits, labels, reduction='sum', **ignored) / len(labels), logits=logits
        )


@pytest.fixture
def folder(tmp_path):
    """Four pictures of each colour. Sample 4 is damaged."""
    for name, colour in COLOURS.items():
        (tmp_path / 'data' / name).mkdir(parents=True)
        for index in range(4):
            Image.new('RGB', (8 + index, 8), colour).save(tmp_path / f'data/{name}/{index}.png')
    (tmp_path / 'data/green/0.png').write_bytes(b'not a picture')
    return tmp_path / 'data'


def sections(folder, **training):
    data = dict(type='LabelledImages', files=str(folder))
    return dict(
        model=dict(type='PixelClassifier'),
        train_data=dict(dataset=data | dict(transforms=AUGMENT) | training, batch_size=4),
        val_data=dict(dataset=data | dict(transforms=SMALL), batch_size=5, metrics=[dict(type='Accuracy')]),
    )


@pytest.mark.parametrize(
    ('mode', 'name'),
    [
        ('RGB', 'a.JPG'),
        ('L', 'a.jpg'),
        ('CMYK', 'a.jpg'),
        ('RGBA', 'a.png'),
        ('LA', 'a.png'),
        ('P', 'a.png'),
        ('1', 'a.bmp'),
    ],
)
def test_every_kind_of_picture_becomes_the_rgb_that_pillow_gives(tmp_path, mode, name):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8)).convert(mode)
    if 'A' in mode:
        image.putalpha(100)
    image.save(tmp_path / name)
    difference = read_image(tmp_path / name) - np.asarray(Image.open(tmp_path / name).convert('RGB'), int)
    assert np.abs(difference).max() <= (
        2 if mode == 'CMYK' else 0
    )  # They round the product with black apart.


def test_exif_rotation_and_sixteen_bits(tmp_path):
    grey, exif = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40, Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(grey).save(tmp_path / 'a.jpg', exif=exif, quality=100)
    np.testing.assert_allclose(read_image(tmp_path / 'a.jpg')[..., 0], np.rot90(grey, -1), atol=1)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / 'a.png')
    assert np.array_equal(read_image(tmp_path / 'a.png')[..., 1], grey)


@pytest.mark.parametrize('share', [0, 0.5])
def test_a_truncated_file_is_named(tmp_path, share):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / 'cut.jpg')
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(UserError, match=r'cut\.jpg'):
        read_image(path)


def test_evaluation_blanks_a_damaged_file_and_names_it_once(folder, caplog):
    data = LabelledImages(folder, transforms=SMALL, **RAW)
    batch = data.collate([data[index] for index in (0, 4, 4, 5, 11)])
    assert batch['labels'].tolist() == [0, -1, -1, 1, 2] and batch['pixels'].shape == (5, 3, 4, 4)
    expected = [COLOURS['blue'], (0, 0, 0), (0, 0, 0), COLOURS['green'], COLOURS['red']]
    torch.testing.assert_close(batch['pixels'].mean((2, 3)), torch.tensor(expected) / 255)
    assert caplog.text.count('green/0.png') == 1


def test_samples_must_agree_in_shape_but_a_blank_adapts(folder):
    data = LabelledImages(folder)
    assert data[4]['pixels'].shape == data[0]['pixels'].shape == (3, 8, 8)
    with pytest.raises(UserError, match='End its transforms'):
        data.collate([data[0], data[1]])


def test_training_replaces_a_damaged_file_alike_in_any_worker(folder):
    def batches(workers, start):
        data = LabelledImages(folder, transforms=AUGMENT, mixup=dict(alpha=1, cutmix_alpha=1), training=True)
        updates = Loader(data, 4, num_workers=workers).updates(4 * start, 24 - start)
        return [update.micro_batches[0].data for update in updates]

    torch.testing.assert_close(batches(2, 2), batches(0, 0)[2:], rtol=0, atol=0)


def test_workers_count_together_towards_the_limit(folder):
    (folder / 'green/1.png').write_bytes(b'')
    data = LabelledImages(folder, transforms=SMALL, max_unreadable=1, training=True)
    with pytest.raises(UserError, match='2 unreadable, and max_unreadable is 1'):
        list(Loader(data, 1, shuffle=False, num_workers=2).updates(0, 12))
    for path in folder.glob('*/*'):
        path.write_bytes(b'')
    with pytest.raises(UserError, match='None of the 12'):
        LabelledImages(folder, training=True)[0]


def test_a_run_learns_reports_the_unreadable_and_resumes_exactly(folder, tmp_path):
    changes = sections(folder, transforms=AUGMENT[::2], mixup=dict(alpha=0.8, cutmix_alpha=1.0))
    train(tmp_path / 'whole', **changes)
    last = records(tmp_path / 'whole', 'val')[-1]
    assert (last['accuracy'], last['unreadable']) == (1, 1)
    train(tmp_path / 'broken', total_iters=5, **changes)
    train(tmp_path / 'broken', resume=True, **changes)
    assert records(tmp_path / 'broken', 'train') == records(tmp_path / 'whole', 'train')


def test_a_missing_class_folder_cannot_shift_the_labels(folder, tmp_path):
    (folder / 'green').rename(folder / '.green')
    with pytest.raises(UserError, match=r"train_data.dataset.class_names: 'red' is class 1 here, but 2"):
        build_runner(toy_config(tmp_path / 'run', **sections(folder)))
    with pytest.raises(UserError, match='the data has 2 classes, the model 3'):
        LabelledImages(folder).check_classes(None, 3)
    data = LabelledImages(folder, class_names=list(COLOURS))
    data.check_classes(list(COLOURS), None)
    assert data[-1]['labels'] == 2


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (dict(transforms=[dict(type='Resize', sise=4)]), r'dataset.transforms\[0\].sise'),
        (dict(mixup=dict(cutmix=1)), "dataset.mixup.cutmix.*'cutmix_alpha'"),
        (dict(mean=[123.7, 116.3, 103.5]), 'dataset.mean.*from 0 to 1'),
    ],
)
def test_typos_are_found_without_data(change, message):
    with pytest.raises(UserError, match=message):
        check_config(toy_config('unused', **sections('/absent', **change)))


def test_a_file_is_prepared_without_the_data(folder):
    section = dict(type='LabelledImages', files='/absent', class_names='/absent.txt', transforms=SMALL)
    pixels = LabelledImages.without_data(section).prepare(folder / 'blue/0.png')
    assert torch.equal(pixels, LabelledImages(folder, transforms=SMALL)[0]['pixels'])
    fashion = FashionMNIST.without_data(dict(type='FashionMNIST', split='test', root='/absent'))
    assert fashion.prepare(folder / 'blue/0.png').shape == (3, 28, 28)


def test_class_names_come_from_a_text_file_or_pickled_ids(folder, tmp_path):
    names = ['red', 'green', 'blue']
    (tmp_path / 'a.txt').write_text('\n'.join(names))
    (tmp_path / 'a.pkl').write_bytes(pickle.dumps({'data': [list(name.encode()) for name in names]}))
    for source in (str(tmp_path / 'a.txt'), dict(path=str(tmp_path / 'a.pkl'), tokenizer='bytes')):
        data = DATASETS.build(dict(type='LabelledImages', files=str(folder), class_names=source))
        assert (data.class_names, data[0]['labels']) == (names, 2)


def test_a_flat_folder_needs_no_labels(folder):
    data = LabelledImages(folder / 'red', labelled=False, transforms=SMALL)
    assert list(data.collate([data[0], data[3]])) == ['pixels', 'seed', 'readable']
    with pytest.raises(UserError, match='mixup: is for training'):
        LabelledImages(folder, mixup=dict(alpha=1))


def test_opencv_has_one_thread_and_its_absence_is_explained(monkeypatch):
    import_mmcv()
    assert sys.modules['cv2'].getNumThreads() == 1
    monkeypatch.setitem(sys.modules, 'cv2', None)
    with pytest.raises(UserError, match='opencv-python-headless'):
        import_mmcv.__wrapped__()


def test_idx_files_are_read_and_checked(tmp_path):
    with pytest.raises(UserError, match='apt-get install dataset-fashion-mnist'):
        FashionMNIST('test', root=tmp_path)
    images = gzip.compress(struct.pack('>4I', 2051, 2, 2, 3) + bytes(range(12)))
    (tmp_path / 't10k-images-idx3-ubyte.gz').write_bytes(images)
    (tmp_path / 't10k-labels-idx1-ubyte').write_bytes(struct.pack('>2I', 2049, 2) + bytes([9, 1]))
    sample = FashionMNIST('test', root=tmp_path, **RAW)[1]
    torch.testing.assert_close(sample['pixels'], torch.arange(6, 12).view(2, 3).expand(3, 2, 3) / 255)
    assert sample['labels'] == 1
    (tmp_path / 't10k-images-idx3-ubyte.gz').write_bytes(images[:-9])
    with pytest.raises(UserError, match='is damaged'):
        FashionMNIST('test', root=tmp_path)


@pytest.mark.skipif(
    not os.path.isdir('/usr/share/datasets/fashion-mnist'), reason='needs dataset-fashion-mnist'
)
def test_debians_fashion_mnist():
    data = FashionMNIST('test')
    assert np.bincount(data.files.labels).tolist() == [1000] * 10
    assert data.class_names[data[0]['labels']] == 'Ankle boot'
    pixels = data.collate([data[index] for index in range(1000)])['pixels']
    assert (pixels.mean().item(), pixels.std().item()) == pytest.approx((0, 1), abs=0.03)
