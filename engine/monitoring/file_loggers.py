"""The loggers that write in the run folder."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from pmoe.engine.monitoring.logger import Logger, RunInfo
from pmoe.engine.monitoring.metrics import FILE, Metrics
from pmoe.folders import cannot_write


class _Appender:
    """Unbuffered, so that a kill loses nothing, and a full disk is an error at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(exist_ok=True)
        self.file = path.open("ab", buffering=0)

    def write(self, data: bytes) -> None:
        try:
            while data:
                data = data[self.file.write(data) :]
        except OSError as error:
            raise cannot_write(self.path, error) from error


def _length_up_to(path: Path, step: int) -> int:
    """In bytes. A crash can leave a line cut short, or filled with zeros."""
    length = 0
    with path.open("rb") as file, suppress(ValueError):
        for line in file:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            length += len(line)
    return length


class JsonLines(Logger):
    """`metrics.jsonl`, which reports and sweeps read."""

    def start(self, run: RunInfo) -> None:
        self.lines = _Appender(run.folder / FILE)
        self.lines.file.truncate(_length_up_to(run.folder / FILE, run.step))

    def log(self, step: int, metrics: Metrics) -> None:
        self.lines.write(json.dumps({"step": step, **metrics}).encode() + b"\n")

    def flush(self) -> None:
        """So that the steps which a checkpoint holds are never lost from the log."""
        os.fsync(self.lines.file.fileno())

    def close(self) -> None:
        self.lines.file.close()


class TensorBoard(Logger):
    """Not by SummaryWriter, whose thread answers a failed write with a traceback."""

    def start(self, run: RunInfo) -> None:
        self.events = _Appender(run.folder / "tb" / f"events.out.tfevents.{time.time():.6f}.pmoe")
        self._event(file_version="brain.Event:2")
        # Readers drop what earlier jobs logged from this step on.
        self._event(step=run.step + 1, session_log={"status": "START"})

    def _event(self, **fields: Any) -> None:
        RecordWriter(self.events).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def log(self, step: int, metrics: Metrics) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in metrics.items()]
        self._event(step=step, summary={"value": values})

    def close(self) -> None:
        self.events.file.close()
