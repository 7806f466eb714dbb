import multiprocessing
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from imoe.data import Loader
from imoe.data.order import SampleOrder
from imoe.errors import ConfigError, UserError
from imoe.seeding import derive_seed, seed_all


class Augmented:
    """A sample is its index and a draw from each global generator."""

    collate = list

    def __init__(self, size, bad=None):
        self.size, self.bad, self.reads = size, bad, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.bad:
            raise UserError(f'sample {index} is damaged.')
        self.reads.append(index)
        return index, random.random(), np.random.rand(), torch.rand(()).item()


def plain_loop(size, total, start, epochs, by_epoch, drop_last):
    """The samples of each update."""
    dataset, order, updates, update = Augmented(size), SampleOrder(size, 3, True), [], []
    for position in range(start, epochs * size):
        seed_all(3, 'sample', position)
        torch.manual_seed((derive_seed(3, 'sample') + position * 0x9E3779B9) % 2**32)
        update.append(dataset[order[position]])
        if len(update) == total or (by_epoch and (position + 1) % size == 0):
            if len(update) == total or not drop_last:
                updates.append(update)
            update = []
    return updates


def read(size, batch_size, ranks, start, count, **options):
    """The samples of each update, joined over the ranks."""
    loaders = [
        Loader(Augmented(size), batch_size, seed=3, rank=r, ranks=ranks, **options) for r in range(ranks)
    ]
    updates = []
    for shares in zip(*[list(loader.updates(start, count)) for loader in loaders], strict=True):
        assert len({(len(share.micro_batches), share.samples, share.end) for share in shares}) == 1
        batches = sorted((b for share in shares for b in share.micro_batches), key=lambda batch: batch.slot)
        assert [batch.slot for batch in batches] == list(range(len(batches)))
        assert all(batch.data and batch.rows in (0, len(batch.data)) for batch in batches)
        updates.append([sample for batch in batches for sample in batch.data[: batch.rows]])
        assert len(updates[-1]) == shares[0].samples
    return updates


small = st.integers(1, 3)


@given(st.integers(1, 30), small, small, small, st.integers(0, 40), st.booleans())
def test_any_layout_and_start_gives_the_samples_of_a_plain_loop(size, batch, steps, ranks, start, by_epoch):
    epochs = (start + 30) // size + 1
    expected = plain_loop(size, batch * steps * ranks, start, epochs, by_epoch, False)
    options = dict(accumulation=steps, by_epoch=by_epoch)
    assert read(size, batch, ranks, start, len(expected), **options) == expected
    if by_epoch:
        loader = Loader(Augmented(size), batch, ranks=ranks, **options)
        assert loader.count_updates(start, epochs) == len(expected)


@settings(max_examples=20)
@given(st.integers(9, 30), small, small, st.booleans(), st.data())
def test_resuming_at_an_updates_end_continues_the_epochs(size, batch, steps, drop_last, data):
    options = dict(accumulation=steps, by_epoch=True, drop_last=drop_last)
    expected = plain_loop(size, batch * steps, 0, 2, True, drop_last)
    loader = Loader(Augmented(size), batch, **options)
    assert loader.count_updates(0, 2) == len(expected)
    done = data.draw(st.integers(1, len(expected)))
    position = list(loader.updates(0, done))[-1].end
    assert read(size, batch, 1, position, loader.count_updates(position, 2), **options) == expected[done:]


@pytest.mark.parametrize(('workers', 'ranks', 'start'), [(1, 2, 0), (2, 1, 5)])
def test_workers_give_the_same_samples(workers, ranks, start):
    expected = plain_loop(11, 4 * ranks, start, 3, True, False)
    options = dict(accumulation=2, by_epoch=True, num_workers=workers)
    assert read(11, 2, ranks, start, len(expected), **options) == expected


def test_only_this_ranks_samples_after_the_start_are_read():
    dataset = Augmented(1000)
    list(Loader(dataset, 2, shuffle=False, rank=1, ranks=2).updates(10**12 + 100, 2))
    assert dataset.reads == [102, 103, 106, 107]


def test_samples_are_collated_as_in_torch():
    (update,) = Loader([{'x': 1}, {'x': 2}], 2, shuffle=False).updates(0, 1)
    assert update.micro_batches[0].data['x'].tolist() == [1, 2]


def test_a_mistake_leaves_a_worker_as_it_is_and_the_workers_end():
    before = set(multiprocessing.active_children())
    updates = Loader(Augmented(8, bad=5), 2, shuffle=False, num_workers=2).updates(0, 4)
    next(updates)
    workers = set(multiprocessing.active_children()) - before
    with pytest.raises(UserError, match=r'^sample 5 is damaged\.$'):
        list(updates)
    for worker in workers:
        worker.join(30)
    assert [worker.is_alive() for worker in workers] == [False, False]


@pytest.mark.parametrize(
    ('dataset', 'message'),
    [([], 'no samples'), (iter([1]), 'needs __len__'), ([1], 'drop_last: leaves nothing')],
)
def test_an_unusable_data_set_is_refused(dataset, message):
    with pytest.raises(ConfigError, match=message):
        Loader(dataset, 2, by_epoch=True, drop_last=True)


class DrawsLate:
    """Uses NumPy's generator in one sample only, long after the loader has stopped watching."""

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), np.random.rand(312)[0] if index == 150 else 0.0])


def test_a_data_set_that_seldom_draws_still_depends_on_the_position_alone():
    def read(start):
        updates = Loader(DrawsLate(), 4, shuffle=False).updates(start, (200 - start) // 4)
        return torch.cat([update.micro_batches[0].data for update in updates])

    assert torch.equal(read(0)[140:], read(140))


def test_samples_that_cannot_be_stacked_point_to_collate():
    with pytest.raises(UserError, match='collate'):
        next(Loader([torch.zeros(1), torch.zeros(2)], 2).updates(0, 1))
