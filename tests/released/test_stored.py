"""Files that earlier releases wrote still open, and their runs go on as they did then. See make.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from imoe.builder import build_runner, load_model
from imoe.data import PackedText, TextBlocks
from imoe.report.confusion import confusions_of
from tests.released.make import CASES, STORED, logits, losses


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / 'stored'))


def read(name):
    return json.loads(Path(name, 'run.json').read_text())


@pytest.mark.parametrize('name', CASES)
def test_a_checkpoint_resumes(name, caplog):
    run = read(name)
    build_runner(run['config'], f'{name}/checkpoint').train()
    assert losses('run') == pytest.approx(run['losses'][3:], rel=1e-4)
    assert not any(
        words in caplog.text for words in ('since the checkpoint', 'afresh', 'not among the hooks')
    )


@pytest.mark.parametrize('name', CASES)
def test_a_config_gives_the_same_run(name):
    run = read(name)
    if torch.__version__.partition('+')[0] != run['torch']:
        pytest.skip('another torch may draw other first weights')
    build_runner(run['config']).train()
    assert losses('run') == pytest.approx(run['losses'], rel=1e-4)


def test_a_folded_export_predicts_the_same():
    found = logits(load_model('uni_perceiver/folded.safetensors'))
    assert found == pytest.approx(read('uni_perceiver')['logits'], abs=1e-4)


def test_a_token_cache_is_read_and_not_made_again(monkeypatch):
    def files():
        return {path: path.stat().st_mtime_ns for path in Path('cache/text').iterdir()}

    fresh = [PackedText('first.txt', 16), TextBlocks('first.txt', 16)]
    monkeypatch.setenv('IMOE_CACHE_DIR', str(Path('cache').resolve()))
    before = files()
    for stored, made in zip([PackedText('first.txt', 16), TextBlocks('first.txt', 16)], fresh, strict=True):
        assert stored.fingerprint == made.fingerprint and len(stored) == len(made) > 1
        torch.testing.assert_close(stored[1]['input_ids'], made[1]['input_ids'])
    assert files() == before


def test_a_confusion_matrix_is_read():
    (confusion,) = confusions_of(Path('own_model/logs'))
    assert (confusion.iter, confusion.samples) == (8, 20)
    assert confusion.columns == ['vertical', 'rising', 'horizontal', 'falling']


def test_a_resume_cuts_back_the_media_and_restores_its_confusion_matrix():
    shutil.copytree('own_model/logs', 'run')
    media = Path('run/media.jsonl').read_text().splitlines()
    runner = build_runner(read('own_model')['config'], 'own_model/checkpoint')
    runner.stop()
    runner.train()
    assert Path('run/media.jsonl').read_text().splitlines() == media[:4]
    assert [path.name for path in Path('run/pictures').rglob('*.png')] == ['iter_2.png']
    assert json.loads(Path('run/confusion.json').read_text())['iter'] == 3
