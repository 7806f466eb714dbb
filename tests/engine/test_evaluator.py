import math

from imoe.builder import evaluate_checkpoint
from imoe.registry import DATASETS
from tests.parallel.runs import RaggedText, lm_config, train_all
from tests.toys import checkpoints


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
