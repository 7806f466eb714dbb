"""A weighted mix of datasets with the same kind of sample."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from torch.utils.data import Dataset

from imoe.arguments import NonNegativeFactor, check_value, join_keys, parameters_of, satisfies
from imoe.data.checks import check_dataset, needs_separation, own_fingerprint
from imoe.data.digests import fingerprint_of, fingerprint_of_arrays
from imoe.data.interleaving import InterleavedOrder, Interleaving
from imoe.data.likeness import SHARED_ATTRIBUTES, check_alike
from imoe.errors import ConfigError
from imoe.protocols import SkipsUnreadable, Stream, Unpacks, offers
from imoe.registry import DATASETS


def _check_corpus(section: Any, key: str) -> None:
    if not isinstance(section, Mapping):
        if isinstance(section, str | os.PathLike) or not hasattr(section, '__len__'):
            raise ConfigError(key, f'found {section!r}, expected dict(type=...) or a dataset.')
        return
    target, _ = DATASETS.lookup(section, key)
    if isinstance(target, type) and issubclass(target, Blend):
        raise ConfigError(join_keys(key, 'type'), 'found a Blend in a Blend. List its datasets here instead.')
    DATASETS.check(_with_tokenizer(section, key, 'bytes'), key)  # The Blend may be given one later.
    if offers(target, SkipsUnreadable) and 'training' not in section:
        problem = 'is required in a Blend: True for training data, and False for validation data.'
        raise ConfigError(join_keys(key, 'training'), problem)


def _with_tokenizer(section: Mapping[str, Any], key: str, tokenizer: Any) -> Mapping[str, Any]:
    """The section with that tokenizer, if its dataset takes one and it names none."""
    takes_one = 'tokenizer' in parameters_of(DATASETS.lookup(section, key)[0])[0]
    if tokenizer is None or not takes_one or section.get('tokenizer') is not None:
        return section
    return {**section, 'tokenizer': tokenizer}


def corpus_sections(section: Any) -> Sequence[Any]:
    """The entries of a blend's section, each a ``dict(type=...)`` or a dataset. Other sections have none."""
    parts = section.get('datasets') if isinstance(section, Mapping) else None
    return parts if isinstance(parts, list | tuple) else ()


Corpora = Annotated[Sequence[Annotated[Any, _check_corpus]], satisfies(bool, 'at least one dataset')]
Weights = Annotated[Sequence[NonNegativeFactor], satisfies(any, 'at least one weight above 0')]
Names = Annotated[
    Sequence[str],
    satisfies(
        lambda names: all(names) and len(set(names)) == len(names), 'a different name for each dataset'
    ),
]


@DATASETS.register_module()
class Blend(Dataset):
    """Interleaves corpora in proportion to their weights.

    Each corpus is an endless sequence of shuffled passes, which goes on across the epochs of the blend. An
    epoch has as many samples as all corpora together. ``blend[i]`` is the ith sample without shuffling.
    Validation reads each corpus once, whatever its weight.

    Args:
        datasets: Each is a ``dict(type=...)`` or a dataset.
        weights: Each corpus's share of the samples, on any scale. By default they are the corpora's sizes.
        names: For the logs. By default ``corpus0``, ``corpus1`` and so on.
        tokenizer: For each dataset that takes one and names none.

    Attributes:
        corpora: The datasets by their names.
    """

    def __init__(
        self,
        datasets: Corpora,
        weights: Weights | None = None,
        names: Names | None = None,
        tokenizer: str | os.PathLike | None = None,
    ) -> None:
        check_value(weights, Weights | None, 'weights')
        for key, values in dict(weights=weights, names=names).items():
            if values is not None and len(values) != len(datasets):
                problem = f'found {len(values)} entries, expected one for each of {len(datasets)} datasets.'
                raise ConfigError(key, problem)
        built = [_build(entry, f'datasets[{index}]', tokenizer) for index, entry in enumerate(datasets)]
        names = names or [f'corpus{index}' for index in range(len(built))]
        self.corpora = dict(zip(names, built, strict=True))
        self._weights = weights
        self._derive_attributes()

    @property
    def _datasets(self) -> list[Any]:
        """From ``corpora`` each time, since a hook may replace one."""
        return list(self.corpora.values())

    def _derive_attributes(self) -> None:
        """Set what follows from the corpora, which ``unpack`` changes."""
        check_alike(self._datasets)
        for name in SHARED_ATTRIBUTES:
            setattr(self, name, getattr(self._datasets[0], name, None))
        starts = [dataset.prepend_bos for dataset in self._datasets if hasattr(dataset, 'prepend_bos')]
        self.prepend_bos = any(starts) if starts else None
        self.needs_separation = any(map(needs_separation, self._datasets))
        self._interleaving = Interleaving(self._weights or [len(dataset) for dataset in self._datasets])
        vars(self).pop('fingerprint', None)

    def __len__(self) -> int:
        return sum(map(len, self._datasets))

    def __getitem__(self, index: int) -> Any:
        corpus, count = self._interleaving.locate(range(len(self))[index])
        dataset = self._datasets[corpus]
        return dataset[count % len(dataset)]

    def order(self, seed: int, shuffle: bool) -> InterleavedOrder:
        """What the loader uses in place of a ``SampleOrder``. It gives places for ``read``."""
        return InterleavedOrder(self._datasets, self._interleaving, seed, shuffle)

    def read(self, place: tuple[int, Any]) -> Any:
        corpus, within = place
        dataset = self._datasets[corpus]
        return dataset.read(within) if offers(dataset, Stream) else dataset[within]

    @property
    def is_streamed(self) -> bool:
        return any(offers(dataset, Stream) for dataset in self._datasets)

    @property
    def collate(self) -> Callable[[list[Any]], Any] | None:
        """That of the first corpus that has one."""
        return next(filter(None, (getattr(dataset, 'collate', None) for dataset in self._datasets)), None)

    def unpack(self) -> None:
        """For a model that cannot keep documents apart: unpack each corpus that needs them kept so."""
        for index, dataset in enumerate(self._datasets):
            if not needs_separation(dataset):
                continue
            if not offers(dataset, Unpacks):
                problem = 'packs documents that must not see each other, which this model cannot keep apart.'
                raise ConfigError(f'datasets[{index}]', problem)
            dataset.unpack()
        self._derive_attributes()

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the shares, and with any corpus."""
        contents = [
            (len(each), own_fingerprint(each) or fingerprint_of_arrays(each)) for each in self._datasets
        ]
        return fingerprint_of(repr((contents, self._interleaving.shares)).encode())

    def describe(self, samples: int) -> list[str]:
        """A line of the log for each corpus, in a run of that many samples."""
        lines = []
        for (name, dataset), share in zip(self.corpora.items(), self._interleaving.shares, strict=True):
            passes = share * samples / len(dataset)
            lines.append(
                f'corpus {name}: {len(dataset):,} samples, {share:.1%} of the blend, '
                f'read {passes:.3g} times in this run'
            )
        return lines


def _build(entry: Any, key: str, tokenizer: str | os.PathLike | None) -> Any:
    dataset = entry
    if isinstance(entry, Mapping):
        try:
            dataset = DATASETS.build(_with_tokenizer(entry, key, tokenizer), key)
        except OSError as error:
            raise ConfigError(key, str(error)) from error
    check_dataset(dataset, key)
    return dataset
