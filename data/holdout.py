"""Which training images are set aside for testing or validation. Each function gives a mask of them."""

import numpy as np

from pmoe.data.shuffle import shuffled

TEST_SHARE = 0.1
"""Of the training images, set aside when data comes with no test split."""


def by_content(hashes: np.ndarray, labels: np.ndarray, amount: float, split: str) -> np.ndarray:
    """Identical images stay together, and neither names nor order matter.

    Below 1, `amount` is each image's chance, so adding or removing an image moves no other. Otherwise it is
    a count, in which the classes have their shares.
    """
    order = np.lexsort((labels, hashes))
    distinct, first, copies = np.unique(hashes[order], return_index=True, return_counts=True)
    # Each split draws on its own half of the hash, or the second would find its images gone.
    draws = (distinct >> np.uint64(32 if split == "test" else 0)).astype(np.uint32) / 2**32
    taken = draws < amount if amount < 1 else _in_proportion(draws, labels[order][first], copies, int(amount))
    if not taken.any():
        taken[draws.argmin()] = True
    return taken[np.searchsorted(distinct, hashes)]


def _in_proportion(draws: np.ndarray, labels: np.ndarray, copies: np.ndarray, count: int) -> np.ndarray:
    """Each class is spread evenly from 0 to 1 in the order of its draws, and the lowest places are taken."""
    order, sizes = np.lexsort((draws, labels)), np.bincount(labels, copies)
    places = np.empty(len(draws))
    places[order] = np.cumsum(copies[order]) - copies[order] / 2
    places = (places - (np.cumsum(sizes) - sizes)[labels]) / sizes[labels]
    taken = np.zeros(len(draws), bool)
    for image in np.lexsort((draws, places)):
        if not count:
            break
        if copies[image] <= count:
            taken[image], count = True, count - copies[image]
    return taken


def by_position(labels: np.ndarray, amount: float) -> np.ndarray:
    """For data with no hashes: the embedded digits, and shards of version 1, whose runs depend on it."""
    count = min(len(labels), int(amount) if amount >= 1 else max(1, round(amount * len(labels))))
    mixed = shuffled(len(labels), 1)
    by_class = mixed[np.argsort(labels[mixed], kind="stable")]
    taken = np.zeros(len(labels), bool)
    taken[by_class[(2 * np.arange(count) + 1) * len(labels) // (2 * count)]] = True
    return taken
