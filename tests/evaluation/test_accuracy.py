import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from imoe.errors import UserError
from imoe.evaluation import Accuracy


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
