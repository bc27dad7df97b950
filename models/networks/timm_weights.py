"""Pretrained weights for `model.kind=timm:NAME`: timm's own, and those of transformers under timm's names."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from pmoe.errors import UserError
from pmoe.models.networks.build import Shape
from pmoe.models.networks.config import TimmConfig
from pmoe.models.networks.foreign import Pretrained
from pmoe.models.networks.timm_network import dense_model, preprocessing
from pmoe.models.networks.transformers_models import (
    PLAIN_VITS,
    is_same,
    open_transformers,
    timm_kind,
    under_timm_names,
)

SMALL_SIDE = 96
"""Below it, a network for larger images is left with a handful of patches."""


@torch.no_grad()
def adapt(
    path: Path, tensors: dict[str, Tensor], config: dict[str, Any] | None, model: TimmConfig, shape: Shape
) -> Pretrained:
    """The dense network's weights, as timm fits them to this data's size and channels.

    `config` is the `config.json` beside them, if there is one.
    """
    folder, run = path if path.is_dir() else path.parent, None
    described: dict[str, Any] = {}
    # It would warn of what ends in one message here.
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
    try:
        with torch.random.fork_rng(devices=[]):
            if config and "model_type" in config:
                run, tensors, described = _from_transformers(folder, tensors)
            elif config:
                run, described = _from_timm(folder, tensors)
            loaded = _load(model, shape, tensors, described)
            if run:
                native = Shape._make([*described["input_size"], described["num_classes"]])
                same_size = loaded if native == shape else _load(model, native, tensors, described)
                images = torch.randn(1, *native[:3], generator=torch.Generator().manual_seed(0))
                if not is_same(same_size(images), run(images)):
                    raise ValueError("that computes something else, such as another pooling or activation")
    except UserError:
        raise
    except Exception as error:  # Either library raises whatever a foreign file leads it to.
        theirs = config and timm_kind(config)
        remedy = (
            "match its model.options"
            if theirs in (None, model.architecture()["kind"])
            else f"set model.kind={theirs}"
        )
        cause = " ".join(str(error).split()[:25])
        raise UserError(
            f"{path} does not fit model.kind={model.kind} ({cause}); {remedy}, or give other weights"
        ) from error
    notes = (
        [] if config else ["no config.json is beside it, so model.kind is trusted for its mean, std and crop"]
    )
    side = loaded.pretrained_cfg["input_size"][1]
    if min(shape.height, shape.width) < min(side, SMALL_SIDE):
        notes.append(f"it was trained on {side} pixels a side, so raise data.resize from {shape.height}")
    state = {name: value for name, value in loaded.state_dict().items() if "num_batches_tracked" not in name}
    if loaded.pretrained_cfg["num_classes"] != shape.classes:
        state = {name: value for name, value in state.items() if not name.startswith(_head(loaded))}
    inputs = preprocessing(loaded.pretrained_cfg, shape.channels)
    return Pretrained(state, {}, (shape.height, shape.width), inputs, notes)


def _head(model: Any) -> tuple[str, ...]:
    """How the names of its classifiers' weights start."""
    names = model.pretrained_cfg.get("classifier") or []
    return tuple(f"{name}." for name in ([names] if isinstance(names, str) else names))


def _loading(tensors: dict[str, Tensor], described: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which timm takes these for its pretrained weights, and so opens no file."""
    if not tensors:
        raise ValueError("it holds no weights")
    source = {"state_dict": dict(tensors), "source": None, "custom_load": False, "label_offset": 0}
    return {"pretrained": True, "pretrained_cfg_overlay": described | source}


def _load(model: TimmConfig, shape: Shape, tensors: dict[str, Tensor], described: dict[str, Any]) -> Any:
    """Where the head is new, timm passes over what does not fit, so torch is asked what that was."""
    incompatible: list[Any] = []

    def record(module: nn.Module, _name: str, _child: nn.Module) -> None:
        if not module._load_state_dict_post_hooks:
            module.register_load_state_dict_post_hook(lambda _, keys: incompatible.append(keys))

    with nn.modules.module.register_module_module_registration_hook(record):
        loaded = dense_model(model, shape, **_loading(tensors, described))
    for keys in incompatible[-1:]:
        if missing := [name for name in keys.missing_keys if not name.startswith(_head(loaded))]:
            raise ValueError(f"it lacks {missing[0]}")
        if keys.unexpected_keys:
            raise ValueError(f"the network has no place for its {keys.unexpected_keys[0]}")
    return loaded.eval()


def _from_timm(folder: Path, tensors: dict[str, Tensor]) -> tuple[Callable[[Tensor], Tensor], dict[str, Any]]:
    original: Any = timm.create_model(f"local-dir:{folder}", **_loading(tensors, {})).eval()
    described = dict(timm.data.resolve_model_data_config(original), num_classes=original.num_classes)
    if size := getattr(getattr(original, "patch_embed", None), "img_size", None):
        described["input_size"] = (described["input_size"][0], *size)
    return original, described


def _from_transformers(
    folder: Path, tensors: dict[str, Tensor]
) -> tuple[Callable[[Tensor], Tensor], dict[str, Tensor], dict[str, Any]]:
    original = open_transformers(folder, tensors, (*PLAIN_VITS, "dinov2", "resnet"))
    state = under_timm_names(original.tensors)
    described = {
        "input_size": original.input_size,
        "num_classes": len(state.get("head.bias", state.get("fc.bias", ()))),
    }
    return original.run, state, described | original.preprocessing
