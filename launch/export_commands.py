"""The commands that take a trained model elsewhere: `export` and `predict`."""

import argparse
import json
import sys

from pmoe.errors import UserError
from pmoe.launch.options import add_stored_options, count, local_path

BATCH = 32


def add_commands(commands: argparse._SubParsersAction) -> None:
    export = commands.add_parser("export", help="write a run's weights as model.safetensors and config.json")
    add_stored_options(export)
    export.add_argument("--out", type=local_path, required=True, help="a new folder, or an export to replace")
    export.add_argument("--onnx", action="store_true", help="also write model.onnx, for any batch size")
    export.set_defaults(run=_export)
    predict = commands.add_parser("predict", help="classify image files, one line of JSON each")
    add_stored_options(predict, exports_too=True)
    predict.add_argument("images", nargs="+", metavar="image", type=_image)
    predict.add_argument("--top", type=count(), default=5, help="how many classes to list (default: 5)")
    predict.set_defaults(run=_predict)


def _image(text: str) -> str:
    """As typed, since the output repeats it."""
    local_path(text)
    return text


def _export(args: argparse.Namespace) -> None:
    from pmoe.engine.checkpoints.export import export

    export(args.folder, args.out, args.best, args.onnx, args.trust_code)
    print(f"exported {args.folder} to {args.out}", file=sys.stderr)


def _predict(args: argparse.Namespace) -> None:
    import torch

    from pmoe.data.augment import load_image, normalise
    from pmoe.engine.checkpoints.export import open_network
    from pmoe.engine.training.classification import logits_of

    network, description = open_network(args.folder, args.best, args.trust_code)
    if not description.classifies:
        raise UserError(
            f"{args.folder} was not trained to classify; open it with pmoe.load, and call it as its task did"
        )
    info, device, skipped = description.data, "cuda" if torch.cuda.is_available() else "cpu", 0
    network.to(device).requires_grad_(False)
    for start in range(0, len(args.images), BATCH):
        images = []
        for path in args.images[start : start + BATCH]:
            try:
                images.append((path, load_image(path, info)))
            except UserError as error:
                print(f"pmoe: {error}", file=sys.stderr)
                skipped += 1
        if not images:
            continue
        paths, pixels = zip(*images, strict=True)
        logits = logits_of(network, normalise(torch.stack(pixels).to(device), info))
        shares, labels = logits.softmax(1).topk(min(args.top, len(info.classes)))
        for path, its_shares, its_labels in zip(paths, shares.tolist(), labels.tolist(), strict=True):
            top = [
                {"class": info.classes[label], "probability": round(share, 6)}
                for label, share in zip(its_labels, its_shares, strict=True)
            ]
            print(json.dumps({"image": path, **top[0], "top": top}), flush=True)
    if skipped:
        raise UserError(f"skipped {skipped} of the {len(args.images)} files, as said above")
