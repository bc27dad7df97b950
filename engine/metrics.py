"""Where rank 0 reports: metrics.jsonl, TensorBoard and the progress line."""

import json
import os
import sys
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

Metrics = dict[str, float]
FILE = "metrics.jsonl"
COLLAPSED = 0.1
"""An expert is starved if it gets under this much of an even share."""


def read(run: Path) -> list[Metrics]:
    """A run's complete lines: a kill can cut the last one short."""
    text = (run / FILE).read_text() if (run / FILE).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


class Log:
    def __init__(self, run: Path, start: int, stop: int, quiet: bool) -> None:
        """Drops what an earlier job logged past `start`, as those steps are about to run again."""
        self.file = (run / FILE).open("a+b", buffering=0)
        self.file.seek(0)
        kept = 0
        for line in self.file.read().splitlines(keepends=True):
            if not line.endswith(b"}\n") or b"\0" in line or json.loads(line)["step"] > start:
                break
            kept += len(line)
        self.file.truncate(kept)
        self.board = SummaryWriter(str(run / "tb"), purge_step=start + 1)
        self.quiet, self.stop, self.warned = quiet, stop, set[str]()
        # A batch job's log gets plain lines in place of a bar.
        self.bar = tqdm(total=stop, initial=start, unit="step", disable=quiet or None, dynamic_ncols=True)

    def advance(self) -> None:
        self.bar.update()

    def write(self, step: int, metrics: Metrics) -> None:
        self.file.write(json.dumps({"step": step, **metrics}).encode() + b"\n")
        for tag, value in metrics.items():
            self.board.add_scalar(tag, value, step)
        if self.quiet:
            return
        progress = f"loss {metrics['train/loss']:.4f}  {metrics['perf/images_per_s']:,.0f} images/s"
        if self.bar.disable:
            left = tqdm.format_interval((self.stop - step) * metrics["perf/step_ms"] / 1000)
            self.say(f"step {step}/{self.stop}  {progress}  {left} left")
        else:
            self.bar.set_postfix_str(progress)
        if "eval/accuracy" in metrics:
            self.say(
                f"step {step}: accuracy {metrics['eval/accuracy']:.2%} on {metrics['eval/count']} images"
            )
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
                    f"warning: at step {step}, {starved} of the {len(use)} experts in {layer} are all but unused; "
                    "raise moe.losses.importance and moe.losses.load, or set moe.bias_rate"
                )

    def flush(self) -> None:
        """Called before a checkpoint, so that the steps which it holds are never lost from the log."""
        os.fsync(self.file.fileno())
        self.board.flush()

    def close(self) -> None:
        self.bar.close()
        self.board.close()
        self.file.close()
