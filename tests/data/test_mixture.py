from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from imoe.data.mixture import Mixture, TaskData


class Numbers:
    def __init__(self, size):
        self.size, self.reads = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([index, torch.randint(10**6, ())])


def mixture(**options):
    sources = dict(
        a=TaskData(Numbers(7), 3, 5), b=TaskData(Numbers(7), 2, 2), c=TaskData(Numbers(4), 1, 1, False)
    )
    return Mixture(sources, **options)


def read(source, count):
    return [
        [(batch.slot, batch.task, batch.data.tolist()) for batch in update.micro_batches]
        for update in source.updates(0, count)
    ]


def test_each_task_is_a_chain_of_its_own_permutations():
    streams = dict(a=[], b=[], c=[])
    for _, task, rows in (batch for update in read(mixture(accumulation=4), 20) for batch in update):
        streams[task] += [index for index, _ in rows]
    epochs = [tuple(streams[task][start : start + 7]) for task in 'ab' for start in (0, 7, 14)]
    assert len(set(epochs)) == 6 and all(sorted(epoch) == list(range(7)) for epoch in epochs)
    assert streams['c'][:8] == [0, 1, 2, 3] * 2


def test_tasks_are_drawn_in_proportion_to_their_weights():
    source = mixture()
    drawn = Counter(source.task_at(iteration, slot) for iteration in range(2000) for slot in range(4))
    assert drawn == pytest.approx(dict(a=5000, b=2000, c=1000), abs=130)  # Three deviations.


@pytest.mark.parametrize(
    ('options', 'expected'),
    [
        (dict(sampling='round_robin'), 'ab ca bc ab ca bc'),
        (dict(sampling='round_robin', together=True), 'aa bb cc aa bb cc'),
        (dict(), 'ab ab bb ca ba aa'),
        (dict(together=True), 'aa aa bb cc bb aa'),
    ],
)
def test_the_order_of_the_tasks_never_changes(options, expected):
    updates = read(mixture(accumulation=2, **options), 6)
    assert ' '.join(''.join(task for _, task, _ in update) for update in updates) == expected


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    ranks=st.sampled_from([1, 2, 3, 6]),
    stop=st.integers(0, 4),
    seed=st.integers(0, 99),
    together=st.booleans(),
    sampling=st.sampled_from(['weighted', 'round_robin']),
)
def test_any_number_of_ranks_goes_on_with_the_same_slots(ranks, stop, **options):
    whole, first = read(mixture(accumulation=6, **options), 5), mixture(accumulation=6, **options)
    read(first, stop)
    for rank in range(ranks):
        source = mixture(accumulation=6 // ranks, rank=rank, ranks=ranks, **options)
        source.seek(stop, first.positions)
        assert read(source, 5 - stop) == [update[rank::ranks] for update in whole[stop:]]


def test_a_jump_reads_nothing_before_it():
    source = mixture()
    source.seek(10**12, dict(a=10**13, b=10**12))
    (((_, _, rows),),) = read(source, 1)
    assert sum(part.dataset.reads for part in source.sources.values()) == len(rows)
