"""What every logger does."""

from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pmoe.engine.config.sections import LOGGERS, LogConfig, LoggerConfig
from pmoe.engine.monitoring.metrics import Metrics


class RunInfo(NamedTuple):
    """What a logger is told of a run.

    `folder` is the run's, where a logger may keep its own id for it. `step` is the steps done: 0 for a new
    run, and more for one that resumes. `keys` is the recipe, by dotted key.
    """

    folder: Path
    step: int
    keys: dict[str, Any]


class Logger:
    """Takes a run's metrics, on rank 0 alone. A subclass gives `log`.

    Its constructor may take `config`: its keys, as an instance of its attribute `Config`.
    """

    Config: ClassVar[type[LoggerConfig]] = LoggerConfig

    def start(self, run: RunInfo) -> None:
        """Before a job's first step.

        Steps after `run.step` that an earlier job logged are about to come again.
        """

    def log(self, step: int, metrics: Metrics) -> None:
        """Every `log.every` steps, and at each evaluation: numbers by tag, such as `train/loss`."""
        raise NotImplementedError

    def flush(self) -> None:
        """Before each checkpoint."""

    def close(self) -> None:
        """When the job ends, well or not."""


def earlier_id(file: Path, run: RunInfo) -> str | None:
    """A service's name for the run, if it resumes and has one."""
    return file.read_text().strip() if run.step and file.exists() else None


def make_loggers(config: LogConfig) -> list[Logger]:
    """Reports and sweeps read `metrics.jsonl`, so that is always written."""
    return [
        LOGGERS.create(name, {"config": config.of_logger(name)})
        for name in dict.fromkeys(["jsonl", *config.loggers])
    ]
