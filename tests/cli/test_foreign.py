"""The commands on another project's YAML file."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from imoe import compat
from imoe.cli import main
from imoe.config import load_config

YAML = """
per_device_train_batch_size: 2
global_train_batch_size: ${get_global_batch_size:${per_device_train_batch_size}}
max_steps: 3
max_length: 8
lr: 1e-2
eval_frequency: 3
log_frequency: 1
seed: 0
model: {name_or_path: net, config_path: net/config.json, dtype: float32}
sched: {name: CosineAnnealing, warmup_ratio: 0.4, min_lr: 0.0, max_steps: '${max_steps}'}
dataset: {dataset_name: c4_mlperf, train_dataset_path: c4, eval_dataset_path: c4, streaming: false}
"""
SIZES = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, vocab_size=12, num_local_experts=2)
HEADS = dict(num_attention_heads=2, num_key_value_heads=2, num_experts_per_tok=1, max_position_embeddings=16)
OWN_FILES = ['--cfg-options', 'train_data.dataset.files=a.txt', 'val_data.dataset.files=a.txt']


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path('moe.yml').write_text(YAML)
    Path('a.txt').write_text(' '.join(str(n * n % 10) for n in range(200)))
    Path('net').mkdir()
    Path('net/config.json').write_text(json.dumps(dict(model_type='mixtral', **SIZES, **HEADS)))
    words = {word: n for n, word in enumerate([*'0123456789', '<s>', '</s>'])}
    tokenizer = Tokenizer(models.WordLevel(words, '0'))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save('net/tokenizer.json')


def test_the_yaml_and_its_conversion_train_alike(imoe, last_validation):
    printed = imoe('train', 'moe.yml', '--work-dir', 'one', '--seed', 5, '--set', 'lr=0.1', *OWN_FILES)
    assert 'one/translation.txt' in printed and 'Without effect' not in printed
    assert 'lr = 0.1' in Path('one/translation.txt').read_text()
    saved = load_config('one/config.py')
    assert (saved.seed, saved.optimizer.lr) == (5, 0.1)

    assert 'Mapped:' in imoe('convert-config', 'moe.yml', '--set', 'lr=0.1', 'seed=5', *OWN_FILES)
    imoe('train', 'moe.py', '--work-dir', 'two')
    assert Path('one/metrics.jsonl').read_text() == Path('two/metrics.jsonl').read_text()
    result = json.loads(imoe('test', 'moe.yml', 'one', *OWN_FILES).splitlines()[-1])
    assert result['loss'] == last_validation(Path('one'))


def test_a_conversion_loads_equal_and_is_not_overwritten(imoe):
    imoe('convert-config', 'moe.yml', '-o', 'new/a.py')
    assert load_config('new/a.py').to_dict() == compat.load_config('moe.yml').to_dict()
    assert '--force' in imoe('convert-config', 'moe.yml', '-o', 'new/a.py', '--set', 'lr=3', status=2)
    assert load_config('new/a.py').optimizer.lr == 0.01
    imoe('convert-config', 'moe.yml', '-o', 'new/a.py', '--set', 'lr=3', '--force')
    assert load_config('new/a.py').optimizer.lr == 3


def test_warnings_come_first_and_only_translation_txt_holds_the_mappings(imoe):
    sets = ['--set', 'sched.warmup_ratio=null', 'sched.warmup_steps=9']
    lines = imoe('train', 'moe.yml', '--dry-run', *sets).splitlines()
    assert lines[3] == 'Warnings:' and 'outlasts the run' in lines[4]
    assert not any(' -> ' in line for line in lines)
    imoe('train', 'moe.yml', '--work-dir', 'one', *sets, *OWN_FILES)
    kept = Path('one/translation.txt').read_text()
    assert kept.index('outlasts the run') < kept.index('-> optimizer.lr')


def test_a_dry_run_prints_the_report_and_the_assumptions(imoe):
    sets = ['model.config_path=null', 'model.name_or_path=mistralai/Mixtral-8x7B-v0.1']
    printed = imoe('train', 'moe.yml', '--dry-run', '--world-size', 4, '--set', *sets)
    report, plan = printed.split('\nmodel:  ')
    assert 'Differences from the original' in report and '\nassumed:' in plan
    assert 'batch:      8 = 2 x' in plan
    assert not Path('work_dirs').exists()


def test_a_plan_is_translated_for_the_fewest_processes_that_fit(imoe):
    printed = imoe('convert-config', 'moe.yml', '--set', 'tensor_parallelism=2')
    assert 'for 2 processes' in printed and 'global_train_batch_size = 4' in printed


def test_a_base_file_is_named_as_one(imoe):
    Path('moe.yml').write_text(YAML.partition('dataset: ')[0])
    assert 'If it is a base file' in imoe('train', 'moe.yml', status=2)


@pytest.mark.parametrize(
    ('command', 'message'),
    [
        ('train moe.yml --set max_step=2', "Did you mean 'max_steps'?"),
        ('train moe.yml --cfg-options max_steps=2', 'use --set'),
        ('train moe.yml --cfg-options sched=CosineAnnealing', 'use --set'),
        ('train moe.yml --set train_data.batch_size=2', 'which --cfg-options takes'),
        ('train moe.yml --work-dir run', 'see dataset.train_dataset_path'),
        ('train moe.yaml', "Did you mean 'moe.yml'?"),
        ('train a.py --set lr=1', '--set is for YAML files'),
        ('convert-config moe_lm/quickstart', 'needs no converting'),
        ('convert-config moe.yml -o moe.yml --force', 'ends in .py'),
        ('convert-config moe.yml -o a.txt/b.py', 'Cannot write a.txt/b.py'),
        ('convert-config moe.yml --cfg-options optimizer.rl=1', 'optimizer.rl'),
    ],
)
def test_mistakes(imoe, command, message):
    assert message in imoe(*command.split(), status=2)
    assert Path('moe.yml').read_text() == YAML and not Path('moe.py').exists()


@pytest.mark.slow
def test_overrides_without_an_option_are_pointed_to_one(capsys):
    with pytest.raises(SystemExit, match='2'):
        main(['train', 'moe.yml', 'sched=CosineAnnealing'])
    assert 'sched=CosineAnnealing. Overrides are KEY=VALUE, after --set' in capsys.readouterr().err


def test_a_launch_translates_for_its_processes(monkeypatch):
    monkeypatch.setenv('OMP_NUM_THREADS', '1')
    command = [sys.executable, '-m', 'imoe.cli', 'launch', 'train', '2', 'moe.yml', '--work-dir', 'run']
    result = subprocess.run([*command, *OWN_FILES], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count('translation.txt') == 1
    assert 'global_train_batch_size = 4' in Path('run/translation.txt').read_text()
