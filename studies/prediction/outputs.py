"""Predictions as JSON lines and as CSV. Imports no torch."""

import csv
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from pmoe import folders
from pmoe.errors import UserError
from pmoe.text import inert

Prediction = dict[str, Any]
"""One image's line of JSON."""
Output = Callable[[list[Prediction]], None]

OUR_CSV = re.compile(
    rb"image,(class,probability(,routing)?\r\n|attributes,[^\n]*\r\n.*,[01]\.[0-9]{6}\b)", re.DOTALL
)
OUR_JSON = re.compile(rb'\{"image": ".*", "(class": ".*", "probability|attributes": .*, "probabilities)": ')


@contextmanager
def _replacing(path: Path, option: str, ours: re.Pattern[bytes]) -> Iterator[TextIO]:
    """Only earlier predictions are replaced, and only once the new ones are complete."""
    if path.is_symlink() or (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise UserError(f"{option} {path} is no plain file in a folder that exists; give the name of one")
    if path.is_file():
        with path.open("rb") as earlier:
            if (start := earlier.read(2**20)) and not ours.match(start):
                raise UserError(
                    f"{option} {path} exists, and does not hold pmoe's predictions; choose another name"
                )
    # A file's name may be no valid text, and is then written with the bytes that it has.
    with (
        folders.writing(path) as target,
        target.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        yield file


@contextmanager
def json_output(path: Path | None) -> Iterator[Output]:
    """To the file, or else to standard output."""

    def write(file: TextIO, predictions: list[Prediction]) -> None:
        for prediction in predictions:
            try:
                (line := json.dumps(prediction, ensure_ascii=False)).encode(file.encoding)
            except UnicodeEncodeError:
                line = json.dumps(prediction)
            print(line, file=file)
        file.flush()

    if path is None:
        yield lambda predictions: write(sys.stdout, predictions)
        return
    with _replacing(path, "--jsonl", OUR_JSON) as file:
        yield lambda predictions: write(file, predictions)


def _columns(prediction: Prediction) -> list[tuple[str, object]]:
    columns: list[tuple[str, object]] = []
    for name, value in prediction.items():
        if name == "probabilities":
            columns += [(attribute, f"{share:.6f}") for attribute, share in value.items()]
        elif name != "top":
            columns.append((name, "|".join(value) if name == "attributes" else value))
    return columns


@contextmanager
def csv_output(path: Path) -> Iterator[Output]:
    with _replacing(path, "--csv", OUR_CSV) as file:
        writer, has_header = csv.writer(file), False

        def write(predictions: list[Prediction]) -> None:
            nonlocal has_header
            for columns in map(_columns, predictions):
                if not has_header:
                    writer.writerow(inert(name) for name, _ in columns)
                    has_header = True
                writer.writerow(inert(value) for _, value in columns)

        yield write
