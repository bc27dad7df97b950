"""`model.kind=timm:NAME`: timm's own module, with experts in place of some MLPs."""

import difflib
import re
from functools import partial
from typing import Any

import timm
import torch
from torch import Tensor, nn

from pmoe.errors import UserError
from pmoe.models.config import MoEConfig
from pmoe.models.layer import MoE
from pmoe.models.mlp_wiring import linears_of, recognise
from pmoe.models.networks.build import Shape, moe_blocks
from pmoe.models.networks.config import TimmConfig
from pmoe.models.networks.timm_layers import check_layers, replace_layers
from pmoe.models.upcycling import layer_like
from pmoe.models.weights import keeping_modes

MLP_NAME = re.compile(r"(?!.*(attn_pool|\.attn\.|head)).*\.(mlp|mlp_channels|ffn)")


def _described(name: str) -> Any:
    """timm's record of a name's weights and preprocessing."""
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        close = difflib.get_close_matches(architecture, timm.list_models(), 3, 0.5)
        remedy = f"did you mean {' or '.join(close)}?" if close else "choose one of timm.list_models()"
        raise UserError(f"model.kind=timm:{name} is unknown to timm {timm.__version__}; {remedy}")
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        known = ", ".join(timm.list_pretrained(f"{architecture}.*")) or architecture
        raise UserError(f"model.kind=timm:{name} has an unknown tag; use one of {known}") from None


def hub_name(name: str) -> str:
    if not (repository := _described(name).hf_hub_id):
        raise UserError(
            f"timm has no weights for {name} on the hub; drop model.pretrained, or set train.init"
        )
    return repository


def dense_model(config: TimmConfig, shape: Shape, **more: Any) -> Any:
    """As timm builds it for this data. `more` are further arguments of `timm.create_model`."""
    keywords: dict[str, Any] = {"num_classes": shape.classes, "in_chans": shape.channels}
    if _described(config.name).fixed_input_size:
        keywords["img_size"] = shape.height if shape.height == shape.width else (shape.height, shape.width)
    if config.drop_path:
        keywords["drop_path_rate"] = config.drop_path
    return timm.create_model(config.name, **keywords | config.options | more)


def timm_network(config: TimmConfig, moe: MoEConfig, shape: Shape) -> nn.Module:
    images = torch.zeros(2, *shape[:3])
    try:
        model = dense_model(config, shape)
        patches = _mlps(model, images)
    except (AssertionError, RuntimeError, TypeError, ValueError, KeyError, ZeroDivisionError) as error:
        remedy = f"set data.resize={_described(config.name).input_size[1]}"
        if "drop_path_rate" in str(error):
            remedy = "it has no stochastic depth, so set model.drop_path=0"
        elif config.options:
            remedy = f"check model.options, or {remedy}"
        raise UserError(
            f"timm cannot run {config.name} on images of {shape.height}x{shape.width} "
            f"({' '.join(str(error).split()[:30])}); {remedy}"
        ) from error
    layers = _expert_layers(model, config.kind, moe, patches) if moe.experts else {}
    # The experts have no weights yet, so the other layers are tried around the dense MLPs.
    replace_layers(model)
    check_layers(model, config.kind, images)
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    model.preprocessing = preprocessing(model.pretrained_cfg, shape.channels)
    return model


def _expert_layers(model: nn.Module, kind: str, moe: MoEConfig, patches: dict[str, int]) -> dict[str, MoE]:
    """By the names of the MLPs that they are to replace."""
    remedy = "set moe.experts=0 to train it dense, or choose a ViT, Swin or ConvNeXt"
    if not patches:
        raise UserError(f"model.kind={kind} has no MLP for experts to replace; {remedy}")
    names, mlps, layers = list(patches), list(map(model.get_submodule, patches)), {}
    for block in moe_blocks(moe, len(mlps), _default_blocks(mlps)):
        name, mlp = names[block], mlps[block]
        if not (wiring := recognise(mlp)):
            raise UserError(
                f"model.kind={kind} has no MLP for experts to replace: {name} ({type(mlp).__name__}) is more "
                f"than linear layers around an activation; {remedy}"
            )
        layers[name] = layer_like(mlp, wiring, moe, patches=patches[name])
    return layers


def preprocessing(described: dict[str, Any], channels: int) -> dict[str, Any]:
    """Fields of `DataInfo`, from timm's record."""
    found = {name: described[name] for name in ("crop_pct", "interpolation")}
    found["crop_mode"] = "squash" if described.get("crop_mode") == "squash" else "center"
    for name in ("mean", "std"):
        values = list(described[name])
        found[name] = values if len(values) == channels else [sum(values) / len(values)] * channels
    return found | {"interpolation": "bilinear" if found["interpolation"] == "bilinear" else "bicubic"}


@torch.no_grad()
def _mlps(model: nn.Module, images: Tensor) -> dict[str, int]:
    """The names of the blocks' MLPs, in the order in which they run, with the patches that each sees."""
    patches = {}

    def count(name: str, mlp: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        patches[name] = inputs[0][0].numel() // linears_of(mlp)[0].weight.shape[1]

    hooks = [
        module.register_forward_pre_hook(partial(count, name))
        for name, module in model.named_modules()
        if MLP_NAME.fullmatch(name) and len(linears_of(module)) > 1
    ]
    with keeping_modes(model):
        model.eval()(images)
    for hook in hooks:
        hook.remove()
    return patches


def _default_blocks(mlps: list[nn.Module]) -> list[int]:
    """Every second, as in V-MoE. Where there are stages, those of the last two, as in Swin-MoE."""
    widths = [linears_of(mlp)[0].weight.shape[1] for mlp in mlps]
    late = list(dict.fromkeys(widths))[-2:]
    blocks = [block for block, width in enumerate(widths) if width in late]
    return blocks[1::2] or blocks
