import math
import statistics

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from imoe.errors import UserError
from imoe.evaluation import F1, Matthews, Pearson, Spearman
from tests.toys import records, train


def score(metric, outputs, labels, batch_size=3):
    batches = zip(outputs.split(batch_size), torch.as_tensor(labels).split(batch_size), strict=True)
    (value,) = metric.compute([metric.collect({'logits': x}, {'labels': y}) for x, y in batches]).values()
    return value


def guessing(guesses, classes):
    return F.one_hot(torch.tensor(guesses), classes).float()


def test_two_classes_by_hand():
    # 3 true positives, 1 false positive, 2 false negatives, 4 true negatives, and 1 without a label.
    outputs, labels = guessing([1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 1], 2), [1, 1, 1, 0, 1, 1, 0, 0, 0, 0, -1]
    assert score(F1(), outputs, labels) == pytest.approx(6 / 9)
    assert score(F1(positive=0), outputs, labels) == pytest.approx(8 / 11)
    assert score(Matthews(), outputs, labels) == pytest.approx((3 * 4 - 1 * 2) / math.sqrt(4 * 5 * 5 * 6))


def test_f1_of_more_classes_is_the_mean_over_those_that_occur():
    assert score(F1(), guessing([0, 0, 1, 2], 5), [0, 1, 1, 1]) == pytest.approx((2 / 3 + 2 / 4 + 0) / 3)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=2))
def test_matthews_is_the_correlation_of_the_indicators(pairs):
    guesses, labels = map(list, zip(*pairs, strict=True))

    def covariance(xs, ys):
        return sum(statistics.covariance([x == c for x in xs], [y == c for y in ys]) for c in range(4))

    spread = math.sqrt(covariance(guesses, guesses) * covariance(labels, labels))
    expected = covariance(guesses, labels) / spread if spread else 0
    assert score(Matthews(), guessing(guesses, 4), labels) == pytest.approx(expected)


@given(st.lists(st.tuples(st.integers(-4, 4), st.integers(0, 20)), min_size=1))
def test_correlations_with_ties(pairs):
    xs, ys = ([value / 4 for value in column] for column in zip(*pairs, strict=True))

    def ranks(values):
        return [sum(v < value for v in values) + (values.count(value) + 1) / 2 for value in values]

    for metric, a, b in [(Pearson(), xs, ys), (Spearman(), ranks(xs), ranks(ys))]:
        expected = statistics.correlation(a, b) if len(set(a)) > 1 < len(set(b)) else 0
        assert score(metric, torch.tensor(xs)[:, None], ys) == pytest.approx(expected)


@pytest.mark.parametrize('metric', [Pearson(), Spearman()])
def test_nan_predictions_get_no_score(metric):
    assert math.isnan(score(metric, torch.tensor([1, 2, math.nan]), [1.0, 2.0, 3.0]))


@pytest.mark.parametrize(
    ('metric', 'outputs', 'labels', 'message'),
    [
        (F1(), torch.ones(2, 1), [0.5, 1.0], 'F1: expected one class'),
        (F1(positive=2), torch.ones(2, 2), [0, 1], 'positive=2'),
        (Matthews(), torch.ones(2, 2), [0, 2], 'the label 2'),
        (Matthews('target'), torch.ones(2, 2), [0, 1], "label_key='target'"),
        (Pearson(), torch.ones(2, 2), [0, 1], 'one score for each label'),
    ],
)
def test_mistakes(metric, outputs, labels, message):
    with pytest.raises(UserError, match=message):
        score(metric, outputs, labels)


def test_in_a_run(tmp_path):
    runner = train(tmp_path, val_data__metrics=[dict(type='F1'), dict(type='Matthews')])
    data, line = runner.evaluator.loader.dataset, records(tmp_path, 'val')[-1]
    outputs = runner.model(data.inputs, data.labels)['logits']
    expected = [score(metric, outputs, data.labels, 99) for metric in (F1(), Matthews())]
    assert [line['f1'], line['matthews']] == pytest.approx(expected, abs=1e-5)
