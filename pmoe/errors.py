"""The exceptions that reach users as a message, with no traceback."""

import signal

from pmoe.address import without_credentials


class UserError(Exception):
    """Something that the user can put right. The text names the cause and the remedy."""

    def __init__(self, text: str) -> None:
        super().__init__(without_credentials(text))


class NotFinite(UserError):
    """Training diverged. The text is the cause alone, as the remedy depends on who started the run."""

    steps_done: int | None = None
    """If the next step's loss or gradient is what is not finite."""


class WorkerKilled(UserError):
    """A process was ended from outside, so the input is not at fault."""


class Stopped(Exception):
    """A signal ended the work early, with nothing lost."""

    def __init__(self, number: int, done: str = "stopped before the first step") -> None:
        super().__init__(f"{signal.Signals(number).name}: {done}; run the same command to go on")
        self.number = number
