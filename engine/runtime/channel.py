"""Small messages between all ranks. They go along a binary tree, so a rank talks to at most three others."""

import operator
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import torch

from pmoe.errors import UserError

type Merge[T] = Callable[[T, T], T]
"""Its result must not depend on the order of the values."""


class Channel:
    """All ranks make the same calls, in the same order. Each thread needs a channel of its own."""

    def __init__(self, group: Any, purpose: str = "") -> None:
        """`group` is a gloo process group, or None for a process that is alone."""
        self.group, self.tag = group, zlib.crc32(purpose.encode()) >> 1
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.parent = (self.rank - 1) // 2 if self.rank else None
        self.children = [child for child in (2 * self.rank + 1, 2 * self.rank + 2) if child < self.size]

    def for_thread(self, purpose: str) -> "Channel":
        """Another channel on the same connections."""
        return Channel(self.group, purpose)

    def _send(self, value: object, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for part in (torch.tensor([len(data)], device="cpu"), data):
            self.group.send([part], rank, self.tag).wait()

    def _receive(self, rank: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.group.recv([length], rank, self.tag).wait()
        data = bytearray(int(length))
        self.group.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, self.tag).wait()
        return pickle.loads(data)

    def reduce[T](self, value: T, merge: Merge[T]) -> T:
        """On rank 0, all ranks' values merged. What the others get is of no use."""
        for child in self.children:
            value = merge(value, self._receive(child))
        if self.parent is not None:
            self._send(value, self.parent)
        return value

    def broadcast[T](self, value: T) -> T:
        """Rank 0's."""
        if self.parent is not None:
            value = self._receive(self.parent)
        for child in self.children:
            self._send(value, child)
        return value

    def all_reduce[T](self, value: T, merge: Merge[T]) -> T:
        return self.broadcast(self.reduce(value, merge))

    def collect[T](self, value: T) -> list[T]:
        """On rank 0, every rank's value. Elsewhere nothing."""
        by_rank = self.reduce({self.rank: value}, operator.or_)
        return [by_rank[rank] for rank in range(self.size)] if self.rank == 0 else []

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value. This grows with the job, so prefer `all_reduce`."""
        return self.broadcast(self.collect(value))

    def lowest[T](self, value: T | None) -> T | None:
        """The value of the lowest rank that has one."""
        return self.all_reduce((value is None, self.rank, value), min)[2]

    def first_unlike_rank_0(self, value: object) -> int | None:
        return self.lowest(None if self.broadcast(value) == value else self.rank)

    def each[T](self, work: Callable[[], T]) -> T:
        """This rank's result of `work`. If it fails on any rank, all raise the same `UserError`."""
        result: Any = None
        failure = None
        try:
            result = work()
        except (UserError, OSError) as error:
            failure = error if isinstance(error, UserError) else UserError(str(error))
        if failure := self.lowest(failure):
            raise failure
        return result

    def first[T](self, work: Callable[[], T]) -> T:
        """As `each`, but only rank 0 works, and all get its result."""
        result: Any = self.each(work if self.rank == 0 else lambda: None)
        return self.broadcast(result)
