"""Which sample is in which row of which step: a pure function of the seed and the shards' sizes.

An epoch shuffles the shards, and short runs of neighbours inside each. That sequence is cut into
lanes, each feeding fixed rows of the global batch, and a lane is shuffled again inside a window of
steps. So a rank reads only the shards behind its rows, in runs, and any step is found at once.
T steps, B rows of the global batch, R of them on this rank.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from pmoe.data.shuffle import random_bits, shuffled

LANES = 32
RUN_BYTES = 96 * 1024
LONGEST_RUN = 32
RUNS_IN_WINDOW = 256
WINDOW_BYTES = RUN_BYTES * RUNS_IN_WINDOW


class Order:
    def __init__(self, sizes: Sequence[int], batch_size: int, seed: int, sample_bytes: int) -> None:
        self.sizes = np.asarray(sizes, dtype=np.int64)
        self.firsts = np.cumsum(self.sizes) - self.sizes
        self.seed = seed
        total = int(self.sizes.sum())
        self.epoch_steps = total // batch_size
        self.run = max(1, min(RUN_BYTES // sample_bytes, total // 1024, LONGEST_RUN))
        self.window_steps = max(1, self.run * RUNS_IN_WINDOW // batch_size)
        lanes = min(LANES, batch_size)
        self.lane_B = np.arange(batch_size) * lanes // batch_size
        self.lane_first_B = np.searchsorted(self.lane_B, self.lane_B)
        self.lane_rows_B = np.bincount(self.lane_B)[self.lane_B]
        # A batch with fewer rows than LANES still draws on as many places, by interleaving strands.
        self.strands = -(-LANES // lanes)
        self.shards_of, self.runs_of = lru_cache(1)(self._shards_of), lru_cache(2 * LANES)(self._runs_of)

    def window(self, step: int, rows: Sequence[int]) -> np.ndarray:
        """Sample ids `[steps, rows]`, from `step` to the end of its window."""
        epoch, within = divmod(step, self.epoch_steps)
        first = within - within % self.window_steps
        return self._ids(epoch, self._places(epoch, first, np.asarray(rows))[within - first :])

    def _places(self, epoch: int, first: int, rows_R: np.ndarray) -> np.ndarray:
        """Where in the epoch's sequence these rows of the window's steps are."""
        steps, batch_size = min(self.window_steps, self.epoch_steps - first), len(self.lane_B)
        lane_first_R, lane_rows_R = self.lane_first_B[rows_R], self.lane_rows_B[rows_R]
        # Each place of the window has its own bits. Only the stretch with these rows' lanes is drawn.
        low, high = int(lane_first_R.min()), int((lane_first_R + lane_rows_R).max())
        bits = random_bits((steps - 1) * batch_size + high - low, self.seed, epoch, 0, first, skip=low)
        starts_T1 = np.arange(steps)[:, None] * batch_size - low
        draw_TR = np.empty((steps, len(rows_R)), np.int64)
        for start in np.unique(lane_first_R):
            lane, here_R = np.arange(start, start + self.lane_rows_B[start]), lane_first_R == start
            ascending = np.sort(bits[starts_T1 + lane], axis=None)
            draw_TR[:, here_R] = np.searchsorted(ascending, bits[starts_T1 + rows_R[here_R]])
        along_TR, strand_TR = np.divmod(first * lane_rows_R + draw_TR, self.strands)
        length_R, longer_R = np.divmod(lane_rows_R * self.epoch_steps, self.strands)
        strand_start_TR = strand_TR * length_R + np.minimum(strand_TR, longer_R)
        return lane_first_R * self.epoch_steps + strand_start_TR + along_TR

    def _ids(self, epoch: int, places: np.ndarray) -> np.ndarray:
        shards, ends = self.shards_of(epoch)
        turns = np.searchsorted(ends, places, side="right")
        ids = np.empty_like(places)
        for turn in np.unique(turns):
            shard, here = int(shards[turn]), turns == turn
            ids[here] = self._samples_at(epoch, shard, places[here] - ends[turn] + self.sizes[shard])
        return ids

    def _shards_of(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """In the epoch's order, and where in its sequence each ends."""
        shards = shuffled(len(self.sizes), self.seed, epoch, 1)
        return shards, np.cumsum(self.sizes[shards])

    def _runs_of(self, epoch: int, shard: int) -> tuple[np.ndarray, int]:
        """In the epoch's order, and the turn of the shard's last run, which may be short."""
        runs = shuffled(-(-int(self.sizes[shard]) // self.run), self.seed, epoch, 2, shard)
        return runs, int(runs.argmax())

    def _samples_at(self, epoch: int, shard: int, places: np.ndarray) -> np.ndarray:
        runs, short_turn = self.runs_of(epoch, shard)
        missing = -int(self.sizes[shard]) % self.run
        is_after_short = places >= (short_turn + 1) * self.run - missing
        turns, within = np.divmod(places + missing * is_after_short, self.run)
        return self.firsts[shard] + runs[turns] * self.run + within


class BalancedOrder:
    """Each row draws a class, and then one of its samples. So any rank may read from any shard."""

    def __init__(self, labels: np.ndarray, batch_size: int, seed: int, sample_bytes: int) -> None:
        self.batch_size, self.seed, self.by_class = batch_size, seed, np.argsort(labels, kind="stable")
        self.counts = np.unique(labels, return_counts=True)[1]
        self.firsts = np.cumsum(self.counts) - self.counts
        self.window_steps = max(1, min(WINDOW_BYTES // sample_bytes, 1024) // batch_size)

    def window(self, step: int, rows: Sequence[int]) -> np.ndarray:
        """Sample ids `[steps, rows]`, from `step` on."""
        steps = range(step, step + self.window_steps)
        bits_TR = np.stack([random_bits(self.batch_size, self.seed, each, 4)[list(rows)] for each in steps])
        draw_TR, class_TR = np.divmod((bits_TR >> np.uint64(1)).astype(np.int64), len(self.counts))
        return self.by_class[self.firsts[class_TR] + draw_TR % self.counts[class_TR]]
