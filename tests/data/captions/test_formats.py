import json

import pytest

from imoe.data import CaptionedImages
from imoe.errors import ConfigError

EXPECTED = [(1, ['one', 'a "1", too']), (0, ['zéro'])]
BY_FILE = {f'pics/{number}.png': captions for number, captions in EXPECTED}
COCO = dict(
    images=[dict(id=7.0, file_name='1.png', file_path='pics'), dict(id=3, file_name='pics/0.png')],
    annotations=[
        dict(image_id=i, caption=text) for i, text in [(7, 'one\n'), (3, 'zéro'), (7, 'a "1", too')]
    ],
)
KARPATHY = dict(
    images=[
        dict(filepath='pics', filename=f'{n}.png', split=split, sentences=[dict(raw=text) for text in texts])
        for (n, texts), split in zip([*EXPECTED, (2, ['two'])], ['train', 'restval', 'test'], strict=True)
    ]
)
RECORDS = tuple(dict(file=file, caption=captions) for file, captions in BY_FILE.items())
TSV = 'pics/1.png\tone\npics\\0.png\tzéro\npics/1.png\ta "1", too\n'


@pytest.mark.parametrize(
    ('name', 'content', 'options'),
    [
        ('coco.json', COCO, {}),
        ('coco.json', json.dumps(COCO, indent=2), {}),
        ('dataset_coco.json', KARPATHY, dict(splits=['train', 'restval'])),
        ('a.jsonl', RECORDS, {}),
        ('lines.json', RECORDS, {}),
        ('array.json', list(RECORDS), {}),
        ('sbu.json', BY_FILE, {}),
        (
            'vg.json',
            dict(
                phrase={'5': [' ', *EXPECTED[0][1]], '6': ['zéro']},
                subset=dict(zip('56', BY_FILE, strict=True)),
            ),
            {},
        ),
        (
            'flickr.jsonline',
            tuple(dict(img_path=f'{n}', sentences=texts) for n, texts in EXPECTED),
            dict(file_key='img_path', caption_key='sentences', root='pics', extension='.png'),
        ),
        ('a.tsv', 'File\tCaption\n' + TSV, {}),
        ('a.tsv', TSV, dict(file_key=0, caption_key=1)),
        ('a.tsv', 'x\ty\n' + TSV, dict(file_key=0, caption_key=1, header=True)),
        (
            'a.csv',
            'a,file,b\none,pics/1.png,"a ""1"", too"\n,pics/0.png,zéro\n',
            dict(caption_key=['a', 'b']),
        ),
    ],
)
def test_every_format_gives_the_same(folder, write, pairs, monkeypatch, name, content, options):
    monkeypatch.chdir(folder)
    assert pairs(CaptionedImages(write(name, content), **options)) == EXPECTED


def test_a_single_json_line(write, pairs):
    assert pairs(CaptionedImages(write('a.json', RECORDS[:1]))) == EXPECTED[:1]


def test_several_files_each_with_its_own_root(folder, write, pairs):
    write('train.json', COCO)
    write('pics/val.json', {'2.png': 'two', '0.png': 'none'})
    expected = [EXPECTED[0], (0, ['zéro', 'none']), (2, ['two'])]
    assert pairs(CaptionedImages(f'{folder}/{{train,pics/val}}.json')) == expected


def test_web_captions(write, pairs, caplog):
    texts = [['<PERSON>', 'at', '5'], 'Hi, <PERSON>', None]
    path = write('a.json', tuple(dict(file=f'pics/{n}.png', caption=text) for n, text in enumerate(texts)))
    assert pairs(CaptionedImages(path, join_words=True, clean=True)) == [
        (0, ['person at 5.']),
        (1, ['Hi, person']),
    ]
    assert 'left out 1 record(s) with no caption, such as pics/2.png' in caplog.text


def test_title_or_description(write, pairs):
    records = (dict(file='pics/0.png', title='T', description='D'), dict(file='pics/1.png', title=''))
    data = CaptionedImages(
        write('a.json', records), caption_key=['title', 'description'], default_caption='image'
    )
    assert pairs(data) == [(0, ['T', 'D']), (1, ['image'])]


@pytest.mark.parametrize(
    ('name', 'content', 'options', 'message'),
    [
        ('a.json', KARPATHY, {}, r"a.json: it holds the splits \['restval', 'test', 'train'\]"),
        ('a.json', KARPATHY, dict(splits=['tran']), "Did you mean 'train'"),
        ('a.json', COCO, dict(splits=['train']), 'splits: has no effect'),
        ('a.json', COCO, dict(caption_key='text'), 'caption_key: has no effect'),
        ('a.json', COCO, dict(root='/absent'), 'Set root'),
        ('a.json', COCO | dict(images=COCO['images'][:1]), {}, "no entry of 'images'"),
        ('a.json', dict(images=COCO['images']), {}, "needs 'annotations'"),
        ('a.json', json.dumps(COCO)[:-9], {}, 'line 1: this is not JSON'),
        ('a.json', '', {}, 'holds no captions'),
        ('a.json', '3', {}, 'expected an object'),
        ('a.jsonl', RECORDS, dict(file_key='image'), "line 1: no field 'image'.*file_key"),
        ('a.jsonl', RECORDS, dict(header=True), 'header: has no effect'),
        ('a.jsonl', (*RECORDS, dict(file='a', caption=3)), {}, "line 3: field 'caption' holds 3"),
        ('a.tsv', TSV, {}, 'file_key and caption_key take names or numbers'),
        ('a.tsv', TSV + '\tlost\n', dict(file_key=0, caption_key=1), 'line 4: found no file'),
    ],
)
def test_mistakes(write, name, content, options, message):
    with pytest.raises(ConfigError, match=message):
        CaptionedImages(write(name, content), **options)
