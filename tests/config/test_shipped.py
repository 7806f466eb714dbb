"""Shipped configs by name, as an argument and in ``_base_``."""

from pathlib import Path

import pytest

from imoe.config import load_config
from imoe.errors import UserError

CONFIGS = Path(__file__).parents[2] / 'configs'
QUICKSTART = load_config(CONFIGS / 'moe_lm/quickstart.py').to_dict()


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize('form', ['{}', '{}.py', 'imoe::{}', 'imoe::{}.py'])
def test_a_name_gives_the_file_and_a_work_dir(form):
    config = load_config(form.format('moe_lm/quickstart'))
    assert config.to_dict() == QUICKSTART | {'work_dir': 'work_dirs/moe_lm_quickstart'}


def test_work_dirs_differ_by_name_and_leave_a_path_or_a_choice_alone():
    names = [f'{path.parent.name}/quickstart' for path in CONFIGS.glob('*/quickstart.py')]
    assert len({load_config(name).work_dir for name in names}) == len(names) == 4
    assert 'work_dir' not in QUICKSTART
    assert load_config('mae/quickstart', {'work_dir': 'mine'}).work_dir == 'mine'


def test_a_file_of_the_users_wins_unless_the_prefix_is_given(write):
    write('moe_lm/quickstart.py', 'total_iters = 3')
    assert load_config('moe_lm/quickstart').total_iters == 3
    assert load_config('moe_lm/quickstart.py').to_dict() == {'total_iters': 3}
    assert load_config('imoe::moe_lm/quickstart.py').total_iters == QUICKSTART['total_iters']


@pytest.mark.parametrize(
    'base',
    ["'imoe::moe_lm/quickstart.py'", "'imoe::moe_lm/quickstart'", "['imoe::moe_lm/quickstart.py', 'b.py']"],
)
def test_inheriting_by_name(write, base):
    write('deep/b.py')
    lines = (
        'total_iters = 2 * _base_.total_iters',
        'extra = dict(moe={{_base_.model.moe}}, lr=_base_.optimizer)',
    )
    assert load_config(write('deep/a.py', f'_base_ = {base}', *lines)).to_dict() == QUICKSTART | {
        'total_iters': 2 * QUICKSTART['total_iters'],
        'extra': {'moe': QUICKSTART['model']['moe'], 'lr': QUICKSTART['optimizer']},
    }


@pytest.mark.parametrize(
    ('name', 'message'),
    [
        ('moe_lm/quikstart', r"Did you mean 'moe_lm/quickstart'\?"),
        ('imoe::moelm/quickstart.py', r"no such shipped config. Did you mean 'moe_lm/quickstart'\?"),
        ('configs/mae/vit_base.py', r"Did you mean 'mae/vit_base'\?"),
        ('quickstart', "'mae/quickstart' or 'moe_lm/quickstart'"),
        ('imoe::../setup.py', 'no such shipped config'),
        ('imoe::', '`imoe configs` lists'),
        ('zzz', '`imoe configs` lists'),
    ],
)
def test_a_wrong_name_gets_the_nearest(name, message):
    with pytest.raises(UserError, match=message):
        load_config(name)


@pytest.mark.parametrize('base', ['imoe::moe_lm/quikstart.py', 'moe_lm/quickstart.py'])
def test_a_wrong_base_gets_the_nearest_with_its_prefix(write, base):
    with pytest.raises(UserError, match=r"_base_ of .*a.py.*Did you mean 'imoe::moe_lm/quickstart.py'"):
        load_config(write('a.py', f'_base_ = {base!r}'))


def test_a_near_file_of_the_users_is_offered_first(write):
    write('quickstart.py')
    with pytest.raises(UserError, match=r"Did you mean 'quickstart.py'\?"):
        load_config('quikstart.py')
