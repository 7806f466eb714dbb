"""When a run evaluates, which metric it follows by itself, and resuming as the config asks."""

import pytest

from imoe.errors import ConfigError
from tests.toys import checkpoints, records, train


@pytest.mark.parametrize(
    ('changes', 'expected'),
    [
        (dict(total_epochs=5, eval_epoch_period=2), [12, 24, 30]),
        (dict(total_epochs=4, eval_begin=3), [18, 24]),
        (dict(eval_iter_period=3, eval_begin=6), [6, 9, 12]),
    ],
)
def test_evaluation_follows_its_periods(tmp_path, changes, expected):
    train(tmp_path, **changes)
    assert [record['iter'] for record in records(tmp_path, 'val')] == expected


@pytest.mark.parametrize('changes', [dict(eval_epoch_period=2), dict(eval_begin=2, val_data=None)])
def test_a_period_without_effect_is_refused(tmp_path, changes):
    with pytest.raises(ConfigError, match=f'{next(iter(changes))}: has no effect'):
        train(tmp_path, **changes)


def test_auto_follows_the_first_metric_that_is_no_loss(tmp_path, caplog):
    caplog.set_level('INFO', 'imoe')
    options = dict(total_iters=2, checkpoint_config__best_metric='auto')
    train(tmp_path / 'a', **options, val_data__metrics=[dict(type='Accuracy')])
    assert 'follows the maximum of accuracy' in caplog.text
    assert 'best' in checkpoints(tmp_path / 'a')
    train(tmp_path / 'b', **options)
    assert 'follows the minimum of loss' in caplog.text


def test_resume_from_true_starts_afresh_and_then_continues(tmp_path):
    train(tmp_path, total_iters=2, resume_from=True)
    train(tmp_path, total_iters=3, resume_from=True)
    assert [record['iter'] for record in records(tmp_path, 'train')] == [1, 2, 3]
    assert {'iter_2', 'iter_3'} <= checkpoints(tmp_path)
