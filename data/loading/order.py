"""Which sample is in which row of which step: a pure function of the seed and the shards' sizes.

An epoch shuffles the shards, and short runs of neighbours inside each. That sequence is cut into
lanes, each feeding fixed rows of the global batch, and a lane is shuffled again inside a window of
steps. So a rank reads only the shards behind its rows, in runs, and any step is found at once.
T steps, B rows of the global batch.
"""

from collections.abc import Sequence

import numpy as np

from pmoe.data.shuffle import random_bits, shuffled

LANES = 32
RUN_BYTES = 96 * 1024
LONGEST_RUN = 32
RUNS_IN_WINDOW = 256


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

    def window(self, step: int, rows: Sequence[int]) -> np.ndarray:
        """Sample ids `[steps, rows]`, from `step` to the end of its window."""
        epoch, within = divmod(step, self.epoch_steps)
        first = within - within % self.window_steps
        places = self._places(epoch, first)[within - first :, rows]
        return self._ids(epoch, places)

    def _places(self, epoch: int, first: int) -> np.ndarray:
        """Where in the epoch's sequence each row of the window's steps is."""
        steps = min(self.window_steps, self.epoch_steps - first)
        lane_TB = np.tile(self.lane_B, steps)
        by_lane = np.lexsort((random_bits(len(lane_TB), self.seed, epoch, 0, first), lane_TB))
        draw_TB = np.argsort(by_lane).reshape(steps, -1) - self.lane_first_B * steps
        along_TB, strand_TB = np.divmod(first * self.lane_rows_B + draw_TB, self.strands)
        length_B, longer_B = np.divmod(self.lane_rows_B * self.epoch_steps, self.strands)
        strand_start_TB = strand_TB * length_B + np.minimum(strand_TB, longer_B)
        return self.lane_first_B * self.epoch_steps + strand_start_TB + along_TB

    def _ids(self, epoch: int, places: np.ndarray) -> np.ndarray:
        shards = shuffled(len(self.sizes), self.seed, epoch, 1)
        ends = np.cumsum(self.sizes[shards])
        turns = np.searchsorted(ends, places, side="right")
        ids = np.empty_like(places)
        for turn in np.unique(turns):
            shard, here = int(shards[turn]), turns == turn
            size = int(self.sizes[shard])
            runs = shuffled(-(-size // self.run), self.seed, epoch, 2, shard)
            inside = (runs[:, None] * self.run + np.arange(self.run)).ravel()
            ids[here] = self.firsts[shard] + inside[inside < size][places[here] - ends[turn] + size]
        return ids
