"""A run's metrics, as they are stored and shown."""

import json
from pathlib import Path

Metrics = dict[str, float]
FILE = "metrics.jsonl"


def read(run: Path) -> list[Metrics]:
    """A run's complete lines: a kill can cut the last one short."""
    text = (run / FILE).read_text() if (run / FILE).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def shown(name: str, value: float) -> str:
    return f"{value:.2%}" if name.endswith(("accuracy", "precision", "recall")) else f"{value:.4g}"
