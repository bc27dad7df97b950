"""Reading a timm or Hugging Face ViT under our names. Only JSON and safetensors, so nothing is unpickled."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pmoe.engine.export import CONFIG, WEIGHTS, read_json, read_tensors
from pmoe.errors import UserError

PREPROCESSOR = "preprocessor_config.json"
# From transformers' names, in its files and in its version 5 modules, to timm's, which are ours.
RENAMES = {
    r"^vit\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"\.layernorm_before": ".norm1",
    r"\.layernorm_after": ".norm2",
    r"\.attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)": r".attn.\1",
    r"\.attention\.(output\.dense|o_proj)": ".attn.proj",
    r"\.intermediate\.dense": ".mlp.fc1",
    r"\.output\.dense": ".mlp.fc2",
    r"^layernorm": "norm",
    r"^classifier": "head",
}
UNUSED_IN_CLASSIFYING = ("pooler.", "embeddings.mask_token")


class Pretrained(NamedTuple):
    tensors: dict[str, Tensor]
    keys: dict[str, Any]
    """The `model` keys that the files settle."""
    grid: tuple[int, int]
    mean: list[float]
    std: list[float]
    normalisation_known: bool


def download(name: str) -> Path:
    """The weights of `owner/model` or `owner/model@revision`, in the hub's cache beside their settings."""
    from huggingface_hub import errors, hf_hub_download

    repo, _, revision = name.partition("@")
    try:
        folder = Path(hf_hub_download(repo, CONFIG, revision=revision or None)).parent
        # The folder is named for its commit, so all files come from that one.
        if "model_type" in _settings(folder):
            with suppress(errors.RemoteEntryNotFoundError):
                hf_hub_download(repo, PREPROCESSOR, revision=folder.name)
        return Path(hf_hub_download(repo, WEIGHTS, revision=folder.name))
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        cause = " ".join(str(error).split()[:25])
        raise UserError(
            f"cannot get {CONFIG} and {WEIGHTS} of {name} from the Hugging Face hub ({cause}); "
            "check the name, or download them and give their folder"
        ) from error


def _settings(folder: Path) -> dict[str, Any]:
    """What transformers or timm saved beside the weights, if anything."""
    settings = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    family = str(settings.get("architecture", "vit")).partition("_")[0]
    family, activation = settings.get("model_type", family), settings.get("hidden_act", "gelu")
    if family not in ("vit", "deit") or activation != "gelu":
        found = f"a {family} model" if activation == "gelu" else f"a {family} model with {activation}"
        raise UserError(f"{folder} holds {found}; train.init takes a plain ViT with GELU, or a pmoe model")
    return settings


def _under_our_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    ours = {}
    for name, tensor in tensors.items():
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if not name.startswith(UNUSED_IN_CLASSIFYING):
            ours[name] = tensor
    for name in [name for name in ours if ".attn.q." in name]:
        parts = [ours.pop(name.replace(".q.", f".{part}.")) for part in "qkv"]
        ours[name.replace(".q.", ".qkv.")] = torch.cat(parts)
    return ours


def read_pretrained(path: Path, channels: int) -> Pretrained:
    """`path` is a safetensors file, or the folder of a `model.safetensors`."""
    file = path / WEIGHTS if path.is_dir() else path
    settings = _settings(file.parent)
    if file.suffix != ".safetensors" or not file.is_file():
        raise UserError(
            f"train.init={path} has no safetensors weights, and other formats can run code as they load; "
            "convert a file that you trust with safetensors.torch.save_file"
        )
    try:
        tensors = _under_our_names(read_tensors(file))
        dim, theirs, patch, _ = tensors["patch_embed.proj.weight"].shape
        patches = tensors["pos_embed"].shape[1] - ("cls_token" in tensors)
    except (KeyError, ValueError, IndexError) as error:
        raise UserError(f"{file} does not hold a timm or Hugging Face ViT; give one that does") from error
    if (side := math.isqrt(patches)) ** 2 != patches:
        raise UserError(f"{file} has {patches} patch positions, not a square grid; give a plain, square ViT")

    keys = {
        "kind": "vit",
        "depth": len({name.split(".")[1] for name in tensors if name.startswith("blocks.")}),
        "dim": dim,
        "patch": patch,
        "pool": "token" if "cls_token" in tensors else "mean",
    }
    if "model_type" in settings:
        keys |= {"heads": settings.get("num_attention_heads"), "norm_eps": settings.get("layer_norm_eps")}
        given = read_json(file.parent / PREPROCESSOR) if (file.parent / PREPROCESSOR).is_file() else {}
        mean, std = (
            (given.get("image_mean"), given.get("image_std")) if given.get("do_normalize", 1) else (0, 1)
        )
    else:
        keys["heads"] = settings.get("model_args", {}).get("num_heads")
        mean, std = (settings.get("pretrained_cfg", {}).get(key) for key in ("mean", "std"))
    known = mean is not None and std is not None
    mean_C, std_C = (torch.tensor(value if known else 0.5).double().expand(theirs) for value in (mean, std))
    if channels == 1 < theirs:
        mean_C, std_C = _for_grey(tensors, mean_C, std_C)
    stated = {key: value for key, value in keys.items() if value is not None}
    return Pretrained(tensors, stated, (side, side), mean_C.tolist(), std_C.tolist(), known)


def _for_grey(tensors: dict[str, Tensor], mean_C: Tensor, std_C: Tensor) -> tuple[Tensor, Tensor]:
    """Makes the patch embedding answer a grey image as it would the same image in colour."""
    mean, std = mean_C.mean(0, keepdim=True), std_C.mean(0, keepdim=True)
    weight_DCYX = tensors["patch_embed.proj.weight"] / std_C[:, None, None]
    tensors["patch_embed.proj.weight"] = weight_DCYX.sum(1, keepdim=True) * std
    if (bias_D := tensors.get("patch_embed.proj.bias")) is not None:
        tensors["patch_embed.proj.bias"] = bias_D + weight_DCYX.sum((2, 3)) @ (mean - mean_C)
    return mean, std
