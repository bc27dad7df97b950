"""Lets `prepare` go on after an interruption: each finished job leaves a receipt beside its files."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel


def once[Result: BaseModel](
    files: Sequence[Path],
    inputs: object,
    kind: type[Result],
    make: Callable[[], Result],
    lasts: Callable[[Result], bool] = lambda _: True,
) -> Result:
    """`make` writes the files, unless a result that `lasts` was made from inputs with the same `repr`."""
    receipt = files[0].with_suffix(".receipt")
    digest = hashlib.sha256(ascii(inputs).encode()).hexdigest()
    with suppress(OSError, ValueError):
        earlier, _, result = receipt.read_text("utf-8").partition("\n")
        if earlier == digest and all(map(Path.exists, files)):
            return kind.model_validate(json.loads(result))
    receipt.unlink(missing_ok=True)
    if not lasts(made := make()):
        return made
    for file in files:
        # Or after a loss of power the receipt could be there, and the data not.
        with file.open("rb") as written:
            os.fsync(written.fileno())
    receipt.write_text(f"{digest}\n{json.dumps(made.model_dump())}", "utf-8")
    return made
