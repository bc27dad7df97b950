"""One self-contained page about a run. Its figures go to TensorBoard too."""

import base64
import io
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from pmoe import folders
from pmoe.engine.config.resume import recipe_text
from pmoe.engine.monitoring import metrics
from pmoe.engine.runtime.world import World
from pmoe.engine.training.classification import Classification
from pmoe.engine.training.evaluate import default_split, evaluate_fully
from pmoe.models.layer import moe_layers
from pmoe.studies import plots
from pmoe.studies.report import figures, mistakes
from pmoe.studies.routing import ObservedRouting, hit_rates, observe
from pmoe.studies.tables import Row, cell, columns
from pmoe.studies.trained import BATCH, Trained

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1 { overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #ddd; margin-top: 2.5rem }
h3 + p { margin-top: -.7rem; color: #555 }
img { max-width: 100% }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { padding: .25rem 1.5rem .25rem 0; text-align: left; border-bottom: 1px solid #eee }
pre { background: #f6f6f6; padding: 1rem; overflow-x: auto }
summary { margin-top: 2rem; cursor: pointer }
"""


class Part(NamedTuple):
    section: str
    title: str
    note: str
    content: Figure | list[Row]


def _facts(run: Trained, lines: Sequence[metrics.Metrics]) -> list[Row]:
    config, metric = run.config, run.task.metric
    routers = [
        f"{layer.config.router}, {layer.config.experts} experts" for layer in moe_layers(run.network).values()
    ]
    facts: Row = {
        "model": config.model.kind,
        "router": "; ".join(dict.fromkeys(routers)) or "none",
        "parameters": f"{sum(parameter.numel() for parameter in run.network.parameters()):,}",
        "training images": f"{run.dataset.counts['train']:,}",
        "step": f"{run.step:,}",
    }
    split = default_split(run.dataset)
    for line in lines:
        if line["step"] == run.step and f"eval/{metric}" in line:
            facts[f"{split} {metric}"] = (
                f"{metrics.shown(metric, line[f'eval/{metric}'])} of {line['eval/count']:,}"
            )
    return [facts]


def _hit_table(train: ObservedRouting, test: ObservedRouting, classes: Sequence[str]) -> list[Row]:
    titles = {
        "routed": "taken by some expert",
        "first": "its expert's first",
        "top4": "in its expert's top 4",
    }
    return [
        {"class": classes[hits.label], "images": hits.images, "its expert": hits.expert}
        | {
            title: f"{getattr(hits, name):.1%} ({getattr(chance, name):.1%})"
            for name, title in titles.items()
        }
        for hits, chance in zip(hit_rates(train, test), hit_rates(train, test, by_chance=True), strict=True)
    ]


def _test_parts(run: Trained) -> Iterator[Part]:
    """On the whole split, as a rare class would have next to no image in a sample."""
    world, classes = World.alone(run.device), run.dataset.info.classes
    result = evaluate_fully(run.network, run.task, run.dataset, "test", BATCH, world)
    yield Part(
        "Test split", "Overall", "Balanced accuracy counts every class alike.", mistakes.overall(result)
    )
    if "balanced_accuracy" not in result.figures:
        return
    note = "The lowest recall, or share that was found, is first. Precision is the share of right finds."
    yield Part("Test split", "By class", note, mistakes.by_class(result, classes))
    if not run.dataset.info.multi_label:
        note = "Each row has the shares of one class's images."
        if len(classes) > mistakes.SHOWN_CLASSES:
            note += " These classes take part in the most mistakes; <code>pmoe eval</code> prints all."
        yield Part("Test split", "Confusion matrix", note, mistakes.confusion(result, classes))
    if worst := mistakes.worst(result, classes):
        shown = run.read("test", np.array([mistake.image for mistake in worst])).images
        note = "The wrong answers that the model was surest of: the label, and below it the prediction."
        yield Part("Test split", "Worst mistakes", note, mistakes.pictures(worst, shown))


def _parts(run: Trained, lines: Sequence[metrics.Metrics], images: int) -> Iterator[Part]:
    if lines:
        yield Part(
            "Training",
            "Curves",
            "All that the run has logged.",
            figures.curves(lines, default_split(run.dataset), run.task.metric),
        )
    if isinstance(run.task, Classification):
        yield from _test_parts(run)
    classes = run.dataset.info.classes
    trained = observe(run, run.sample("train", images)) if run.dataset.info.key_side else {}
    for layer, routing in observe(run, run.sample("test", images)).items():
        section, (count, _, experts) = f"Routing in {layer}", routing.gate_BNE.shape
        note = "Test images. The patches that an expert took are orange, and brighter for a larger gate."
        note += " The blue square is the cell that decides the label." if trained else ""
        yield Part(section, "Patches taken", note, figures.patches_taken(routing, classes))
        if routing.grid != (1, 1):
            note = f"The mean gate weight on each patch, in {count:,} test images. Brighter is more."
            yield Part(section, "Where the experts look", note, figures.mean_map(routing))
        if trained:
            note = (
                "How often the cell that decides the label was found, and in brackets how often chance would "
                "find it. A class's expert is chosen on training images, and scored on test images."
            )
            yield Part(section, "Key patch", note, _hit_table(trained[layer], routing, classes))
        where = "key cells" if trained else "patches"
        note = f"Each expert's percentage of the gate weight on a class's {where}, in {count:,} test images."
        yield Part(section, "Class by expert", note, figures.class_by_expert(routing, classes))
        if lines:
            note = "On the training batches. A share that falls to zero is an expert that is not used."
            yield Part(section, "Expert use", note, figures.expert_use(lines, layer, experts))


def _table(rows: Sequence[Row]) -> str:
    names = columns(rows)
    head = "".join(f"<th>{escape(name)}</th>" for name in names)
    body = ("".join(f"<td>{escape(cell(row.get(name)))}</td>" for name in names) for row in rows)
    return f"<table><tr>{'</tr><tr>'.join([head, *body])}</tr></table>"


def write_report(run: Trained, out: Path, images: int) -> Path:
    """Writes `report.html` and `tb/` in `out`. Routing is measured on at most `images` of a split."""
    lines, title, section = metrics.read(run.path), escape(run.path.resolve().name), ""
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><link rel="icon" href="data:,">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}: pmoe</title><style>{STYLE}</style><h1>{title}</h1>",
        _table(_facts(run, lines)),
    ]
    with SummaryWriter(str(out / "tb"), filename_suffix=".report") as board:
        for part in _parts(run, lines, images):
            if part.section != section:
                page.append(f"<h2>{escape(part.section)}</h2>")
            page.append(f"<h3>{part.title}</h3><p>{part.note}</p>")
            section, tag = part.section, f"{part.section}/{part.title}"
            if isinstance(part.content, Figure):
                pixels = np.array(Image.open(io.BytesIO(plots.render(part.content))).convert("RGB"))
                board.add_image(tag, pixels, run.step, dataformats="HWC")
                # Laid out once already, which is half the time that a figure takes.
                part.content.set_layout_engine("none")
                svg = base64.b64encode(plots.render(part.content, "svg")).decode()
                page.append(f'<img alt="{part.title}" src="data:image/svg+xml;base64,{svg}">')
            else:
                page.append(_table(part.content))
                board.add_text(tag, page[-1], run.step)
    recipe = recipe_text(run.config, run.history)
    page.append(f"<details><summary>Recipe</summary><pre>{escape(recipe)}</pre></details></html>\n")
    folders.write(out / "report.html", "\n".join(page))
    return out / "report.html"
