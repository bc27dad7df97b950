"""`train.init`: a new run's weights from an earlier run, an export or a pretrained model."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pmoe.data.info import DataInfo, expecting
from pmoe.engine.checkpoints import checkpoint, export, pretrained
from pmoe.engine.checkpoints.tensor_shards import TensorShard, shards_of
from pmoe.engine.config.keys import section_of
from pmoe.engine.config.sections import Config
from pmoe.errors import UserError
from pmoe.models.experts.mlp import MlpExperts
from pmoe.models.layer import moe_layers
from pmoe.models.networks.build import build
from pmoe.models.networks.config import NETWORKS, ModelConfig

HUB = "hf:"


class Entry(NamedTuple):
    shape: tuple[int, ...]
    fill: Callable[[TensorShard], object]
    """Reads only what the shard covers, so that a rank never holds another's experts."""


@dataclass
class InitialWeights:
    entries: dict[str, Entry]
    architecture: dict[str, Any]
    """The `model` keys that a recipe must share with it."""
    size: tuple[int, int]
    """Of the images that it was trained on."""
    classes: list[str] | None
    """None if only their number is known, from the head."""
    preprocessing: dict[str, Any]
    """The fields of `DataInfo` that it settles."""
    notes: list[str] = field(default_factory=list)


def _entry(tensor: Tensor) -> Entry:
    def fill(shard: TensorShard) -> None:
        shard.values.copy_(tensor.reshape(-1)[shard.start : shard.start + len(shard.values)])

    return Entry(tuple(tensor.shape), fill)


def _entries(tensors: Mapping[str, Tensor]) -> dict[str, Entry]:
    return {name: _entry(tensor) for name, tensor in tensors.items()}


def _whole(name: str, entry: Entry) -> Tensor:
    values = torch.empty(math.prod(entry.shape))
    entry.fill(TensorShard(name, entry.shape, 0, values, range(1)))
    return values.view(entry.shape)


def _ours(entries: dict[str, Entry], model: Mapping[str, Any], info: DataInfo, step: int) -> InitialWeights:
    """The code of a network that is not shipped stays unread, so only its tensors are compared."""
    keys = {key: value for key, value in model.items() if not key.startswith("options")}
    architecture = NETWORKS.configure(keys).architecture() if NETWORKS.ships(NETWORKS.named_in(keys)) else {}
    size = (info.height, info.width)
    return InitialWeights(entries, architecture, size, info.classes, info.preprocessing, [f"its step {step}"])


def open_source(config: Config, info: DataInfo, rank: int = 0, ranks: int = 1) -> InitialWeights:
    name = str(config.train.init)
    path = (
        pretrained.download(pretrained.on_hub(name.removeprefix(HUB), config.model))
        if name.startswith(HUB)
        else Path(name).expanduser()
    )
    if not path.exists():
        raise UserError(f"train.init={name} does not exist; give a path, or {HUB}OWNER/MODEL for a hub model")
    if export.is_export(folder := path.parent if path.name == export.WEIGHTS else path):
        description, tensors = export.read_export(folder)
        return _ours(_entries(tensors), description.model, description.data, description.step)
    if path.is_file() or (path / export.CONFIG).exists() or (path / export.WEIGHTS).exists():
        tensors, architecture, size, inputs, notes = pretrained.read_pretrained(
            path, config.model, checkpoint.shape_of(info)
        )
        return InitialWeights(_entries(tensors), architecture, size, None, inputs, notes)

    saved = checkpoint.find(path)
    saved.verify(rank, ranks)
    prefix = f"{saved.weights_prefix}/"

    def fill(stored_as: str, shard: TensorShard) -> None:
        saved.fill([shard._replace(name=stored_as)])

    entries = {
        key.removeprefix(prefix): Entry(stored.shape, partial(fill, key))
        for key, stored in saved.metadata.tensors.items()
        if key.startswith(prefix)
    }
    return _ours(
        entries, section_of(saved.metadata.config, "model"), saved.metadata.data, saved.metadata.step
    )


def with_source_keys(config: Config, source: InitialWeights) -> Config:
    """Takes from it the keys that a recipe may leave to it."""
    return config.model_copy(update={"model": config.model.inherit(source.architecture)})


def _check_keys(source: InitialWeights, model: ModelConfig, name: str) -> None:
    if not (ours := model.architecture()):
        return
    if wrong := [
        f"model.{k}={str(value).lower()}" for k, value in source.architecture.items() if ours.get(k) != value
    ]:
        raise UserError(f"train.init={name} is another network; set {' '.join(wrong)}")
    if source.architecture and (key := model.guessed_key(source.architecture)):
        raise UserError(f"train.init={name} does not say how many {key} it has; set model.{key}")


