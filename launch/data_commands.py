"""`pmoe data prepare`, `index` and `verify`."""

import argparse
import shlex
import signal
import sys
from typing import TYPE_CHECKING, Any

from pmoe.launch.options import add_workers_option, count, local_path

if TYPE_CHECKING:
    from pmoe.data.shards.manifest import Manifest

KINDS = ("digits", "mnist", "cifar10", "cifar100", "celeba", "imagenet", "folder", "parquet")


def add_commands(commands: argparse._SubParsersAction) -> None:
    data = commands.add_parser("data", help="write, index or verify shards")
    actions = data.add_subparsers(required=True, metavar="ACTION")

    prepare = actions.add_parser("prepare", help="write a data set as shards with a manifest")
    prepare.add_argument("kind", choices=KINDS)
    prepare.add_argument(
        "--source", type=local_path, help="folder or archive; without it, CIFAR and MNIST are downloaded"
    )
    prepare.add_argument(
        "--short-side", type=count(), metavar="N", help="store whole photos, shrunk to this; 256 for imagenet"
    )
    prepare.add_argument("--encoding", choices=("raw", "jpg"), help="default: raw up to 128 pixels, then jpg")
    amount = "images to set aside from training: a count, or a share below 1"
    prepare.add_argument("--validation", type=_amount, default=0, metavar="N", help=amount)
    prepare.add_argument(
        "--test", type=_amount, metavar="N", help="likewise; 0.1 if the source has no test split"
    )
    prepare.add_argument("--shard-samples", type=count(), metavar="N", help="images in a shard")
    prepare.add_argument(
        "--class-level",
        type=_level,
        metavar="N|all",
        help="which folders are the classes, if they are nested",
    )
    prepare.add_argument(
        "--exclude",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="folders or files to leave out",
    )
    table = prepare.add_argument_group(
        "labels from a table, for folder and imagenet; columns also for parquet"
    )
    table.add_argument(
        "--labels",
        type=local_path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="CSV, text or .xlsx, with a row for each image",
    )
    table.add_argument("--file-column", metavar="NAME", help="the images' names or ids; found by default")
    table.add_argument(
        "--label-column",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="one of classes, or several of 0 and 1; found by default",
    )
    table.add_argument(
        "--label-kind",
        choices=("single", "multi"),
        help="one class or several labels an image, if it could be either",
    )
    prepare.set_defaults(run=_prepare)

    index = actions.add_parser("index", help="write a manifest for WebDataset shards made elsewhere")
    for split in ("train", "validation", "test"):
        urls = "paths or URLs, in which {000..009} is expanded"
        index.add_argument(
            f"--{split}", nargs="+", required=split == "train", default=[], metavar="URLS", help=urls
        )
    index.add_argument("--classes", type=local_path, metavar="FILE", help="the classes' names, one a line")
    index.add_argument("--labels-are", choices=("names", "numbers"), help="if they could be either")
    index.add_argument("--image-field", metavar="FIELD", help="such as input.jpg, if a sample has several")
    index.add_argument("--label-field", metavar="FIELD", help="such as fine.cls, or a key of the JSON file")
    index.set_defaults(run=_index)

    verify = actions.add_parser("verify", help="read and check every shard and image")
    verify.add_argument("shards", metavar="DIR", help="folder or URL with a manifest")
    verify.set_defaults(run=_verify)

    for parser, default in (
        (prepare, "224 for imagenet; else the short side, or 64 for image files"),
        (index, "the images' own if all agree, or else 224"),
    ):
        parser.add_argument("--out", type=local_path, required=True, metavar="DIR", help="where to write")
        parser.add_argument(
            "--size",
            type=count(),
            help=f"side of a model's input. Above 128, photos stay whole. Default: {default}",
        )
        parser.add_argument("--grey", action="store_true", help="keep one channel")
        parser.add_argument(
            "--range",
            dest="pixel_range",
            type=float,
            nargs=2,
            metavar=("BLACK", "WHITE"),
            help="for images deeper than 8 bits; default: what the whole data set uses",
        )
        parser.add_argument(
            "--skip-damaged", action="store_true", help="leave out images that cannot be read"
        )
    for parser in (prepare, index, verify):
        add_workers_option(parser)


def _amount(text: str) -> float:
    return (
        float(text)
        if text.startswith(("0.", ".")) and text.replace(".", "", 1).isdecimal()
        else count()(text)
    )


def _level(text: str) -> int:
    return 0 if text == "all" else count()(text)


def _image_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in ("size", "grey", "skip_damaged", "workers")}
    return options | {"pixel_range": args.pixel_range and tuple(args.pixel_range)}


def _clean_up_when_terminated() -> None:
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))


def _summary(manifest: "Manifest") -> str:
    counts = ", ".join(
        f"{sum(s.count for s in shards):,} {split}" for split, shards in manifest.splits.items()
    )
    channels, height, width = manifest.layout.shape
    kinds = {"classes": manifest.classes, "attributes": manifest.attributes}
    labels = ", ".join(f"{len(names)} {kind}" for kind, names in kinds.items() if names)
    form = "whole photos, for inputs" if manifest.layout.whole else "images"
    return f"{counts} {form} of {height}x{width}x{channels}, {labels}"


def _prepare(args: argparse.Namespace) -> None:
    from pmoe.data.shards.prepare import prepare
    from pmoe.data.sources.labelled import TableOptions

    _clean_up_when_terminated()
    names = ("short_side", "encoding", "validation", "test", "class_level", "exclude", "shard_samples")
    options = _image_options(args) | {name: getattr(args, name) for name in names}
    labels = TableOptions(args.labels, args.file_column, args.label_column, args.label_kind)
    manifest = prepare(args.kind, args.out, args.source, labels=labels, **options)
    print(f"Wrote {_summary(manifest)}. Train with data.shards={shlex.quote(str(args.out))}")


def _index(args: argparse.Namespace) -> None:
    from pmoe.data.holdout import TEST_SHARE
    from pmoe.data.shards.index import index

    _clean_up_when_terminated()
    urls = {split: getattr(args, split) for split in ("train", "validation", "test") if getattr(args, split)}
    fields = {name: getattr(args, name) for name in ("labels_are", "image_field", "label_field")}
    manifest = index(urls, args.out, names=args.classes, **_image_options(args), **fields)
    if not args.test:
        print(f"Note: with no --test, runs set aside about {TEST_SHARE:.0%} of the images as the test split.")
    print(f"Indexed {_summary(manifest)}. Train with data.shards={shlex.quote(str(args.out))}")


def _verify(args: argparse.Namespace) -> None:
    from pmoe.data.shards.verify import verify

    print(f"No fault in {_summary(verify(args.shards, args.workers))}.")
