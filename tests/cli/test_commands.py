"""The commands, as a user runs them."""

import contextlib
import io
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from imoe.builder import load_model

ROOT = Path(__file__).parents[2]
RECIPES = sorted(path for path in (ROOT / 'configs').rglob('*.py') if '_base_' not in path.parts)


def printed_loss(output):
    return json.loads(output.splitlines()[-1])['loss']


@pytest.mark.parametrize('config', RECIPES, ids=lambda path: f'{path.parent.name}/{path.stem}')
def test_every_recipe_passes_a_dry_run_that_writes_nothing(imoe, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert 'parameters:' in imoe('train', config, '--dry-run')
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize('weights', ['', 'checkpoints', 'checkpoints/iter_6', 'checkpoints/best'])
def test_testing_repeats_the_last_validation_loss(imoe, quickstart, tiny, trained, last_validation, weights):
    assert printed_loss(imoe('test', quickstart, trained / weights, *tiny)) == last_validation(trained)


def test_testing_prefers_test_data(imoe, trained, last_validation):
    section = 'test_data=dict(batch_size=4, dataset=dict(type=PackedText, seq_len=64))'
    options = ['--cfg-options', section, f'test_data.dataset.files={ROOT / "Makefile"}']
    assert printed_loss(imoe('test', trained / 'config.py', trained, *options)) > last_validation(trained)


def test_testing_uses_the_average_where_training_did(
    imoe, quickstart, tiny, trained, last_validation, tmp_path
):
    imoe('train', quickstart, '--work-dir', tmp_path, *tiny, 'custom_hooks=[dict(type=EMAHook, decay=0.9)]')
    loss = printed_loss(imoe('test', tmp_path / 'config.py', tmp_path))
    assert loss == last_validation(tmp_path) != last_validation(trained)


@pytest.mark.slow
def test_wikitext_by_options_alone(imoe, quickstart, tiny, shared, last_validation, tmp_path):
    folder = shared / 'data/wikitext-2'
    options = [
        *tiny,
        f'train_data.dataset.files={folder}/test.txt',
        f'val_data.dataset.files={folder}/valid.txt',
    ]
    imoe('train', quickstart, '--work-dir', tmp_path, *options, 'eval_iter_period=None')
    command = [sys.executable, ROOT / 'tools/test.py', quickstart, tmp_path / 'checkpoints/iter_6', *options]
    assert printed_loss(subprocess.check_output(command, text=True)) == last_validation(tmp_path)


def test_the_saved_config_repeats_a_run_that_drew_its_seed(imoe, quickstart, tiny, tmp_path):
    first, second = tmp_path / 'first', tmp_path / 'second'
    imoe('train', quickstart, '--work-dir', first, *tiny, 'seed=None')
    imoe('train', first / 'config.py', '--work-dir', second)
    assert (first / 'metrics.jsonl').read_text() == (second / 'metrics.jsonl').read_text()


def test_a_pipe_gets_plain_lines(imoe, quickstart, tiny, tmp_path):
    output = imoe('train', quickstart, '--work-dir', tmp_path, *tiny)
    assert all(text in output for text in ('ops: ', 'train iter 6/6  loss', 'tokens/s', 'val iter 6/6'))
    assert '\x1b' not in output and '\r' not in output


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(quickstart, tiny, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, ROOT / 'tools/train.py', quickstart, '--work-dir', tmp_path, *tiny]
    environment = {**os.environ, 'TERM': 'xterm', 'COLUMNS': '100', 'PYTHONUTF8': '1'}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        output = b''
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    assert process.returncode == 0
    last_bar = output.decode().rpartition('━')[2].splitlines()[0]
    assert all(text in last_bar for text in ('6/6', 'loss', 'tokens/s', 'left'))
    assert '\x1b[?25h' in output.decode()  # The cursor is shown again.


def test_a_sample_follows_from_its_seed(imoe, trained):
    texts = [
        imoe('generate', trained, '--prompt', 'é and', '--max-new-tokens', 9, '--seed', n) for n in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]
    assert texts[0].startswith('é and')


def test_a_sample_can_go_to_an_ascii_terminal(imoe, trained):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), 'ascii', write_through=True)) as terminal:
        imoe('generate', trained, '--prompt', 'é and', '--max-new-tokens', 0)
    assert terminal.buffer.getvalue() == b'? and\n'


def test_transformers_continues_a_prompt_from_the_export_as_generate_does(imoe, trained, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    imoe('export', trained, tmp_path, '--max-shard-size', '20KB')
    assert len(list(tmp_path.glob('*.safetensors'))) > 1
    peer, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer('12 and', return_tensors='pt').input_ids
    torch.testing.assert_close(peer(ids).logits, load_model(trained).logits(ids))
    expected = tokenizer.decode(peer.generate(ids, max_new_tokens=9, do_sample=False)[0]) + '\n'
    for model in (trained, tmp_path):
        assert (
            imoe('generate', model, '--prompt', '12 and', '--max-new-tokens', 9, '--temperature', 0)
            == expected
        )


@pytest.mark.parametrize('name', ['weights.safetensors', 'folder'])
def test_an_export_tests_to_the_same_loss(imoe, trained, last_validation, tmp_path, name):
    imoe('export', trained, tmp_path / name)
    assert printed_loss(imoe('test', trained / 'config.py', tmp_path / name)) == last_validation(trained)


def test_the_average_can_be_exported(imoe, trained, tmp_path):
    imoe('export', trained, tmp_path / 'ema.safetensors', '--ema')
    exported = load_file(tmp_path / 'ema.safetensors')
    torch.testing.assert_close(exported, load_model(trained, ema=True).state_dict(), rtol=0, atol=0)
    assert not torch.equal(exported['embedding.weight'], load_model(trained).embedding.weight)


@pytest.mark.slow
def test_the_quickstart_learns(imoe, quickstart, last_validation, tmp_path):
    imoe('train', quickstart, '--work-dir', tmp_path)
    assert last_validation(tmp_path) < 1.8
