"""Seeded shuffles that no version of NumPy changes."""

import numpy as np


def random_bits(count: int, *seeds: int, skip: int = 0) -> np.ndarray:
    """NumPy keeps a bit generator's stream across versions, which it does not promise of Generator."""
    return np.random.PCG64([len(seeds), *(seed % 2**64 for seed in seeds)]).advance(skip).random_raw(count)


def shuffled(count: int, *seeds: int) -> np.ndarray:
    """A permutation of `range(count)`."""
    return np.argsort(random_bits(count, *seeds))
