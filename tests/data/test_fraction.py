import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from imoe.data import Stripes
from imoe.data.fraction import choose_fraction
from imoe.errors import ConfigError


@given(st.lists(st.integers(0, 4), min_size=1, max_size=120), st.integers(1, 98), st.integers(0, 9))
def test_counts_and_nesting(labels, percent, seed):
    labels = np.array(labels)
    kept = choose_fraction(len(labels), percent / 100, seed, labels)
    assert np.bincount(labels[kept]).tolist() == [n and n * percent // 100 + 1 for n in np.bincount(labels)]
    plain = choose_fraction(len(labels), percent / 100, seed, None)
    assert len(plain) == max(1, len(labels) * percent // 100)
    for chosen, classes in ((kept, labels), (plain, None)):
        assert chosen.tolist() == sorted(set(chosen))
        assert set(chosen) <= set(choose_fraction(len(labels), (percent + 1) / 100, seed, classes))


def test_a_share_of_labelled_images():
    whole, part = Stripes('val'), Stripes('val', fraction=0.02)
    kept = choose_fraction(512, 0.02, 0, whole.files.labels)
    assert np.bincount([sample['labels'] for sample in part]).tolist() == [3] * 4
    for sample, index in zip(part, kept, strict=True):
        assert torch.equal(sample['pixels'], whole[index]['pixels'])
        assert sample['labels'] == whole[index]['labels']
    other = Stripes('val', fraction=0.02, fraction_seed=1)
    assert len({whole.fingerprint, part.fingerprint, other.fingerprint}) == 3


def test_a_seed_alone_is_refused():
    with pytest.raises(ConfigError, match='fraction_seed: has no effect'):
        Stripes('val', fraction_seed=1)
