"""``imoe predict`` on a model with several tasks, and on one that has learned real pairs by heart."""

import json
import os
import sys
import tarfile

import cv2
import numpy as np
import pytest

from imoe.builder import load_model
from imoe.cli import main
from imoe.data.vision import Stripes
from imoe.registry import TASKS
from tests.models.uni_perceiver.tiny import RECIPES
from tests.toys import records

TEXTS = ['one', 'two, three', 'four']


@pytest.fixture(scope='module')
def generalist(tmp_path_factory):
    folder = tmp_path_factory.mktemp('generalist')
    cv2.imwrite(
        str(folder / 'a.png'), np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    )
    options = ['total_iters=2', 'lr_config=None', 'val_data=None', 'train_data.tasks.words=None']
    arguments = [RECIPES / 'multi_task.py', '--work-dir', folder / 'run', '--cfg-options', *options]
    assert main(['train', *map(str, arguments)]) == 0
    return folder / 'run', folder / 'a.png'


def test_each_task_answers_as_it_does_in_python(imoe, generalist, tmp_path):
    def predict(*options, model=generalist[0]):
        return json.loads(imoe('predict', model, generalist[1], '--json', *options))

    model, pixels = load_model(generalist[0]), Stripes('val').prepare(generalist[1])[None]
    assert predict('--task', 'captions')['caption'] == model.caption(pixels)[0]
    assert len(predict('--task', 'labels')['classes']) == 4
    assert set(predict('--classes', 'a', 'b')['classes']) == {'a', 'b'}

    (tmp_path / 'texts.txt').write_text('\r\n'.join(['', *TEXTS, '']), encoding='utf-8-sig')
    export = 'export', generalist[0], tmp_path / 'dense.safetensors', '--fold'
    assert '--task: labels, captions' in imoe(*export, status=2)
    imoe(*export, '--task', 'search')
    expected = dict(zip(TEXTS, model.rank(pixels, TEXTS)[0].softmax(0).tolist(), strict=True))
    for found in (
        predict('--texts', *TEXTS),
        predict('--texts-file', tmp_path / 'texts.txt', model=tmp_path / 'dense.safetensors'),
    ):
        assert dict(zip(found['texts'], found['probabilities'], strict=True)) == pytest.approx(
            expected, abs=1e-5
        )


def test_import_brings_a_task_that_was_given_as_a_class(imoe, generalist, tmp_path, monkeypatch):
    def forget():
        del TASKS.module_dict['ImportedTask'], sys.modules['imported_task']

    monkeypatch.setattr(sys, 'path', list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'imported_task.py').write_text(
        'from imoe.models.uni_perceiver import Classification\nfrom imoe.registry import TASKS\n'
        '@TASKS.register_module()\nclass ImportedTask(Classification): pass\n'
    )
    (tmp_path / 'own.py').write_text(
        "_base_ = 'imoe::uni_perceiver/multi_task.py'\n"
        'from imported_task import ImportedTask\nfrom imoe.data import Stripes\n'
        'model = dict(tasks=dict(labels=dict(type=ImportedTask)))\n'
        'train_data = dict(tasks=dict(labels=dict(dataset=dict(type=Stripes)), words=None))\n'
        'total_iters, lr_config, val_data = 1, None, None\n'
    )
    imoe('train', 'own.py', '--work-dir', 'run')
    forget()
    predict = generalist[1], '--task', 'labels', '--json'
    fold = 'export', 'run', 'dense.safetensors', '--fold', '--task', 'labels'
    assert '--import MODULE' in imoe('predict', 'run', *predict, status=2)
    assert '--import MODULE' in imoe(*fold, status=2)
    imoe(*fold, '--import', 'imported_task')
    answers = []
    for model in 'run', 'dense.safetensors':
        forget()
        answers.append(json.loads(imoe('predict', model, *predict, '--import', 'imported_task')))
    forget()
    assert answers[1]['probabilities'] == pytest.approx(answers[0]['probabilities'], abs=1e-5)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ((), '--task: labels (Classification), captions (Captioning)'),
        (('--task', 'caption'), "Did you mean 'captions'"),
        (('--task', 'search'), 'needs --texts'),
        (('--task', 'captions', '--top-k', 2), '--top-k'),
        (('--task', 'captions', '--texts', 'a', 'b'), 'for --texts'),
        (('--texts', 'a'), "only the text 'a'"),
        (('--texts-file', os.devnull), 'no texts'),
    ],
)
def test_mistakes(imoe, generalist, options, message):
    assert message in imoe('predict', *generalist, *options, status=2)


@pytest.mark.slow
def test_a_small_model_fits_32_real_pairs(imoe, shared, tmp_path):
    (shard,) = (shared / 'data' / 'cc12m').glob('*.tar')
    pairs = dict(type='CaptionedImages', files=str(shard), transforms=[dict(type='Resize', size=(32, 32))])
    both = dict(dataset=pairs, batch_size=32)
    (tmp_path / 'config.py').write_text(f"""
_base_ = {str(RECIPES / 'multi_task.py')!r}
model = dict(patch_size=16, tasks=dict(captions=dict(max_length=24), search=dict(max_length=24)))
train_data = dict(_delete_=True, tasks=dict(captions={both}, search={both}), sampling='round_robin')
val_data = dict(_delete_=True, tasks=dict(search=dict({both}, metrics=[dict(type='Recall')])))
total_iters = 300
optimizer = dict(lr=4e-3)
""")
    imoe('train', tmp_path / 'config.py', '--work-dir', tmp_path / 'run')
    (scores,) = records(tmp_path / 'run', 'val')
    assert min(scores['search/i2t_r1'], scores['search/t2i_r1']) >= 0.9

    with tarfile.open(shard) as archive:
        archive.extractall(tmp_path / 'pairs', filter='data')
    files = sorted((tmp_path / 'pairs').rglob('*.jpg'))
    printed = imoe('predict', tmp_path / 'run', *files, '--task', 'captions', '--json')
    written = [json.loads(line)['caption'][:20] for line in printed.splitlines()]
    true = [file.with_suffix('.txt').read_text('utf-8').strip()[:20] for file in files]
    right = sum(a == b for a, b in zip(written, true, strict=True))
    assert len(files) == 32 and right > 16
