import pytest
import torch

from imoe.data import CaptionedClasses, CaptionedImages, LabelledImages, Loader, Stripes
from imoe.errors import ConfigError, UserError
from imoe.evaluation.unreadable import UnreadableCount
from imoe.registry import DATASETS

CAPTIONS = {'pics/0.png': ['a', 'b', 'c'], 'pics/1.png': ['d'], 'pics/2.png': ['e', 'f']}
EACH = list(zip([0, 0, 0, 1, 2, 2], map(list, 'abcdef'), strict=True))


@pytest.fixture
def path(write):
    return write('a.json', CAPTIONS)


def test_training_draws_one_caption_afresh_and_resumes(path):
    loader = Loader(CaptionedImages(path, training=True), 3, by_epoch=False, shuffle=False)
    drawn = [batches[0].data['captions'] for batches, *_ in loader.updates(0, 30)]
    assert [sorted({text for (text,) in column}) for column in zip(*drawn, strict=True)] == [
        *CAPTIONS.values()
    ]
    assert [batches[0].data['captions'] for batches, *_ in loader.updates(60, 10)] == drawn[20:]


def test_a_sample_for_each_caption_and_a_share_of_them(path, pairs, caplog):
    CaptionedImages(path, per_caption=True, training=True)
    assert not caplog.text
    whole, half = (CaptionedImages(path, per_caption=True, fraction=share) for share in (1, 0.5))
    assert pairs(whole) == EACH and 'repeats files in evaluation' in caplog.text
    assert len(half) == 3
    assert pairs(half) == [pair for pair in EACH if pair in pairs(half)]
    by_file = pairs(CaptionedImages(path, fraction=0.7))
    assert [CAPTIONS[f'pics/{number}.png'] for number, _ in by_file] == [texts for _, texts in by_file]
    assert len(by_file) == 2
    assert len({whole.fingerprint, half.fingerprint, CaptionedImages(path).fingerprint}) == 3


def test_unreadable_files(folder, path, pairs):
    (folder / 'pics/0.png').write_bytes(b'junk')
    data = CaptionedImages(path)
    batch = data.collate(list(data))
    assert batch['readable'].tolist() == [False, True, True]
    assert not batch['pixels'][0].any()
    assert UnreadableCount().collect(None, batch) == 1

    training = CaptionedImages(path, per_caption=True, training=True, max_unreadable=1)
    assert all(pair in EACH[3:] for pair in pairs(training))  # Three samples, but one file.
    for number in (1, 2):
        (folder / f'pics/{number}.png').write_bytes(b'junk')
    with pytest.raises(UserError, match='None of the 3 training files'):
        CaptionedImages(path, per_caption=True, training=True)[0]


def test_classes_as_captions():
    section, templates = dict(type='Stripes', split='val', fraction=0.02), ['{} stripes', 'they are {}']
    labelled = Stripes('val', fraction=0.02)
    for pair, sample in zip(CaptionedClasses(section, templates), labelled, strict=True):
        name = labelled.class_names[sample['labels']]
        assert pair['captions'] == [f'{name} stripes', f'they are {name}']
        assert pair['classes'] == sample['labels']
        assert torch.equal(pair['pixels'], sample['pixels'])
    training = CaptionedClasses(section, templates, training=True)
    assert training.dataset.training
    assert len(training[0]['captions']) == 1


def test_a_file_is_prepared_without_the_data(folder):
    section = dict(files='/absent.json', transforms=[dict(type='Resize', size=2)])
    expected = LabelledImages.without_data(section).prepare(folder / 'pics/2.png')
    for data in (
        CaptionedImages.without_data(section | dict(splits=['test'], per_caption=True, fraction=0.5)),
        CaptionedClasses.without_data(
            dict(type='CaptionedClasses', dataset=dict(type='LabelledImages', **section))
        ),
    ):
        assert torch.equal(data.prepare(folder / 'pics/2.png'), expected)


@pytest.mark.parametrize(
    ('section', 'key'),
    [
        (dict(dataset=dict(type='Passages', files='a')), 'dataset.type'),
        (dict(dataset=dict(type='Stripes', splt='val')), 'dataset.splt'),
        (dict(dataset=dict(type='Stripes', split='val', labelled=False)), 'dataset.labelled'),
        (dict(dataset=dict(type='Stripes', split='val', mixup=dict(alpha=1))), 'dataset.mixup'),
        (dict(dataset=dict(type='Stripes', split='val'), templates=['stripes']), 'templates[0]'),
        (dict(type='CaptionedImages', files='a', transforms=[dict(type='Resize')]), 'transforms[0].size'),
        (dict(type='CaptionedImages', files='a', fraction=0), 'fraction'),
        (dict(type='CaptionedVideos', files='a', mixup=dict(alpha=1)), 'mixup'),
        (dict(type='CaptionedVideos'), 'files'),
    ],
)
def test_mistakes_show_without_data(section, key):
    with pytest.raises(ConfigError) as caught:
        DATASETS.check(dict(type='CaptionedClasses') | section, 'data', ['training'])
    assert caught.value.key == f'data.{key}'
