import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from imoe.errors import UserError
from imoe.evaluation import Recall, recall


def collect(inputs, targets, counts, **batch):
    predictions = dict(input_features=inputs, target_features=targets)
    return Recall().collect(predictions, dict(captions=[['text'] * count for count in counts], **batch))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=20), st.integers(1, 200))
def test_equals_a_plain_sort(counts, scores_at_once):
    random = torch.Generator().manual_seed(sum(counts))
    owners = [owner for owner, count in enumerate(counts) for _ in range(count)]
    inputs = torch.randn(len(counts), 6, generator=random)
    targets = inputs[owners] + 2 * torch.randn(len(owners), 6, generator=random)
    scores = torch.cosine_similarity(inputs[:, None], targets[None], dim=-1)
    expected = {}
    for k in (1, 5, 10):
        by_image, by_text = (s.argsort(descending=True)[:, :k].tolist() for s in (scores, scores.T))
        expected[f'i2t_r{k}'] = sum(i in [owners[t] for t in top] for i, top in enumerate(by_image)) / len(
            counts
        )
        expected[f't2i_r{k}'] = sum(owners[t] in top for t, top in enumerate(by_text)) / len(owners)
    expected['rmean'] = sum(expected.values()) / 6

    parts = zip(inputs.split(1), targets.split(counts), ([count] for count in counts), strict=True)
    with mock.patch.object(recall, '_SCORES_AT_ONCE', scores_at_once):
        assert Recall().compute([collect(*part) for part in parts]) == pytest.approx(expected)


@pytest.mark.parametrize(('value', 'size'), [(1, 12), (0, 12), (math.nan, 12), (math.nan, 2)])
def test_a_collapsed_or_diverged_model_scores_nothing(value, size):
    features = torch.full((size, 4), float(value))
    assert set(Recall().compute([collect(features, features, [1] * size)]).values()) == {0}


def test_any_match_within_a_class_is_correct():
    classes = torch.tensor([0, 1, 0, 1])
    features = torch.eye(2)[classes]
    assert Recall([1]).compute([collect(features, features, [1] * 4, classes=classes)])['rmean'] == 1
    assert Recall([1]).compute([collect(features, features, [1] * 4)])['rmean'] == 0


@pytest.mark.parametrize(('readable', 'expected'), [([True, False, True], 1), ([False] * 3, 0)])
def test_unreadable_samples_are_left_out_with_their_captions(readable, expected):
    part = collect(
        torch.eye(2)[[0, 0, 1]], torch.eye(2)[[0, 1, 1, 1]], [1, 2, 1], readable=torch.tensor(readable)
    )
    assert Recall([1]).compute([part]) == dict(i2t_r1=expected, t2i_r1=expected, rmean=expected)


def test_features_of_another_form_are_refused():
    with pytest.raises(UserError, match='one for each caption'):
        collect(torch.eye(2), torch.eye(2), [1, 2])
    with pytest.raises(UserError, match='must return input_features'):
        collect(None, None, [1])
