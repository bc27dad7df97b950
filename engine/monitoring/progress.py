"""The progress line, and what else rank 0 says on the terminal."""

import sys
import threading

from tqdm import tqdm

from pmoe.engine.monitoring.logger import Logger, RunInfo
from pmoe.engine.monitoring.metrics import Metrics, shown

COLLAPSED = 0.1
"""An expert is starved if it gets under this much of an even share."""


class _Bar(tqdm):
    """tqdm's own lock is a named semaphore, which a rank that leaves at once would leak, with a warning."""

    _lock = threading.RLock()


def _rare(metrics: Metrics) -> str:
    """What the accuracy would hide."""
    names = {"average_precision": "mean average precision", "balanced_accuracy": "balanced accuracy"}
    return "".join(
        f", {words} {shown(name, metrics[f'eval/{name}'])}"
        for name, words in names.items()
        if f"eval/{name}" in metrics
    )


class Progress(Logger):
    def __init__(self, stop: int, split: str, metric: str, quiet: bool) -> None:
        self.stop, self.split, self.metric, self.quiet, self.warned = stop, split, metric, quiet, set[str]()

    def start(self, run: RunInfo) -> None:
        # A batch job's log gets plain lines in place of a bar.
        hidden = self.quiet or run.step >= self.stop or None
        self.bar = _Bar(total=self.stop, initial=run.step, unit="step", disable=hidden, dynamic_ncols=True)

    def advance(self) -> None:
        self.bar.update()

    def log(self, step: int, metrics: Metrics) -> None:
        progress = f"loss {metrics['train/loss']:.4f}  {metrics['perf/images_per_s']:,.0f} images/s"
        if self.bar.disable:
            left = tqdm.format_interval((self.stop - step) * metrics["perf/step_ms"] / 1000)
            self.say(f"step {step}/{self.stop}  {progress}  {left} left")
        else:
            self.bar.set_postfix_str(progress)
        if "eval/count" in metrics:
            score, count = shown(self.metric, metrics[f"eval/{self.metric}"]), metrics["eval/count"]
            self.say(f"step {step}: {self.metric} {score} on {count} {self.split} images{_rare(metrics)}")
        self._warn_of_collapse(step, metrics)

    def say(self, text: str) -> None:
        if not self.quiet:
            _Bar.write(text, sys.stderr)

    def _warn_of_collapse(self, step: int, metrics: Metrics) -> None:
        uses: dict[str, list[float]] = {}
        for tag, value in metrics.items():
            if tag.startswith("moe/") and "/use/" in tag:
                uses.setdefault(tag.split("/")[1], []).append(value)
        for layer, use in uses.items():
            starved = sum(share * len(use) < COLLAPSED for share in use)
            if 2 * starved >= len(use) and layer not in self.warned:
                self.warned.add(layer)
                self.say(
                    f"warning: at step {step}, {starved} of the {len(use)} experts in {layer} are all but "
                    "unused; raise moe.losses.importance, or set moe.bias_rate if the router has it"
                )

    def close(self) -> None:
        self.bar.close()
