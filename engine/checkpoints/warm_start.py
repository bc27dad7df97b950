"""`train.init`: a new run's weights from an earlier run, an export or a pretrained ViT."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pmoe.data.info import DataInfo
from pmoe.engine.checkpoints import checkpoint, export, pretrained
from pmoe.engine.checkpoints.tensor_shards import TensorShard, pieces
from pmoe.engine.config.recipe import keys_of, make_config
from pmoe.engine.config.resume import FROM_SOURCE
from pmoe.engine.config.sections import Config
from pmoe.errors import UserError
from pmoe.models.config import NETWORKS, ModelConfig
from pmoe.models.context import SINGLE_PROCESS
from pmoe.models.experts.base import expert_state
from pmoe.models.networks.build import Network, build
from pmoe.models.networks.vit import ViT

HUB = "hf:"
FROM_DENSE = {"w1": "fc1.weight", "b1": "fc1.bias", "w2": "fc2.weight", "b2": "fc2.bias"}
DEFAULT_HEAD_WIDTH = 64


class Entry(NamedTuple):
    shape: tuple[int, ...]
    fill: Callable[[TensorShard], object]
    """Reads only what the piece covers, so that a rank never holds another's experts."""


@dataclass
class InitialWeights:
    entries: dict[str, Entry]
    keys: dict[str, Any]
    """The `model` keys that a recipe must share with it."""
    grid: tuple[int, int]
    classes: list[str] | None
    """None if only their number is known, from the head."""
    mean: list[float]
    std: list[float]
    notes: list[str] = field(default_factory=list)


def _entry(tensor: Tensor) -> Entry:
    def fill(piece: TensorShard) -> None:
        piece.values.copy_(tensor.reshape(-1)[piece.start : piece.start + len(piece.values)])

    return Entry(tuple(tensor.shape), fill)


def _entries(tensors: Mapping[str, Tensor]) -> dict[str, Entry]:
    return {name: _entry(tensor) for name, tensor in tensors.items()}


def _whole(name: str, entry: Entry) -> Tensor:
    values = torch.empty(math.prod(entry.shape))
    entry.fill(TensorShard(name, entry.shape, 0, values, range(1)))
    return values.view(entry.shape)


def _keys(model: ModelConfig) -> dict[str, Any]:
    if model.kind == "vit":
        shape = dict(zip(("depth", "dim", "heads"), model.vit_shape, strict=True))
        parts = {
            "class_token": model.has_class_token,
            "norm_after_pool": bool(model.norm_after_pool),
            "activation": model.activation or "gelu",
        }
        return model.model_dump(include={"kind", "patch", "pool", "norm_eps"}) | shape | parts
    return {"kind": model.kind} if model.kind in NETWORKS else {}


