import math

import pytest

from imoe.builder import evaluate_checkpoint
from imoe.engine.evaluator import Evaluator
from imoe.errors import UserError
from imoe.evaluation import Metric
from imoe.registry import DATASETS, METRICS
from tests.engine.probes import probe
from tests.engine.task_toys import tasks_config
from tests.parallel.runs import RaggedText, lm_config, train_all
from tests.toys import ToyData, checkpoints, records, toy_config, train


@DATASETS.register_module(force=True)
class Unlabelled(RaggedText):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | dict(labels=sample['labels'].fill_(-100))


def test_an_evaluation_that_scores_nothing_has_no_loss_and_is_never_best(tmp_path):
    config = lm_config(tmp_path, total_iters=1, val_data__dataset=dict(type='Unlabelled', size=2))
    train_all([config])
    assert checkpoints(tmp_path) == {'iter_1'}
    assert math.isnan(evaluate_checkpoint(config, tmp_path)['loss'])


@DATASETS.register_module()
class NarrowToyData(ToyData):
    def __getitem__(self, index):
        return super().__getitem__(index) | dict(inputs=self.inputs[index, 1:])


@METRICS.register_module()
class NeedsAllSamples(Metric):
    def collect(self, predictions, batch):
        return batch['labels'].tolist()

    def compute(self, results):
        return {'last': [label for labels in results for label in labels][9]}


@pytest.mark.parametrize(
    ('make', 'changes', 'error', 'message'),
    [
        (toy_config, dict(val_data__metrics=[dict(type='Recall')]), UserError, 'must have captions'),
        (toy_config, dict(val_data__metrics=[dict(type='F1', positive=7)]), UserError, 'positive=7'),
        (toy_config, dict(val_data__dataset__type='NarrowToyData'), RuntimeError, 'cannot be multiplied'),
        (tasks_config, dict(val_data__tasks__b__metrics=[dict(type='Recall')]), UserError, 'captions'),
    ],
)
def test_a_mistake_in_validation_shows_before_the_first_update(tmp_path, make, changes, error, message):
    started = []
    with pytest.raises(error, match=message):
        train_all([make(tmp_path, custom_hooks=[probe(before_train_iter=started.append)], **changes)])
    assert not started


def test_the_sanity_check_leaves_no_trace(tmp_path, monkeypatch):
    changes = dict(model__dropout=0.3, model__batch_norm=True, val_data__dataset__noise=0.1)
    train(tmp_path / 'tried', **changes)
    monkeypatch.setattr(Evaluator, 'sanity_check', lambda self, executor: None)
    train(tmp_path / 'untried', **changes)
    assert records(tmp_path / 'tried') == records(tmp_path / 'untried')


def test_a_metric_of_ones_own_may_need_more_than_the_sanity_check(tmp_path):
    assert 'last' in train(tmp_path, val_data__metrics=[dict(type='NeedsAllSamples')]).val_metrics
    assert 'NeedsAllSamples.compute failed in the sanity check' in (tmp_path / 'train.log').read_text()
