"""Lets any rank call all ranks together between two steps. Until one does, no step waits for a message.

A thread on each rank asks the others, a few times a second, whether one has called. If so it holds its rank
at the end of the current step, until all have agreed on the first step that none has gone past.
"""

import threading
from types import TracebackType
from typing import Self

from pmoe.engine.runtime.channel import Channel

POLL_SECONDS = 0.25
_ONE_AT_A_TIME = threading.Lock()
"""The thread of a run that failed may still be asking when the process starts its next run."""


class Coordinator:
    def __init__(self, control: Channel, steps_done: int) -> None:
        self.channel, self.changed = control.for_thread("coordinator"), threading.Condition()
        self.thread = threading.Thread(target=self._run, name="pmoe-coordinator", daemon=True)
        self.passed = steps_done
        """The last step after which this rank went on."""
        self.calling = self.holding = self.finished = False
        self.agreed: int | None = None
        self.error: RuntimeError | None = None

    def __enter__(self) -> Self:
        if self.channel.size > 1:
            self.thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with self.changed:
            self.finished = True
            self.changed.notify_all()
        # After a fault the other ranks may never finish.
        if error is None and self.thread.is_alive():
            self.thread.join()

    def meets_after(self, step: int, calling: bool) -> bool:
        """Whether all ranks meet after this step. It is the same on all, and true soon after a call."""
        if self.channel.size == 1:
            return calling
        with self.changed:
            if calling and self.agreed is None:
                self.calling = self.holding = True
                self.changed.notify_all()
            self.changed.wait_for(lambda: self.error or not self.holding)
            if self.error:
                raise self.error
            self.passed, meets = step, self.agreed == step
            if meets:
                self.agreed = None
            return meets

    def _run(self) -> None:
        try:
            with _ONE_AT_A_TIME:
                while self._poll():
                    pass
        except RuntimeError as error:
            with self.changed:
                self.error = error
                self.changed.notify_all()

    def _poll(self) -> bool:
        """Whether any rank is still training."""
        with self.changed:
            self.changed.wait_for(lambda: self.calling or self.finished, POLL_SECONDS)
            mine = self.calling, not self.finished
        called, training = self.channel.all_reduce(mine, lambda a, b: (a[0] or b[0], a[1] or b[1]))
        if called:
            with self.changed:
                self.holding, current = True, self.passed + 1
            agreed = self.channel.all_reduce(current, max)
            with self.changed:
                self.agreed, self.calling, self.holding = agreed, False, False
                self.changed.notify_all()
        return training
