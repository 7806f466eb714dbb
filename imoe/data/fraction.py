"""Keep a fixed, stratified subset of a dataset, as for few-shot fine-tuning."""

from typing import Annotated

import numpy as np

from imoe.arguments import satisfies
from imoe.errors import ConfigError

KeptFraction = Annotated[float, satisfies(lambda x: 0 < x <= 1, 'a number above 0, up to 1')]


def choose_fraction(count: int, fraction: float, seed: int, labels: np.ndarray | None) -> np.ndarray | None:
    """The indices of the samples to keep, in order, or None for all.

    As in Uni-Perceiver, a class of n keeps ``floor(fraction * n) + 1``, so that none is lost. Without
    classes, ``floor(fraction * count)`` are kept, but at least one. A larger fraction includes a smaller.
    """
    if fraction == 1:
        if seed:
            raise ConfigError('fraction_seed', 'has no effect with fraction=1. Set it to 0.')
        return None
    # NumPy keeps this stream stable, unlike a Generator's.
    random_keys = np.random.PCG64(seed).random_raw(count)
    fraction += 1e-12  # Or 0.29 of 100 would be 28.
    if labels is None:
        return np.sort(random_keys.argsort(kind='stable')[: max(1, int(fraction * count))])
    order, sizes = np.lexsort((random_keys, labels)), np.bincount(labels)
    classes = labels[order]
    place_in_class = np.arange(count) - (sizes.cumsum() - sizes)[classes]
    return np.sort(order[place_in_class <= (fraction * sizes).astype(int)[classes]])