def _ours(entries: dict[str, Entry], model: ModelConfig, info: DataInfo, step: int) -> InitialWeights:
    grid = (info.height // model.patch, info.width // model.patch)
    return InitialWeights(
        entries, _keys(model), grid, info.classes, info.mean, info.std, [f"its step {step}"]
    )


def open_source(config: Config, info: DataInfo, rank: int = 0, ranks: int = 1) -> InitialWeights:
    name = str(config.train.init)
    path = pretrained.download(name.removeprefix(HUB)) if name.startswith(HUB) else Path(name).expanduser()
    if not path.exists():
        raise UserError(f"train.init={name} does not exist; give a path, or {HUB}OWNER/MODEL for a hub model")
    if export.is_export(folder := path.parent if path.name == export.WEIGHTS else path):
        description, tensors = export.read_export(folder)
        return _ours(_entries(tensors), description.model, description.data, description.step)
    if path.is_file() or (path / export.CONFIG).exists() or (path / export.WEIGHTS).exists():
        vit = pretrained.read_pretrained(path, info.channels)
        return InitialWeights(_entries(vit.tensors), vit.keys, vit.grid, None, vit.mean, vit.std, vit.notes)

    saved = checkpoint.find(path)
    saved.verify(rank, ranks)
    prefix = "ema/" if saved.config.train.ema else "model/"

    def fill(stored_as: str, piece: TensorShard) -> None:
        saved.fill([piece._replace(name=stored_as)])

    entries = {
        key.removeprefix(prefix): Entry(stored.shape, partial(fill, key))
        for key, stored in saved.manifest.tensors.items()
        if key.startswith(prefix)
    }
    return _ours(entries, saved.config.model, saved.manifest.data, saved.manifest.step)


def with_source_keys(config: Config, source: InitialWeights) -> Config:
    """Takes from a ViT the keys that a recipe may leave to it, where they are not the defaults."""
    if config.model.kind != "vit":
        return config
    ours, defaults = keys_of(config), _keys(config.model)
    differing = {
        f"model.{name}": value
        for name, value in source.keys.items()
        if f"model.{name}" in FROM_SOURCE and value != defaults[name]
    }
    if config.model.pool == "token":
        differing.pop("model.class_token", None)
    return make_config(ours | {key: value for key, value in differing.items() if ours[key] is None})


def _check_keys(source: InitialWeights, config: Config) -> None:
    """Some differences, such as the number of heads, show in no tensor's shape."""
    if not (ours := _keys(config.model)):
        return
    if wrong := [
        f"model.{key}={str(value).lower()}" for key, value in source.keys.items() if ours.get(key) != value
    ]:
        raise UserError(f"train.init={config.train.init} is another network; set {' '.join(wrong)}")
    guessed = "dim" in source.keys and "heads" not in source.keys and not config.model.heads
    if guessed and ours["dim"] != DEFAULT_HEAD_WIDTH * ours["heads"]:
        raise UserError(f"train.init={config.train.init} does not say how many heads it has; set model.heads")


def _resample_positions(source: InitialWeights, network: ViT) -> None:
    if source.grid == network.grid or "pos_embed" not in source.entries:
        return
    table_ND = _whole("pos_embed", source.entries["pos_embed"])[0]
    tokens = len(table_ND) - math.prod(source.grid)
    map_1DYX = table_ND[tokens:].T.unflatten(1, source.grid)[None]
    map_1DYX = F.interpolate(map_1DYX, network.grid, mode="bicubic", antialias=True)
    source.entries["pos_embed"] = _entry(torch.cat([table_ND[:tokens], map_1DYX[0].flatten(1).T])[None])
    source.notes.append("positions resampled from {}x{} to {}x{}".format(*source.grid, *network.grid))


def _upcycle(source: InitialWeights, network: Network) -> None:
    """Where the source has a dense MLP and the network has experts, each expert is a copy of the MLP."""

    def copies(name: str, dense: Entry, piece: TensorShard) -> None:
        one = _whole(name, dense).t().flatten()
        piece.values.view(-1, len(one)).copy_(one)

    for prefix, layer in network.moe_layers().items():
        for ours, theirs in FROM_DENSE.items():
            if dense := source.entries.pop(name := f"{prefix}.{theirs}", None):
                shape = (layer.experts.count, *reversed(dense.shape))
                source.entries[f"{prefix}.experts.{ours}"] = Entry(shape, partial(copies, name, dense))
        if layer.shared is not None and f"{prefix}.shared.fc2.weight" not in source.entries:
            # A new shared expert starts by adding nothing.
            layer.shared.fc2.weight.zero_()


def _differing(one: tuple[int, ...], other: tuple[int, ...]) -> set[int]:
    return {axis for axis, sizes in enumerate(itertools.zip_longest(one, other)) if sizes[0] != sizes[1]}


def _head(network: Network, config: Config, info: DataInfo) -> dict[str, set[int]]:
    """The names of the tensors that depend on the classes, with the axes that do.

    Sizes alone cannot tell, as there may be as many experts as classes. A network for one more class can.
    """
    shape, ranks = (
        checkpoint.shape_of(info),
        next((e.ranks for _, e in expert_state(network)), SINGLE_PROCESS),
    )
    larger = shape._replace(classes=shape.classes + 1)
    try:
        with torch.device("meta" if config.model.kind in NETWORKS else "cpu"):
            other = build(config.model, config.moe, larger, 0, ranks).state_dict()
    except (UserError, ValueError, AssertionError):
        # A network that takes no other number of classes, as `two_layer` does not, has no head to replace.
        return {}
    axes = {name: _differing(own.shape, other[name].shape) for name, own in network.state_dict().items()}
    return {name: own for name, own in axes.items() if own}


@torch.no_grad()
def warm_start(
    network: Network, config: Config, info: DataInfo, source: InitialWeights | None = None
) -> tuple[DataInfo, str]:
    """Fills the network. Gives `info` with the mean and std that the weights expect, and what was done."""
    name = str(config.train.init)
    source = source or open_source(config, info)
    _check_keys(source, config)
    if len(source.mean) != info.channels:
        raise UserError(
            f"train.init={name} takes {len(source.mean)} channels, not {info.channels}; give another"
        )
    if isinstance(network, ViT):
        _resample_positions(source, network)
    _upcycle(source, network)

    optional = tuple(f"{prefix}.{part}." for prefix in network.moe_layers() for part in ("router", "shared"))
    new, head = set(), _head(network, config, info)
    same_classes = source.classes in (None, info.classes)
    for piece in pieces(network, network.state_dict()):
        entry = source.entries.pop(piece.name, None)
        axes = head.get(piece.name)
        if entry and entry.shape == piece.shape and (same_classes or axes is None):
            entry.fill(piece)
        elif axes is not None and (entry is None or _differing(entry.shape, piece.shape) <= axes):
            new.add("head")
        elif piece.name.startswith(optional) and (entry is None or ".router." in piece.name):
            new.add("routers" if ".router." in piece.name else "shared experts")
        else:
            raise UserError(
                f"the model needs {piece.name} as {list(piece.shape)}, but train.init={name} has "
                f"{list(entry.shape) if entry else 'nothing'}; match its model and moe keys, or give another"
            )
    if left := sorted(key for key in source.entries if ".router." not in key):
        raise UserError(
            f"train.init={name} has {left[0]}, for which this network has no place; "
            "match its model and moe keys, or give another"
        )
    notes = [f"starting from {name}", *source.notes] + [f"new {' and '.join(sorted(new))}"] * bool(new)
    return info.model_copy(update={"mean": source.mean, "std": source.std}), "; ".join(notes)
