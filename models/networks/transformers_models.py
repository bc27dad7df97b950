"""A transformers model: what it computes, what it expects, and its weights under timm's names."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

PREPROCESSOR = "preprocessor_config.json"
PLAIN_VITS = ("vit", "vit_mae", "vit_msn", "deit")
TOLERANCE = 1e-3
"""Of the outputs' size. Rounding stays far below it."""
# From the names in transformers' files and in its version 5 modules.
RENAMES = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"\.layernorm_before": ".norm1",
    r"\.layernorm_after": ".norm2",
    r"\.layer_scale([12])\.lambda1": r".ls\1.gamma",
    r"\.attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)": r".attn.\1",
    r"\.attention\.(output\.dense|o_proj)": ".attn.proj",
    r"\.intermediate\.dense|\.mlp\.weights_in": ".mlp.fc1",
    r"\.output\.dense|\.mlp\.weights_out": ".mlp.fc2",
    r"^(layernorm|fc_norm)": "norm",
    r"^classifier": "head",
}
RESNET_RENAMES: dict[str, Any] = {
    r"^resnet\.": "",
    r"^embedder\.embedder\.convolution": "conv1",
    r"^embedder\.embedder\.normalization": "bn1",
    r"^encoder\.stages\.(\d+)\.layers": lambda stage: f"layer{int(stage[1]) + 1}",
    r"\.layer\.(\d+)\.convolution": lambda layer: f".conv{int(layer[1]) + 1}",
    r"\.layer\.(\d+)\.normalization": lambda layer: f".bn{int(layer[1]) + 1}",
    r"\.shortcut\.convolution": ".downsample.0",
    r"\.shortcut\.normalization": ".downsample.1",
    r"^classifier\.1": "fc",
}
UNUSED_IN_CLASSIFYING = ("pooler.", "embeddings.mask_token")
SIZES = {192: "tiny", 384: "small", 768: "base", 1024: "large", 1280: "huge", 1536: "giant"}


class TransformersModel(NamedTuple):
    config: Any
    tensors: dict[str, Tensor]
    run: Callable[[Tensor], Tensor]
    """Gives its logits or, if it has no head, what a head would take."""
    input_size: tuple[int, int, int]
    preprocessing: dict[str, Any]
    """Under timm's names. Empty if no file gives it."""


def open_transformers(folder: Path, tensors: dict[str, Tensor], types: tuple[str, ...]) -> TransformersModel:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.model_type not in types:
        raise ValueError(f"it is a {config.model_type} model")
    # MAE's encoder would otherwise hide most patches.
    config.mask_ratio, has_head = 0.0, any(name.startswith("classifier.") for name in tensors)
    mapping: Any = (
        transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING if has_head else transformers.MODEL_MAPPING
    )
    model, loading = mapping[type(config)].from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(name for name in loading["missing_keys"] if "pooler." not in name):
        raise ValueError(f"its weights lack {missing[0]}")

    def run(images: Tensor) -> Tensor:
        output = model(images)
        if has_head:
            return output.logits
        return (
            output.pooler_output.flatten(1)
            if config.model_type == "resnet"
            else output.last_hidden_state[:, 0]
        )

    size = getattr(config, "image_size", 224)
    sides = size if isinstance(size, list | tuple) else [size] * 2
    inputs = _preprocessing(folder, config.num_channels) if (folder / PREPROCESSOR).is_file() else {}
    return TransformersModel(config, model.state_dict(), run, (config.num_channels, *sides), inputs)


def _preprocessing(folder: Path, channels: int) -> dict[str, Any]:
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    # Whatever its settings, the processor is an affine map, which black and white give away.
    pixels = [torch.full((channels, 8, 8), value, dtype=torch.uint8) for value in (0, 255)]
    black_C, white_C = processor(pixels, return_tensors="pt").pixel_values[:, :, 0, 0].double()
    crop_pct = getattr(processor, "crop_pct", None) or 1.0
    if getattr(processor, "do_center_crop", False):
        scaled = processor.size.get("shortest_edge") or processor.size["height"]
        crop_pct = processor.crop_size["height"] / scaled
    return {
        "mean": (-black_C / (white_C - black_C)).tolist(),
        "std": (1 / (white_C - black_C)).tolist(),
        "crop_pct": crop_pct,
        "crop_mode": "center" if processor.size.get("shortest_edge") else "squash",
        "interpolation": "bicubic" if processor.resample == 3 else "bilinear",
    }


def _renamed(tensors: dict[str, Tensor], renames: dict[str, Any]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        if not name.startswith(UNUSED_IN_CLASSIFYING):
            renamed[name] = tensor.float() if tensor.is_floating_point() else tensor
    return renamed


def under_timm_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those of a ViT or a ResNet."""
    if any("embedder.embedder." in name for name in tensors):
        return _renamed(tensors, RESNET_RENAMES)
    ours = _renamed(tensors, RENAMES)
    # A layer with no bias is one whose bias is 0.
    for name, weight in list(ours.items()):
        if name.endswith(".weight"):
            ours.setdefault(f"{name.removesuffix('weight')}bias", torch.zeros(len(weight)))
    for name in [name for name in ours if ".attn.q." in name]:
        parts = [ours.pop(name.replace(".q.", f".{part}.")) for part in "qkv"]
        ours[name.replace(".q.", ".qkv.")] = torch.cat(parts)
    return ours


def timm_kind(config: dict[str, Any]) -> str | None:
    """The `model.kind` for the weights that a `config.json` describes, where that can be told."""
    if "architecture" in config:
        return f"timm:{config['architecture']}"
    if config.get("model_type") == "resnet":
        convs = 3 if config.get("layer_type") == "bottleneck" else 2
        return f"timm:resnet{2 + convs * sum(config.get('depths', ()))}"
    size, patch = SIZES.get(config.get("hidden_size", 0)), config.get("patch_size")
    if size and config.get("model_type") == "dinov2":
        return f"timm:vit_{size}_patch{patch}_dinov2"
    return f"timm:vit_{size}_patch{patch}_224" if size and config.get("model_type") in PLAIN_VITS else None


def is_same(found: Tensor, expected: Tensor) -> bool:
    """Whether two networks' outputs differ by no more than rounding."""
    return found.shape == expected.shape and bool(
        (found - expected).abs().max() <= TOLERANCE * expected.abs().max()
    )
