"""Sequences that make their items on demand, as millions of objects would take gigabytes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np


class Lazy[T](Sequence[T]):
    def __init__(self, length: int, item: Callable[[int], T]) -> None:
        self.length, self.item = length, item

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, at: Any) -> Any:
        """A slice gives a list."""
        numbers = range(self.length)[at]
        return list(map(self.item, numbers)) if isinstance(at, slice) else self.item(numbers)

    def __iter__(self) -> Iterator[T]:
        return map(self.item, range(self.length))


def picked[T](items: Sequence[T], ids: np.ndarray) -> Lazy[T]:
    return Lazy(len(ids), lambda number: items[int(ids[number])])
