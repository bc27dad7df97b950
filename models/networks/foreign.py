"""A timm or Hugging Face ViT under our names, checked against the model that its own library builds."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pmoe.errors import UserError
from pmoe.models.config import MoEConfig
from pmoe.models.experts.mlp import ACTIVATIONS
from pmoe.models.networks.build import Shape, build
from pmoe.models.networks.config import ViTConfig
from pmoe.models.networks.transformers_models import (
    PLAIN_VITS,
    is_same,
    open_transformers,
    timm_kind,
    under_timm_names,
)


class Original(NamedTuple):
    """A model as its own library has it."""

    tensors: dict[str, Tensor]
    keys: dict[str, Any]
    """The `model` keys that show in no tensor."""
    run: Callable[[Tensor], Tensor] | None = None
    """Gives its logits or, if it has no head, what a head would take."""
    normalisation: tuple[Any, Any] | None = None
    grid: tuple[int, int] | None = None


class Pretrained(NamedTuple):
    tensors: dict[str, Tensor]
    keys: dict[str, Any]
    """The `model` keys that the files settle."""
    size: tuple[int, int]
    """Of the images that it was trained on."""
    preprocessing: dict[str, Any]
    """The fields of `DataInfo` that it settles."""
    notes: list[str]


def _activation(theirs: Callable[[Tensor], Tensor]) -> str:
    x = torch.linspace(-6, 6, 97)
    for name, ours in ACTIVATIONS.items():
        if torch.allclose(ours(x), theirs(x.clone()), rtol=0, atol=1e-5):
            return name
    raise ValueError(f"its activation is none of {', '.join(ACTIVATIONS)}")


def _from_timm(folder: Path, tensors: dict[str, Tensor]) -> Original:
    import timm
    from timm.models.vision_transformer import VisionTransformer

    model: Any = timm.create_model(f"local-dir:{folder}").eval()
    if not isinstance(model, VisionTransformer):
        raise ValueError(f"it is a {type(model).__name__}")
    model.load_state_dict(tensors)
    block: Any = model.blocks[0]
    keys = {
        "heads": block.attn.num_heads,
        "norm_eps": block.norm1.eps,
        "activation": _activation(block.mlp.act),
        "pool": "token" if model.global_pool == "token" else "mean",
    }
    state, grid = model.state_dict(), model.patch_embed.grid_size
    if model.no_embed_class and model.cls_token is not None:
        state["pos_embed"] = nn.functional.pad(state["pos_embed"], (0, 0, 1, 0))
    data = timm.data.resolve_model_data_config(model)
    return Original(state, keys, model, (data["mean"], data["std"]), grid)


def _from_transformers(folder: Path, tensors: dict[str, Tensor]) -> Original:
    from transformers.activations import ACT2FN

    config, tensors, run, (_, *sides), inputs = open_transformers(folder, tensors, PLAIN_VITS)
    keys = {
        "heads": config.num_attention_heads,
        "norm_eps": config.layer_norm_eps,
        "activation": _activation(ACT2FN[config.hidden_act]),
    }
    normalisation = (inputs["mean"], inputs["std"]) if inputs else None
    patch = config.patch_size[0] if isinstance(config.patch_size, list | tuple) else config.patch_size
    return Original(tensors, keys, run, normalisation, (sides[0] // patch, sides[1] // patch))


def _remedy(config: dict[str, Any] | None, otherwise: str) -> str:
    return f"set model.kind={kind}, or {otherwise}" if (kind := config and timm_kind(config)) else otherwise


def _original(folder: Path, tensors: dict[str, Tensor], config: dict[str, Any] | None) -> Original:
    if config is None:
        return Original(tensors, {})
    read = _from_transformers if "model_type" in config else _from_timm
    try:
        return read(folder, tensors)
    except Exception as error:  # Either library raises whatever a foreign config leads it to.
        cause = " ".join(str(error).split()[:30])
        raise UserError(
            f"{folder} does not hold a plain timm or Hugging Face ViT ({cause}); "
            f"{_remedy(config, 'give one that does')}"
        ) from error


@torch.no_grad()
def convert(
    path: Path, tensors: dict[str, Tensor], config: dict[str, Any] | None, channels: int
) -> Pretrained:
    """From the tensors at `path`, and the `config.json` beside them if there is one."""
    with torch.random.fork_rng(devices=[]):
        original = _original(path if path.is_dir() else path.parent, tensors, config)
    try:
        tensors = under_timm_names(original.tensors)
        dim, theirs, patch, _ = tensors["patch_embed.proj.weight"].shape
        side = math.isqrt(patches := tensors["pos_embed"].shape[1] - ("cls_token" in tensors))
    except (KeyError, ValueError, IndexError) as error:
        raise UserError(f"{path} does not hold a timm or Hugging Face ViT; give one that does") from error
    if math.prod(grid := original.grid or (side, side)) != patches:
        raise UserError(
            f"{path} has {patches} positions for a grid of {grid}; give a ViT with no other tokens"
        )

    norm_after_pool = "fc_norm.weight" in original.tensors
    keys = {
        "kind": "vit",
        "depth": len({name.split(".")[1] for name in tensors if name.startswith("blocks.")}),
        "dim": dim,
        "patch": patch,
        "pool": "token" if "cls_token" in tensors and not norm_after_pool else "mean",
        "class_token": "cls_token" in tensors,
        "norm_after_pool": norm_after_pool,
    } | original.keys
    notes, size = [], (grid[0] * patch, grid[1] * patch)
    if original.run:
        _compare(
            path, original.run, tensors, keys, Shape(theirs, *size, 0), _remedy(config, "give a plain ViT")
        )
    else:
        notes.append("no config.json is beside it, so the recipe is trusted for what the tensors do not show")
    if not original.normalisation:
        notes.append("no file beside it gives its mean and std, so both are 0.5")
    mean_C, std_C = (
        torch.as_tensor(value).double().flatten() for value in original.normalisation or (0.5, 0.5)
    )
    mean_C, std_C = (value[:theirs].expand(theirs) for value in (mean_C, std_C))
    if channels == 1 < theirs:
        mean_C, std_C = _for_grey(tensors, mean_C, std_C)
    return Pretrained(tensors, keys, size, {"mean": mean_C.tolist(), "std": std_C.tolist()}, notes)


def _compare(
    path: Path,
    run: Callable[[Tensor], Tensor],
    tensors: dict[str, Tensor],
    keys: dict[str, Any],
    shape: Shape,
    remedy: str,
) -> None:
    """Our dense ViT must give the original's outputs, so no setting that we do not know of is dropped."""
    # With no head, the identity stands in for one.
    state = {"head.weight": torch.eye(keys["dim"]), "head.bias": torch.zeros(keys["dim"])} | tensors
    with torch.device("meta"):
        ours = build(
            ViTConfig(**keys), MoEConfig(experts=0), shape._replace(classes=len(state["head.bias"])), 0
        )
    wanted = ours.state_dict()
    if extra := sorted(state.keys() - wanted.keys()):
        raise UserError(f"{path} has {extra[0]}, for which this network has no place; {remedy}")
    if unlike := [name for name in wanted if name not in state or state[name].shape != wanted[name].shape]:
        raise UserError(f"{path} has no {unlike[0]} of the shape {list(wanted[unlike[0]].shape)}; {remedy}")
    ours.load_state_dict(state, assign=True)
    images = torch.randn(2, *shape[:3], generator=torch.Generator().manual_seed(0))
    with torch.random.fork_rng(devices=[]):
        found, expected = ours.eval()(images), run(images)
    if not is_same(found, expected):
        raise UserError(
            f"{path} computes something that pmoe's ViT does not, such as another pooling or norm; {remedy}"
        )


def _for_grey(tensors: dict[str, Tensor], mean_C: Tensor, std_C: Tensor) -> tuple[Tensor, Tensor]:
    """Makes the patch embedding answer a grey image as it would the same image in colour."""
    mean, std = mean_C.mean(0, keepdim=True), std_C.mean(0, keepdim=True)
    weight_DCYX = tensors["patch_embed.proj.weight"] / std_C[:, None, None]
    tensors["patch_embed.proj.weight"] = weight_DCYX.sum(1, keepdim=True) * std
    if (bias_D := tensors.get("patch_embed.proj.bias")) is not None:
        tensors["patch_embed.proj.bias"] = bias_D + weight_DCYX.sum((2, 3)) @ (mean - mean_C)
    return mean, std
