"""The tables of docs/papers.md are those of the stored results."""

import runpy
from pathlib import Path

RESULTS = Path(__file__).parents[2] / "docs" / "results"
render = runpy.run_path(str(RESULTS / "render.py"))


def test_the_page_has_the_stored_figures_of_every_stored_study():
    page = render["PAGE"].read_text("utf-8")
    assert render["with_tables"](page) == page, "run python docs/results/render.py"
    shown = {match["study"] for match in render["TABLE"].finditer(page)}
    assert shown == {path.parent.name for path in RESULTS.glob("*/summary.csv")}


def test_a_table_is_filled_in_from_a_sweeps_files(tmp_path):
    (tmp_path / "summary.csv").write_text(
        "model,samples,accuracy,accuracy_std\na,500,0.8,0.01\na,1000,0.9,0.025\nb,1000,0.5,0.1\n"
    )
    (tmp_path / "targets.csv").write_text(
        "model,samples,samples_low,samples_high,note\na,750.2,700,,interpolated\nb,,,,not reached\n"
    )
    comment = f'<!-- table {tmp_path} rows=model across=samples values=accuracy target="To 85%" -->\n'
    assert render["with_tables"](f"{comment}| stale |\n\nText\n") == comment + (
        "| `model` | 500 | 1,000 | To 85% |\n"
        "|---|---|---|---|\n"
        "| a | 80.0 ± 1.0 | 90.0 ± 2.5 | 750 (700 to more) |\n"
        "| b |  | 50.0 ± 10.0 | not reached |\n"
        "\nText\n"
    )
