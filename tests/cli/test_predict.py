"""``imoe predict`` and ``imoe export --fold``, after the run's data and tokenizer are gone."""

import json
import shutil

import cv2
import numpy as np
import pytest

from imoe.cli import main
from imoe.data import load_tokenizer
from tests.models.uni_perceiver.tiny import RECIPES

COLOURS = dict(blue=(255, 0, 0), green=(0, 255, 0), red=(0, 0, 255))


@pytest.fixture(scope='module')
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp('predict')
    for name, colour in COLOURS.items():
        (folder / 'data' / name).mkdir(parents=True)
        cv2.imwrite(str(folder / 'data' / name / 'a.png'), np.full((40, 50, 3), colour, np.uint8))
        cv2.imwrite(str(folder / f'{name}.jpg'), np.full((70, 30, 3), colour, np.uint8))
    load_tokenizer('bytes').save(folder / 'tokenizer')
    data = dict(
        type='LabelledImages', files=str(folder / 'data'), transforms=[dict(type='Resize', size=(32, 32))]
    )
    (folder / 'config.py').write_text(
        f'_base_ = {str(RECIPES / "quickstart.py")!r}\n'
        f'model = dict(tokenizer={str(folder / "tokenizer")!r}, hidden_size=16, num_layers=1)\n'
        f'train_data = dict(dataset=dict(_delete_=True, **{data}), batch_size=3)\n'
        f'val_data = dict(dataset=dict(_delete_=True, **{data}))\n'
        'total_iters = 40\nlr_config = dict(num_warmup_steps=0)\nlog_config = dict(tensorboard=False)\n'
        'optimizer = dict(lr=5e-3)\n'
    )
    assert main(['train', str(folder / 'config.py'), '--work-dir', str(folder / 'run')]) == 0
    for name in ('data', 'tokenizer'):
        shutil.rmtree(folder / name)
    return folder


@pytest.fixture
def predict(imoe, run):
    def predict(*options, model='run'):
        printed = imoe('predict', run / model, *(run / f'{name}.jpg' for name in COLOURS), '--json', *options)
        return [json.loads(line) for line in printed.splitlines()]

    return predict


def test_files_get_their_trained_classes(imoe, predict, run):
    assert [line['classes'][0] for line in predict()] == list(COLOURS)
    file, first = imoe('predict', run / 'run', run / 'red.jpg', '--top-k', 1).splitlines()
    assert file == str(run / 'red.jpg') and first.endswith('%  red')


def test_new_class_names(predict, tmp_path):
    (tmp_path / 'names.txt').write_text('red\nblue\n')
    given = predict('--classes', 'red', 'blue')
    assert given == predict('--classes-file', tmp_path / 'names.txt')
    assert given == predict('--classes', 'red', '--classes', 'blue')
    assert (given[0]['classes'], given[2]['classes']) == (['blue', 'red'], ['red', 'blue'])


@pytest.mark.parametrize('options', [(), ('--classes', 'sky', 'grass')])
def test_a_folded_export_predicts_the_same(imoe, predict, run, options):
    imoe('export', run / 'run', run / 'dense.safetensors', '--fold')
    for found, expected in zip(predict(*options, model='dense.safetensors'), predict(*options), strict=True):
        assert found['classes'] == expected['classes']
        assert found['probabilities'] == pytest.approx(expected['probabilities'], abs=1e-5)


def test_a_damaged_file_does_not_stop_the_others(run, tmp_path, capsys):
    (tmp_path / 'bad.jpg').write_text('no picture')
    assert main(['predict', str(run / 'run'), str(tmp_path / 'bad.jpg'), str(run / 'red.jpg')]) == 2
    printed = capsys.readouterr()
    assert 'bad.jpg' in printed.err and 'red.jpg' in printed.out


def test_mistakes(imoe, run, trained, tmp_path):
    model, file = run / 'run', run / 'red.jpg'
    imoe('export', model, tmp_path / 'plain.safetensors')
    for message, arguments in {
        'no file': ('predict', model, tmp_path / 'missing.jpg'),
        '--top-k': ('predict', model, file, '--top-k', 0),
        '--classes': ('predict', model, file, '--classes', ' '),
        "only the class 'red,blue'": ('predict', model, file, '--classes', 'red,blue'),
        'not UTF-8': ('predict', model, file, '--classes', 'gr\udcfcn', 'red'),
        '--device': ('predict', model, file, '--device', 'abacus'),
        'only weights': ('predict', tmp_path / 'plain.safetensors', file),
        'neither a checkpoint': ('predict', file, file),
        'labels no images': ('predict', trained, file),
        'not a UniPerceiver': ('export', trained, tmp_path / 'dense.safetensors', '--fold'),
        'ending in .safetensors': ('export', model, tmp_path / 'folder', '--fold'),
    }.items():
        assert message in imoe(*arguments, status=2)


def test_classes_that_are_only_numbers_get_a_warning(run, capsys):
    for names, warned in ((['0', '1'], True), (['0', 'red'], False)):
        assert main(['predict', str(run / 'run'), str(run / 'red.jpg'), '--classes', *names]) == 0
        assert ('only numbers' in capsys.readouterr().err) == warned
