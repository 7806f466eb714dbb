import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from imoe.errors import UserError
from imoe.evaluation import Accuracy
from imoe.evaluation.unreadable import UnreadableCount


@given(st.integers(0, 100), st.integers(1, 6), st.integers(1, 9))
def test_accuracy_agrees_with_a_loop_however_the_batches_fall(seed, classes, batch_size):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randn(9, 2, classes, generator=generator)
    labels = torch.randint(-1, classes, (9, 2), generator=generator)
    rows = zip(scores.flatten(0, 1).tolist(), labels.flatten().tolist(), strict=True)
    places = [sum(score > row[label] for score in row) for row, label in rows if label >= 0]
    metric = Accuracy(top_k=(1, 3))
    batches = zip(scores.split(batch_size), labels.split(batch_size), strict=True)
    assert metric.compute([metric.collect({'logits': s}, {'labels': y}) for s, y in batches]) == {
        'accuracy': sum(place < 1 for place in places) / len(places),
        'accuracy_top3': sum(place < 3 for place in places) / len(places),
    }


def test_a_tuple_holds_its_labels_last():
    metric = Accuracy()
    assert metric.compute([metric.collect(torch.eye(2), (None, torch.tensor([0, 0])))]) == {'accuracy': 0.5}


def test_mistakes_are_explained():
    with pytest.raises(UserError, match='must return its scores'):
        Accuracy().collect(None, {'labels': torch.zeros(2)})
    with pytest.raises(UserError, match="label_key='labels'"):
        Accuracy().collect(torch.eye(2), {'target': torch.zeros(2)})
    with pytest.raises(UserError, match='top_k'):
        Accuracy(top_k=[])
    with pytest.raises(UserError, match='the label 2, but scores for 2 classes'):
        Accuracy().collect(torch.eye(2), {'labels': torch.tensor([0, 2])})


@pytest.mark.parametrize(
    ('shape', 'labels'),
    [((2, 1), [0.2, 0.7]), ((2, 1), [0.0, 4.0]), ((2,), [0.2, 0.7]), ((2, 3), [0.5, 1.0])],
)
def test_a_regression_is_refused(shape, labels):
    with pytest.raises(UserError, match='Pearson and Spearman suit regression'):
        Accuracy().collect(torch.zeros(shape), {'labels': torch.tensor(labels)})


def test_classes_may_be_given_as_floats():
    metric = Accuracy()
    assert metric.compute([metric.collect(torch.eye(2), {'labels': torch.zeros(2)})]) == {'accuracy': 0.5}


def test_each_class_has_its_accuracy_and_an_absent_one_does_not_count():
    metric, guesses, labels = Accuracy(per_class=True), [[0, 1, 0], [2, 0], [1]], [[0, 0, 0], [2, 0], [-1]]
    batches = zip(guesses, labels, strict=True)
    found = metric.compute([metric.collect(torch.eye(3)[g], {'labels': torch.tensor(y)}) for g, y in batches])
    expected = {'0': 0.75, '1': float('nan'), '2': 1, 'mean': 0.875, 'min': 0.75}
    expected = {'accuracy': 0.8} | {f'accuracy_class_{name}': value for name, value in expected.items()}
    assert found == pytest.approx(expected, nan_ok=True)


def test_unreadable_samples_are_counted_with_and_without_labels():
    metric, batches = (
        UnreadableCount(),
        [{'labels': torch.tensor([-1, 0, -1])}, {'readable': torch.tensor([True, True, False])}],
    )
    assert metric.compute([metric.collect(None, batch) for batch in batches]) == {'unreadable': 3}
