"""Where rank 0 reports: metrics.jsonl, TensorBoard and the progress line."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

from pmoe.folders import cannot_write

Metrics = dict[str, float]
FILE = "metrics.jsonl"
COLLAPSED = 0.1
"""An expert is starved if it gets under this much of an even share."""


def read(run: Path) -> list[Metrics]:
    """A run's complete lines: a kill can cut the last one short."""
    text = (run / FILE).read_text() if (run / FILE).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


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


class Log:
    def __init__(self, run: Path, start: int, stop: int, split: str, quiet: bool) -> None:
        """Drops what an earlier job logged past `start`, as those steps are about to run again."""
        self.lines = _Appender(run / FILE)
        self.lines.file.truncate(_length_up_to(run / FILE, start))
        # Not SummaryWriter, whose thread answers a failed write with a traceback.
        self.events = _Appender(run / "tb" / f"events.out.tfevents.{time.time():.6f}.pmoe")
        self._event(file_version="brain.Event:2")
        self._event(step=start + 1, session_log={"status": "START"})
        self.quiet, self.stop, self.split, self.warned = quiet, stop, split, set[str]()
        # A batch job's log gets plain lines in place of a bar.
        hidden = quiet or start >= stop or None
        self.bar = tqdm(total=stop, initial=start, unit="step", disable=hidden, dynamic_ncols=True)

    def _event(self, **fields: Any) -> None:
        RecordWriter(self.events).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def advance(self) -> None:
        self.bar.update()

    def write(self, step: int, metrics: Metrics) -> None:
        self.lines.write(json.dumps({"step": step, **metrics}).encode() + b"\n")
        values = [{"tag": tag, "simple_value": value} for tag, value in metrics.items()]
        self._event(step=step, summary={"value": values})
        if self.quiet:
            return
        progress = f"loss {metrics['train/loss']:.4f}  {metrics['perf/images_per_s']:,.0f} images/s"
        if self.bar.disable:
            left = tqdm.format_interval((self.stop - step) * metrics["perf/step_ms"] / 1000)
            self.say(f"step {step}/{self.stop}  {progress}  {left} left")
        else:
            self.bar.set_postfix_str(progress)
        if "eval/accuracy" in metrics:
            accuracy, count = metrics["eval/accuracy"], metrics["eval/count"]
            self.say(f"step {step}: accuracy {accuracy:.2%} on {count} {self.split} images")
        self._warn_of_collapse(step, metrics)

    def say(self, text: str) -> None:
        if not self.quiet:
            tqdm.write(text, sys.stderr)

    def _warn_of_collapse(self, step: int, metrics: Metrics) -> None:
        uses: dict[str, list[float]] = {}
        for tag, value in metrics.items():
            if "/use/" in tag:
                uses.setdefault(tag.split("/")[1], []).append(value)
        for layer, use in uses.items():
            starved = sum(share * len(use) < COLLAPSED for share in use)
            if 2 * starved >= len(use) and layer not in self.warned:
                self.warned.add(layer)
                self.say(
                    f"warning: at step {step}, {starved} of the {len(use)} experts in {layer} are all but "
                    "unused; raise moe.losses.importance or, under top_k, set moe.bias_rate"
                )

    def flush(self) -> None:
        """Called before a checkpoint, so that the steps which it holds are never lost from the log."""
        os.fsync(self.lines.file.fileno())

    def close(self) -> None:
        self.bar.close()
        self.events.file.close()
        self.lines.file.close()
