import csv

import pytest

from pmoe.studies.sweep.summary import over_seeds, to_reach
from pmoe.studies.tables import write_csv


def curve(*accuracies, std=None):
    return [
        {
            "samples": 100 * n,
            "seeds": 4,
            "accuracy": value,
            "accuracy_std": std,
            "seconds": n,
            "flops": 10 * n,
        }
        for n, value in enumerate(accuracies, 1)
    ]


def test_costs_are_interpolated_at_the_first_crossing():
    needed = to_reach(curve(0.5, 0.8, 1.0, 0.7, 1.0, std=0.04), 0.85)
    found = [needed[name] for name in ("samples", "samples_low", "samples_high", "seconds", "flops")]
    assert found == pytest.approx([225, 215, 235, 2.25, 22.5])


def test_nothing_is_extrapolated():
    early, never = to_reach(curve(0.9, 0.95), 0.8), to_reach(curve(0.5, 0.79), 0.8)
    assert (early["samples"], early["note"]) == (100, "at or below the smallest size")
    assert (never["samples"], never["flops"], never["note"]) == (None, None, "not reached with 200 samples")


def test_a_mean_needs_every_seed():
    rows = [
        {"model": "a", "samples": 10, "seed": 0, "accuracy": 0.5, "reached_epoch": None},
        {"model": "a", "samples": 10, "seed": 1, "accuracy": 0.7, "reached_epoch": 3},
    ]
    expected = {"model": "a", "samples": 10, "seeds": 2, "accuracy": 0.6, "accuracy_std": 0.02**0.5}
    assert over_seeds(rows, ["model"]) == [pytest.approx(expected)]


def test_text_in_a_csv_is_never_a_formula(tmp_path):
    write_csv(tmp_path / "t.csv", [{"=name": "=1+1", "n": -2.5}, {"=name": " @x"}, {"=name": 'é,"b"\nc'}])
    with (tmp_path / "t.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))
    assert rows == [["'=name", "n"], ["'=1+1", "-2.5"], ["' @x", ""], ['é,"b"\nc', ""]]
