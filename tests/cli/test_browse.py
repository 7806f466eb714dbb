"""``imoe browse`` shows what a run's model gets."""

import html
import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

from imoe.builder import build_runner
from imoe.config import dump_config
from imoe.data.vision.pipeline import IMAGENET_MEAN, IMAGENET_STD
from imoe.report.samples import Gallery
from imoe.report.templates import fill
from tests.models.uni_perceiver.tiny import model_section
from tests.released.make import LM, TEMPLATE
from tests.report.runs import ParsedPage
from tests.toys import toy_config

MARKUP = '</div><script>alert("1")</script>'


@pytest.fixture
def browse(imoe, tmp_path):
    def browse(config, *options, status=0):
        (tmp_path / 'config.py').write_text(dump_config(config))
        printed = imoe(
            'browse', tmp_path / 'config.py', '-o', tmp_path / 'page.html', *options, status=status
        )
        return printed if status else ParsedPage(tmp_path.joinpath('page.html').read_text('utf-8'))

    return browse


def page_of(batch, rows=2, dataset=()):
    gallery = Gallery('data', dataset, in_order=False)
    gallery.add(batch, rows, rows)
    return ParsedPage(fill('samples.html', title='', seed=0, galleries=[gallery]))


def stripes(**options):
    crop = [dict(type='RandomResizedCrop', size=8), dict(type='RandomFlip')]
    return dict(type='Stripes', split='val', transforms=crop, fraction=0.05, **options)


@pytest.mark.parametrize('has_tasks', [False, True])
def test_the_pictures_are_the_batches_of_the_run(browse, tmp_path, has_tasks):
    part = dict(dataset=stripes(mixup=dict(alpha=8.0)), batch_size=2)
    data = (
        dict(tasks=dict(a=part, b=part), global_micro_batches=3)
        if has_tasks
        else part | dict(global_batch_size=6)
    )
    kinds = {name: dict(type='Classification') for name in 'ab'[: 1 + has_tasks]}
    config = toy_config(
        tmp_path / 'run', model=model_section(tasks=kinds), train_data=data, val_data=None, seed=5
    )
    page = browse(config, '--count', 7, *['--task', 'b'] * has_tasks)
    assert not (tmp_path / 'run').exists()

    runner = build_runner(config)
    with runner.resources:
        updates = list(runner.loader.updates(0, 6))
    batches = [batch.data for update in updates for batch in update.micro_batches if batch.task != 'a']
    pixels = torch.cat([batch['pixels'] for batch in batches])[:7].permute(0, 2, 3, 1).numpy()
    assert (
        np.abs(np.stack(page.images('An image')) - 255 * (pixels * IMAGENET_STD + IMAGENET_MEAN)).max() < 0.51
    )
    names = runner.loader.datasets['b' if has_tasks else None].class_names
    labels = re.findall('<figcaption><b>(.*?)</b>', page.source)
    for label, weights in zip(labels, torch.cat([batch['labels'] for batch in batches])[:7], strict=True):
        parts = [
            name if w > 0.999 else f'{w:.0%} {name}'
            for name, w in zip(names, weights.tolist(), strict=True)
            if w
        ]
        assert sorted(label.split(' + ')) == sorted(parts)
    assert any('+' in label for label in labels)


def test_conversations_of_a_model_too_large_to_build(browse, tmp_path):
    turns = [dict(prompt=f'Say {word}', completion=word) for word in (MARKUP, 'b\x00', 'c')]
    (tmp_path / 'chat.jsonl').write_text(''.join(json.dumps(turn) + '\n' for turn in turns))
    dataset = dict(
        type='ChatText',
        files=str(tmp_path / 'chat.jsonl'),
        seq_len=256,
        tokenizer='bytes',
        chat_template=TEMPLATE,
    )
    model = LM | dict(hidden_size=2**18, ffn_hidden_size=2**20)
    page = browse(dict(model=model, val_data=dict(dataset=dataset, batch_size=2)))
    marked = [html.unescape(text) for text in re.findall('<mark>(.*?)</mark>', page.source)]
    assert sorted(marked) == [f'{MARKUP};', 'Marked', 'b\\x00;', 'c;']
    assert '3 documents' in page.text and page.source.count('<hr>') == 2 and 'script' not in dict(page.tags)


