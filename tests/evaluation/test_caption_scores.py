import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu_scorer import BleuScorer
from pycocoevalcap.cider.cider_scorer import CiderScorer

from imoe.errors import UserError
from imoe.evaluation import Bleu, Cider
from imoe.evaluation.captions import split_words


def sentences(least):
    return st.lists(st.sampled_from(['a', 'dog', 'runs', 'by']), min_size=least, max_size=12).map(' '.join)


def score(samples, batch_size=2):
    values = {}
    for metric in (Bleu(), Cider()):
        batches = [samples[start : start + batch_size] for start in range(0, len(samples), batch_size)]
        values |= metric.compute(
            [
                metric.collect(dict(captions=[made for made, _ in part]), dict(captions=[r for _, r in part]))
                for part in batches
            ]
        )
    return values


@settings(max_examples=150)
@given(
    st.lists(st.tuples(sentences(0), st.lists(sentences(1), min_size=1, max_size=5)), min_size=1, max_size=8)
)
@example([('', ['a dog'])])
@example([('a dog runs', ['a dog', 'a dog runs by']), ('by', ['runs'])])
def test_scores_equal_those_of_pycocoevalcap(samples):
    bleu, cider = BleuScorer(n=4), CiderScorer()
    for sample in samples:
        bleu += sample
        cider += sample
    expected = {f'bleu{n}': value for n, value in enumerate(bleu.compute_score('closest')[0], 1)}
    assert score(samples) == pytest.approx(
        expected | dict(cider=cider.compute_score()[0]), rel=1e-9, abs=1e-15
    )


@pytest.mark.parametrize(
    ('text', 'words'),
    [
        ('A man, (smiling) -- "Hello"...', 'a man smiling hello'),
        ("The dog's bowl isn't the dogs' bowl.", "the dog 's bowl is n't the dogs bowl"),
        ("A black-and-white T-shirt at 3 o'clock", "a black-and-white t-shirt at 3 o'clock"),
        ('$3.50 or 1,000% in the U.S. at 10:30', '$ 3.50 or 1,000 % in the u.s. at 10:30'),
        ('It\u2019s a café; I cannot', "it 's a café i can not"),
        ("a 'stop' sign, the dog 's bowl", "a stop sign the dog 's bowl"),
    ],
)
def test_words(text, words):
    assert split_words(text) == tuple(words.split())


def test_case_and_punctuation_cost_nothing():
    samples = [
        ('a dog runs by .', ['A dog runs by.']),
        ('two cats , both asleep', ['Two cats, both asleep!']),
    ]
    assert score(samples) == pytest.approx(dict(bleu1=1, bleu2=1, bleu3=1, bleu4=1, cider=10))


@pytest.mark.parametrize('metric', [Bleu(), Cider()])
def test_unreadable_samples_are_left_out(metric):
    batch = dict(captions=[['a dog'], ['a cat']], readable=torch.tensor([False, True]))
    assert metric.collect(dict(captions=['x', 'y']), batch) == [('y', ['a cat'])]
    assert set(metric.compute([[]]).values()) == {0}


@pytest.mark.parametrize('made', [None, dict(captions=['one']), dict(captions=[['a'], ['b']])])
def test_predictions_of_another_form_are_refused(made):
    with pytest.raises(UserError, match='Bleu: the model must return captions'):
        Bleu().collect(made, dict(captions=[['a'], ['b']]))
