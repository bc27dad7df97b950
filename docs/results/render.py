"""Makes the tables and plots of docs/papers.md from the CSV files beside this one.

    python docs/results/render.py [SWEEP ...]

Each SWEEP is the `--out` of a finished sweep, whose tables are first copied here under its name. In the page,
a comment such as `<!-- table collage rows=model across=samples values=accuracy -->` defines the next table.
"""

import csv
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pmoe.studies import plots
from pmoe.studies.sweep import curves
from pmoe.studies.tables import Row, columns

HERE = Path(__file__).parent
PAGE = HERE.parent / "papers.md"
KEPT = ("summary.csv", "targets.csv", "routing.csv", "inference.csv")
TABLE = re.compile(r"(?P<comment><!-- table (?P<study>\S+) (?P<options>.*) -->\n)(?:\|.*\n)*")
PLOT = re.compile(r"!\[.*\]\(results/(?P<study>[^/]+)/(?P<kind>\w+)\.png\)")
SHARES = re.compile(r"accuracy|group|key_")


def read(study: str, table: str) -> list[Row]:
    def parsed(text: str) -> object:
        for kind in (int, float):
            with suppress(ValueError):
                return kind(text)
        return text or None

    with (HERE / study / f"{table}.csv").open(newline="") as file:
        return [{name: parsed(text) for name, text in row.items()} for row in csv.DictReader(file)]


def _number(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else str(value)


def _mean_and_spread(row: Row, name: str) -> str:
    mean, std = row[name], row[f"{name}_std"]
    if mean is None:
        return ""
    if SHARES.search(name):
        return f"{100 * mean:.1f} ± {100 * std:.1f}"
    digits = 0 if mean >= 100 else 1 if mean >= 10 else 2
    return f"{mean:,.{digits}f} ± {std:,.{digits}f}"


def _samples_to_target(row: Row) -> str:
    if row["samples"] is None:
        return "not reached"
    if row["note"] != "interpolated":
        return f"{row['samples']:,.0f} or fewer"
    high = f"{row['samples_high']:,.0f}" if row["samples_high"] else "more"
    return f"{row['samples']:,.0f} ({row['samples_low']:,.0f} to {high})"


def table(study: str, rows: str, values: str, across: str = "", target: str = "", samples: str = "") -> str:
    """A line for each combination of `rows`, and a column for each of `values` or each value of `across`.

    `target` is the title of one more column, with the samples that reach the study's target.
    `samples` keeps one training size.
    """
    keys, names, summary = rows.split(","), values.split(","), read(study, "summary")
    lines: dict[tuple[object, ...], dict[str, str]] = {}
    for row in summary:
        cells = {f"`{name}`": _mean_and_spread(row, name) for name in names}
        if samples not in ("", str(row["samples"])) or not any(cells.values()):
            continue
        line = lines.setdefault(tuple(row[key] for key in keys), {f"`{k}`": _number(row[k]) for k in keys})
        line |= {_number(row[across]): ", ".join(cells.values())} if across else cells
    for row in read(study, "targets") if target else ():
        lines[tuple(row[key] for key in keys)][target] = _samples_to_target(row)
    titles = columns([*lines.values()])
    body = [titles, *([line.get(title, "") for title in titles] for line in lines.values())]
    head, *rest = (f"| {' | '.join(cells)} |\n" for cells in body)
    return "".join([head, "|---" * len(titles) + "|\n", *rest])


def with_tables(page: str) -> str:
    def filled(match: re.Match[str]) -> str:
        options = dict(option.split("=") for option in shlex.split(match["options"]))
        return match["comment"] + table(match["study"], **options)

    return TABLE.sub(filled, page)


def plot(study: str, kind: str) -> bytes:
    targets = read(study, "targets")
    keys = list(targets[0])[: list(targets[0]).index("target")]
    if kind == "routing":
        return plots.render(curves.routing(read(study, "routing"), keys))
    variants: dict[tuple[object, ...], list[Row]] = {}
    for row in read(study, "summary"):
        variants.setdefault(tuple(row[key] for key in keys), []).append(row)
    return plots.render(curves.against_costs(variants, keys, targets[0]["target"], "accuracy"))


def main(sweeps: Sequence[str]) -> None:
    for sweep in map(Path, sweeps):
        (HERE / sweep.name).mkdir(exist_ok=True)
        for name in (name for name in KEPT if (sweep / name).exists()):
            shutil.copyfile(sweep / name, HERE / sweep.name / name)
    page = with_tables(PAGE.read_text("utf-8"))
    PAGE.write_text(page, "utf-8")
    for study, kind in PLOT.findall(page):
        (HERE / study / f"{kind}.png").write_bytes(plot(study, kind))


if __name__ == "__main__":
    main(sys.argv[1:])
