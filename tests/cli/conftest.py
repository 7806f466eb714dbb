import json
from pathlib import Path

import pytest

from imoe.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def imoe(capsys):
    """Runs a command in this process, checks its exit status, and returns what it printed."""

    def imoe(*arguments, status=0):
        capsys.readouterr()
        found = main([*map(str, arguments)])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return imoe


@pytest.fixture(scope='session')
def quickstart():
    return ROOT / 'configs/moe_lm/quickstart.py'


@pytest.fixture(scope='session')
def tiny(tmp_path_factory):
    """The options that shrink the quickstart and give it other text."""
    folder = tmp_path_factory.mktemp('text')
    (folder / 'train.txt').write_text(''.join(f'{n} and {n} make {2 * n}.\n' for n in range(500)))
    (folder / 'val.txt').write_text(''.join(f'{n} and {n} make {2 * n}.\n' for n in range(500, 550)))
    return [
        '--cfg-options',
        *(f'{split}_data.dataset.files={folder / split}.txt' for split in ('train', 'val')),
        'model=dict(hidden_size=16, ffn_hidden_size=16, num_layers=1)',
        'train_data.batch_size=2',
        'total_iters=6',
        'eval_iter_period=3',
        'log_config=dict(period=2, tensorboard=False)',
    ]


@pytest.fixture(scope='session')
def trained(tmp_path_factory, quickstart, tiny):
    """The work directory of a short run that kept an average of the weights. Tests do not change it."""
    work_dir = tmp_path_factory.mktemp('trained')
    ema = 'custom_hooks=[dict(type=EMAHook, decay=0.9, evaluate=False)]'
    assert main(['train', str(quickstart), '--work-dir', str(work_dir), *tiny, ema]) == 0
    return work_dir


@pytest.fixture(scope='session')
def last_validation():
    def last_validation(work_dir):
        records = map(json.loads, (work_dir / 'metrics.jsonl').read_text().splitlines())
        return [record['loss'] for record in records if record['mode'] == 'val'][-1]

    return last_validation