def _adapt_to_size(source: InitialWeights, network: nn.Module) -> None:
    """For a network that has a way to, such as by resampling its position embeddings."""
    if adapt := getattr(network, "adapt_to_size", None):
        tensors, note = adapt(
            lambda name: _whole(name, source.entries[name]) if name in source.entries else None, source.size
        )
        source.entries |= _entries(tensors)
        source.notes += [note] if note else []


def _upcycle(source: InitialWeights, network: nn.Module) -> list[MlpExperts]:
    """Where the source has a dense MLP and the network has experts, each is a copy of it. Gives those."""

    def take(name: str) -> Tensor | None:
        return _whole(name, source.entries.pop(name)) if name in source.entries else None

    def copies(one: Tensor, shard: TensorShard) -> None:
        shard.values.view(-1, one.numel()).copy_(one.flatten())

    copied = []
    for prefix, layer in moe_layers(network).items():
        experts, names = layer.experts, [f"{prefix}.{name}" for name in layer.dense_form.linears]
        if isinstance(experts, MlpExperts) and all(f"{name}.weight" in source.entries for name in names):
            linears = [SimpleNamespace(weight=take(f"{n}.weight"), bias=take(f"{n}.bias")) for n in names]
            weights = layer.dense_form.wiring.weights(linears)
            for name in experts.inits:
                shape = (experts.count, *weights[name].shape)
                source.entries[f"{prefix}.experts.{name}"] = Entry(shape, partial(copies, weights[name]))
            copied.append(experts)
        if layer.shared is not None and f"{prefix}.shared.fc2.weight" not in source.entries:
            # A new shared expert starts by adding nothing.
            layer.shared.fc2.weight.zero_()
    return copied


def _differing(one: tuple[int, ...], other: tuple[int, ...]) -> set[int]:
    return {axis for axis, sizes in enumerate(itertools.zip_longest(one, other)) if sizes[0] != sizes[1]}


def _head(network: nn.Module, config: Config, info: DataInfo) -> dict[str, set[int]]:
    """The names of the tensors that depend on the classes, with the axes that do.

    Sizes alone cannot tell, as there may be as many experts as classes. A network for one more class can.
    """
    larger = checkpoint.shape_of(info)._replace(classes=len(info.classes) + 1)
    try:
        with torch.device("meta" if config.model.builds_on_meta else "cpu"):
            other = build(config.model, config.moe, larger, 0).state_dict()
    except (UserError, ValueError, AssertionError):
        # A network that takes no other number of classes has no head to replace.
        return {}
    axes = {
        own.name: _differing(own.shape, other[own.name].shape)
        for own in shards_of(network, network.state_dict())
    }
    return {name: own for name, own in axes.items() if own}


@torch.no_grad()
def warm_start(
    network: nn.Module, config: Config, info: DataInfo, source: InitialWeights | None = None
) -> tuple[DataInfo, str]:
    """Fills the network. Gives `info` with the preprocessing that the weights expect, and what was done."""
    name = str(config.train.init)
    source = source or open_source(config, info)
    _check_keys(source, config.model, name)
    if (channels := len(source.preprocessing["mean"])) != info.channels:
        raise UserError(f"train.init={name} takes {channels} channels, not {info.channels}; give another")
    _adapt_to_size(source, network)
    copied = _upcycle(source, network)
    if config.train.redraw and moe_layers(network) and not copied:
        raise UserError(f"train.redraw has no effect, as train.init={name} has experts already; set it to 0")

    optional = tuple(f"{prefix}.{part}." for prefix in moe_layers(network) for part in ("router", "shared"))
    new, head = set(), _head(network, config, info)
    same_classes = source.classes in (None, info.classes)
    for shard in shards_of(network, network.state_dict()):
        entry = source.entries.pop(shard.name, None)
        axes = head.get(shard.name)
        if entry and entry.shape == shard.shape and (same_classes or axes is None):
            entry.fill(shard)
        elif axes is not None and (entry is None or _differing(entry.shape, shard.shape) <= axes):
            new.add("head")
        elif shard.name.startswith(optional) and (entry is None or ".router." in shard.name):
            new.add("routers" if ".router." in shard.name else "shared experts")
        else:
            size = "" if source.size == (info.height, info.width) else f" and data.resize={source.size[0]}"
            raise UserError(
                f"the model needs {shard.name} as {list(shard.shape)}, but train.init={name} has "
                f"{list(entry.shape) if entry else 'nothing'}; match its model and moe keys{size}, "
                "or give another"
            )
    if left := sorted(key for key in source.entries if ".router." not in key):
        raise UserError(
            f"train.init={name} has {left[0]}, for which this network has no place; "
            "match its model and moe keys, or give another"
        )
    for experts in copied:
        experts.redraw(config.train.redraw)
    notes = [f"starting from {name}", *source.notes]
    if new:
        notes.append(f"new {' and '.join(sorted(new))}")
    return expecting(info, source.preprocessing, config.data), "; ".join(notes)
