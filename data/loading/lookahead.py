"""Downloads the shards that later steps will read, in the order in which they will."""

import queue
import signal
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pmoe.data.loading.order import LANES
from pmoe.data.shards.manifest import Shard
from pmoe.data.shards.storage import Storage
from pmoe.data.splits import Split
from pmoe.errors import Stopped, UserError

DOWNLOADS = 8


class RemoteShard(NamedTuple):
    storage: Storage
    shard: Shard


class _Downloader:
    """Its threads never hold up the program's end."""

    def __init__(self) -> None:
        self.wanted: queue.SimpleQueue[RemoteShard | None] = queue.SimpleQueue()
        self.threads, self.closed = 0, False

    def add(self, remote: RemoteShard) -> None:
        self.wanted.put(remote)
        if self.threads < DOWNLOADS:
            self.threads += 1
            threading.Thread(target=self._run, name="pmoe-lookahead", daemon=True).start()

    def close(self) -> None:
        self.closed = True
        for _ in range(self.threads):
            self.wanted.put(None)

    def _run(self) -> None:
        while (remote := self.wanted.get()) and not self.closed:
            # The step that needs the shard tries again, and reports the fault.
            with suppress(UserError, Stopped):
                for file in (remote.shard.index, remote.shard.tar):
                    remote.storage.open(file, self._stop_if_closed).close()

    def _stop_if_closed(self, _: int) -> None:
        if self.closed:
            raise Stopped(signal.SIGTERM)


def downloading_ahead(
    split: Split, blocks: Iterable[np.ndarray], lanes: int
) -> Generator[np.ndarray, None, None]:
    """The same blocks of ids, for a reader that is at `lanes` places of the split at once.

    A shard is asked for a whole shard's reading before it is needed, so any link that keeps up on average
    also keeps up at the edges. The shards in sight take at most these lanes' share of the cache.
    """
    horizon = lanes * min(max(split.sizes), len(split) // LANES)
    upcoming: deque[tuple[np.ndarray, list[RemoteShard]]] = deque()
    uses: Counter[str] = Counter()
    samples, cache_share, downloader = 0, 0.0, _Downloader()

    def share_of(remote: RemoteShard) -> float:
        return remote.shard.tar.bytes / remote.storage.cache_bytes

    try:
        for block in blocks:
            shards = split.remote_shards(block[block >= 0])
            for remote in shards:
                uses[remote.shard.tar.name] += 1
                if uses[remote.shard.tar.name] == 1:
                    cache_share += share_of(remote)
                    if upcoming:
                        downloader.add(remote)
            upcoming.append((block, shards))
            samples += block.size
            while upcoming and (
                not shards or cache_share > lanes / LANES or samples - upcoming[0][0].size >= horizon
            ):
                due, its_shards = upcoming.popleft()
                samples -= due.size
                for remote in its_shards:
                    uses[remote.shard.tar.name] -= 1
                    if not uses[remote.shard.tar.name]:
                        cache_share -= share_of(remote)
                yield due
        yield from (due for due, _ in upcoming)
    finally:
        downloader.close()
