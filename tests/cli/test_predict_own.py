"""``imoe predict`` on folders, and on models that only return logits."""

import json
import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from imoe import Predictor
from imoe.data import LabelledImages
from imoe.errors import UserError
from imoe.models import ModelOutput
from imoe.registry import MODELS
from tests.toys import train

COLOURS = ['blue', 'lime', 'red']
TRANSFORMS = [dict(type='CenterCrop', size=4)]


@MODELS.register_module()
class MeanColour(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)

    def logits(self, pixels):
        return self.head(pixels.mean((2, 3)))

    def forward(self, pixels, labels):
        return dict(loss=F.cross_entropy(self.logits(pixels), labels), logits=self.logits(pixels))


@pytest.fixture(scope='module')
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp('own')
    for name in COLOURS:
        (folder / 'data' / name).mkdir(parents=True)
        Image.new('RGB', (8, 8), name).save(folder / 'data' / name / 'a.png')
    data = dict(type='LabelledImages', files=str(folder / 'data'), transforms=TRANSFORMS)
    train(folder / 'run', model__type='MeanColour', train_data__dataset=data, val_data__dataset=data)
    shutil.rmtree(folder / 'data')
    return folder / 'run'


@pytest.fixture
def photos(tmp_path):
    for name in 'b/red.PNG', 'b/deep/blue.jpg', 'a lime.png', '.cache/red.png', '__MACOSX/red.png':
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new('RGB', (9, 7), next(c for c in COLOURS if c in name)).save(tmp_path / name)
    for name in 'notes.txt', 'Thumbs.db', 'b/._red.png', 'b/clip.mp4':
        (tmp_path / name).write_text('other')
    (tmp_path / 'b/loop').symlink_to(tmp_path)
    return tmp_path


def test_a_folder(imoe, run, photos, caplog):
    lines = [json.loads(line) for line in imoe('predict', run, photos, '--json').splitlines()]
    assert [os.path.relpath(line['file'], photos) for line in lines] == [
        'a lime.png',
        'b/deep/blue.jpg',
        'b/red.PNG',
    ]
    assert [line['classes'][0] for line in lines] == ['lime', 'blue', 'red']
    assert 'Passed over 1 file(s)' in caplog.text and 'clip.mp4' in caplog.text
    predictor = Predictor(run)
    assert predictor.predict(photos) == lines
    pixels = LabelledImages(None, transforms=TRANSFORMS).prepare(lines[0]['file'])
    expected = predictor.model.logits(pixels[None])[0].softmax(0).sort(descending=True).values
    assert lines[0]['probabilities'] == pytest.approx(expected.tolist())


def test_bad_files_lose_no_others(imoe, run, photos):
    (photos / '0.jpg').write_text('no picture')
    (photos / '1.png').symlink_to(photos / 'gone')
    Image.new('RGB', (2, 2)).save(photos / '2.png')
    (photos / '3').mkdir()
    (photos / '3/self').symlink_to('self')
    answers = Predictor(run).predict(photos)
    assert all(answer['file'] in answer['error'] for answer in answers[:4])
    assert [answer['classes'][0] for answer in answers[4:]] == ['lime', 'blue', 'red']
    assert '0.jpg' in imoe('predict', run, photos, status=2)


class Bare(MeanColour):
    def forward(self, x):
        return self.logits(x)


class Output(MeanColour):
    def forward(self, labels=None, pixels=None):
        return ModelOutput({}, predictions=self.logits(pixels))


class Keywords(MeanColour):
    def forward(self, **batch):
        return self.logits(batch['pixels']), 'more'


class OwnMethod(MeanColour):
    classify_pixels = MeanColour.logits

    def forward(self, pixels, boxes, masks):
        raise NotImplementedError


@pytest.mark.parametrize('kind', [Bare, Output, Keywords, OwnMethod])
def test_other_forms_of_forward(run, kind):
    pixels = torch.arange(48.0).view(3, 4, 4) / 48
    assert Predictor(run, model=kind()).predict(pixels) == Predictor(run).predict(pixels)


def test_other_names_and_mistakes(imoe, run, photos):
    file = photos / 'b/red.PNG'
    assert imoe('predict', run, file, '--top-k', 1, '--classes', 'B', 'G', 'R').endswith('%  R\n')
    (photos / 'empty').mkdir()
    for message, arguments in {
        '--classes: found 2 names': (file, '--classes', 'B', 'G'),
        'ranks no --texts': (file, '--texts', 'B', 'G'),
        '--task: has no effect': (file, '--task', 'colours'),
        'holds no file that ends in .bmp': (photos / 'empty',),
    }.items():
        assert message in imoe('predict', run, *arguments, status=2)
    model = MeanColour()
    model.forward = lambda pixels, labels: pixels.sum()
    with pytest.raises(UserError, match='gave no logits'):
        Predictor(run, model=model).predict(photos)
    model.forward = lambda pixels, boxes, masks: None
    with pytest.raises(UserError, match='needs boxes, masks'):
        Predictor(run, model=model).predict(file)
