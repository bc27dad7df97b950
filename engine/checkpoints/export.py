"""The export format, and opening a run or an export as a plain network. See docs/inference.md."""

import json
import logging
import shutil
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from pmoe import folders
from pmoe.address import scrubbed
from pmoe.data.info import DataInfo
from pmoe.engine.checkpoints.checkpoint import sha256, shape_of
from pmoe.engine.checkpoints.stored import verified
from pmoe.engine.config.keys import flatten
from pmoe.engine.config.recipe import stored_config
from pmoe.errors import UserError
from pmoe.models.layer import moe_layers
from pmoe.models.networks.build import build
from pmoe.section import explain

FORMAT, VERSION = "pmoe-export", 1
CONFIG, WEIGHTS, ONNX = "config.json", "model.safetensors", "model.onnx"
MAX_CONFIG_BYTES = 2**24


class Description(BaseModel):
    """An export's `config.json`. It holds no path or address of the run."""

    format: str = FORMAT
    version: int = VERSION
    step: int
    model: dict[str, Any]
    """Like `moe`, unchecked: checking a user's own keys would import their code."""
    moe: dict[str, Any]
    data: DataInfo
    classifies: bool = True
    sigmoid: bool = False
    """It was trained with the sigmoid loss, so that, and not a softmax, gives its probabilities."""
    sha256: str = ""
    """Of the weights' file."""


def read_json(path: Path) -> dict:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError("it is over the limit of 16 MiB")
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict):
            raise ValueError("it holds no keys")
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error}; copy it again") from error
    return fields


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The file is mapped, so only what is then used is read."""
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path} as safetensors: {error}; copy it again") from error


def is_export(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and read_json(folder / CONFIG).get("format") == FORMAT


EXPORT = folders.Output("export", is_export, in_one_go=True)


def read_export(folder: Path) -> tuple[Description, dict[str, Tensor]]:
    fields = read_json(folder / CONFIG)
    if fields.get("version") != VERSION:
        raise UserError(f"{folder} has format version {fields.get('version')}; upgrade pmoe to open it")
    try:
        description = Description.model_validate(fields)
    except ValidationError as error:
        raise UserError(f"{folder / CONFIG}: {explain(error)}; upgrade pmoe, or export again") from None
    tensors = read_tensors(folder / WEIGHTS)
    if sha256(folder / WEIGHTS) != description.sha256:
        raise UserError(
            f"{folder / WEIGHTS} does not match its checksum in {CONFIG}; copy or export it again"
        )
    return description, tensors


def open_network(
    path: Path, best: bool = False, trust_code: bool = False, into: nn.Module | None = None
) -> tuple[nn.Module, Description]:
    """The network of an export, a run or one checkpoint: on the CPU, in fp32 and in evaluation mode.

    With `into`, that module gets the weights, and no code is imported.
    """
    network, description = _open(path, best, trust_code, into)
    # A loop that trains it further then does not warm its routers up again.
    for layer in moe_layers(network).values():
        layer.steps.fill_(description.step)
    return network, description


def _open(path: Path, best: bool, trust_code: bool, into: nn.Module | None) -> tuple[nn.Module, Description]:
    if not is_export(path):
        if (path / CONFIG).exists() or path.is_file():
            raise UserError(f"{path} is neither a pmoe export nor a run; give the folder of one")
        saved = verified(path, best)
        fields = saved.metadata.model_dump(include={"step", "data", "classifies"})
        fields["sigmoid"] = saved.metadata.config.get("train.loss") == "sigmoid"
        if into is not None:
            return load_weights(into, saved.weights(), path), Description(model={}, moe={}, **fields)
        config = stored_config(path, saved.metadata.config, trust_code)
        return saved.network(config), Description(
            **scrubbed(config.model_dump(mode="json", include={"model", "moe"})), **fields
        )
    if best:
        raise UserError(f"{path} is an export, which holds one set of weights; ask a run for its best")
    description, tensors = read_export(path)
    if into is not None:
        return load_weights(into, tensors, path), description
    keys = flatten({"model": description.model, "moe": description.moe, "train.steps": 1})
    config = stored_config(path, keys, trust_code)
    network = build(config.model, config.moe, shape_of(description.data), seed=0)
    return load_weights(network, tensors, path / WEIGHTS, CONFIG, "export it again"), description


def load_weights(
    network: nn.Module,
    tensors: dict[str, Tensor],
    path: Path,
    what: str = "the model",
    remedy: str = "give the one that was trained",
) -> nn.Module:
    try:
        network.load_state_dict(tensors)
    except RuntimeError as error:
        cause = " ".join(str(error).split()[:40])
        raise UserError(f"{path} does not fit {what} ({cause}); {remedy}") from error
    return network.eval()


def export(source: Path, out: Path, best: bool = False, onnx: bool = False, trust_code: bool = False) -> None:
    """Writes to a new or empty folder, or replaces the export that is there."""
    if onnx and not find_spec("onnxscript"):
        raise UserError("--onnx needs more packages; run pip install onnx onnxscript")
    # A failure leaves an earlier export as it was.
    with folders.staged(out, EXPORT, last=CONFIG, replace=True) as partial:
        network, description = open_network(source, best, trust_code)
        try:
            _write(network, description, partial)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        if onnx:
            _write_onnx(network, description.data, partial / ONNX)
        for stale in (ONNX, f"{ONNX}.data"):
            (out / stale).unlink(missing_ok=True)


def _write(network: nn.Module, description: Description, folder: Path) -> None:
    # Copies, as safetensors refuses tied weights.
    state = {
        name: value.clone(memory_format=torch.contiguous_format)
        for name, value in network.state_dict().items()
    }
    save_file(state, folder / WEIGHTS)
    description = description.model_copy(update={"sha256": sha256(folder / WEIGHTS)})
    (folder / CONFIG).write_text(description.model_dump_json(indent=2) + "\n", "utf-8")
    # safetensors makes its file private to its owner, whatever the umask.
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)


def _write_onnx(network: nn.Module, info: DataInfo, path: Path) -> None:
    from onnxscript import opset18

    def stable_sort(x, stable=True, dim=-1, descending=False):  # type: ignore[no-untyped-def]
        """ONNX's TopK breaks ties by index, as the routers do."""
        return opset18.TopK(x, opset18.Gather(opset18.Shape(x), [dim]), axis=dim, largest=descending)

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # With an example of one image, torch would fix the batch size at 1.
    example = torch.zeros(2, *shape_of(info)[:3])
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            program = torch.onnx.export(
                network,
                (example,),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                custom_translation_table={torch.ops.aten.sort.stable: stable_sort},
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UserError(f"this network has no ONNX form ({cause}); export it without --onnx") from error
    assert program is not None
    # Each node would carry a stack trace with this machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(path)