def test_validation_samples_name_their_files(browse, tmp_path):
    for name in 'cat/a.png', 'dog/b.png':
        (tmp_path / 'data' / name).parent.mkdir(parents=True)
        Image.new('RGB', (8, 8), (200, 30, 10)).save(tmp_path / 'data' / name)
    dataset = dict(type='LabelledImages', files=str(tmp_path / 'data'))
    page = browse(toy_config(tmp_path, val_data__dataset=dataset), '--data', 'val')
    assert 'dog|#1|b.png' in page.text and 'train_data' not in page.text
    assert f'title="{tmp_path}/data/dog/b.png"' in page.source
    assert [image.getpixel((0, 0)) for image in page.images('An image')] == [(200, 30, 10)] * 2


def test_a_pair_of_sentences_keeps_its_separators(browse, tmp_path):
    (tmp_path / 'a.tsv').write_text('a\tb\tlabel\nOne.\tTwo.\tyes\nI\tII\tno\n')
    dataset = dict(type='LabelledText', files=str(tmp_path / 'a.tsv'), text_key=['a', 'b'])
    page = browse(toy_config(tmp_path, val_data__dataset=dataset), '--data', 'val')
    assert 'no|7 tokens, 5 of padding · #1|<256>I<258><258>II<258>' in page.text


def test_mistakes(browse, tmp_path):
    for message, options in {
        'has no test_data': ('--data', 'test'),
        "no task 'a'": ('--task', 'a'),
        '--count: found 0': ('--count', 0),
        'ending in .html': ('-o', tmp_path / 'config.py'),
    }.items():
        assert message in browse(toy_config(tmp_path), *options, status=2)


RGB = torch.randint(256, (2, 3, 6, 5), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
RGB[0, :, 0, 0], RGB[0, :, 0, 1] = 0, 255
LABELS = torch.tensor([1, 0])


class DataSample:
    def __init__(self, label):
        self.to_dict = lambda: dict(gt_label=label[None], img_path=MARKUP)


class Named(list):
    class_names = ('cat', MARKUP)


@pytest.mark.parametrize(
    'batch',
    [
        [RGB, LABELS],
        dict(image=RGB / 255, target=LABELS),
        dict(image=RGB.permute(0, 2, 3, 1).float().numpy(), label=LABELS.numpy()),
        dict(x=(RGB / 255 - 0.4) / torch.tensor([0.2, 0.3, 0.4])[:, None, None], y=LABELS),
        dict(inputs=RGB.flip(1), data_samples=LABELS),
        dict(inputs=list(RGB.flip(1)), data_samples=list(map(DataSample, LABELS))),
        [dict(image=image, labels=int(label)) for image, label in zip(RGB, LABELS, strict=True)],
    ],
)
def test_the_images_of_users(batch):
    page = page_of(batch, dataset=Named())
    assert np.array_equal(np.stack(page.images('An image')), RGB.permute(0, 2, 3, 1))
    assert f'{MARKUP}|#0' in page.text and 'cat|#1' in page.text and 'script' not in dict(page.tags)


def test_clips_and_views():
    clips = torch.arange(40, dtype=torch.uint8).view(2, 20, 1, 1, 1).expand(2, 20, 3, 4, 4)
    for pixels in clips, clips.transpose(1, 2), clips.movedim(2, -1), clips[:, None]:
        page = page_of(dict(inputs=pixels))
        shades = [frame.getpixel((0, 0))[0] for frame in page.images('A frame')]
        assert shades == sorted(set(shades)) and shades[15:17] == [19, 20] and '16 of 20 frames' in page.text
    assert page_of(clips[:, :6].unflatten(1, (3, 2))).source.count('class="strip') == 6


def test_tokens_without_a_tokenizer_and_other_values():
    ids = torch.tensor([[0, 5, 6, 7]])
    batch = dict(
        input_ids=ids, attention_mask=ids > 0, loss_mask=ids > 5, points=torch.ones(1, 50), note=[None]
    )
    page = page_of(batch, rows=1)
    assert '<span>5 </span><mark>6 7 </mark>' in page.source
    assert '3 tokens, 2 with a label, 1 of padding' in page.text and 'points|float32 [50]: 1, 1,' in page.text
    assert 'nothing has an entry for each sample' in page_of(object()).text
