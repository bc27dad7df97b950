"""Turning a dense model's MLPs into experts (Komatsuzaki et al. 2023)."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from pmoe.errors import UserError
from pmoe.models.config import MoEConfig
from pmoe.models.experts.base import deferred_experts
from pmoe.models.experts.mlp import MlpExperts
from pmoe.models.layer import MoE, allow_checkpointing_under_compile, layer_config
from pmoe.models.mlp_wiring import DenseForm, Wiring, is_linear, linears_of, recognise
from pmoe.models.routers.base import Router


def upcycle[ModelT: nn.Module](
    model: ModelT,
    patterns: str | Sequence[str],
    experts: int | None = None,
    router: str | type[Router] | None = None,
    *,
    config: MoEConfig | None = None,
    redraw: float = 0,
    **keys: Any,
) -> ModelT:
    """Replaces MLPs, in place, by MoE layers whose experts start as copies. Returns the model.

    The layers keep the MLP's activation, gating, dropout, dtype and device. By default each patch takes its
    top 2 experts, none is dropped, and its gates sum to one, so the model computes what it did. Other routers
    get `renormalise=True` where they have that key; expert choice then changes only the patches that no
    expert took.

    Args:
        model: From timm, transformers, torchvision or anywhere else.
        patterns: Glob patterns on the names of modules, such as `"blocks.*[13579].mlp"`. Each must name an
            MLP, or an `nn.Sequential` that has one among its layers.
        experts: How many. Default: 8. With 0 the model stays dense.
        router: As for `pmoe.MoE`. Default: `top_k`.
        config: A recipe's `moe` section, taken as it is, in place of `experts`, `router` and `keys`.
        redraw: The share of each expert's hidden units that is drawn anew, so that the experts differ.
        **keys: Any `moe` key of a recipe; and `patches` and `total_steps`, as for `pmoe.MoE`.
    """
    options: dict[str, Any] = {name: keys.pop(name) for name in ("patches", "total_steps") if name in keys}
    if config is None:
        if router is None and experts == 1:
            keys.setdefault("k", 1)
        config = layer_config(None, experts, router or "top_k", keys).function_preserving()
    else:
        layer_config(config, experts, router, keys)
    if config.hidden:
        raise UserError("experts that are copies have their MLP's hidden size; remove moe.hidden")
    if not 0 <= redraw <= 1:
        raise UserError(f"redraw={redraw} is no share; give 0 to 1")

    # All are checked before any is replaced.
    found = [_locate(model, name) for name in _matches(model, patterns)]
    # An MLP that stands in several places becomes one layer.
    layers: dict[nn.Module, MoE] = {}
    for names, mlp, wiring in found if config.experts else []:
        for name in names[1:]:
            model.set_submodule(name, nn.Identity())
        if (first := linears_of(mlp)[0]) not in layers:
            layers[first] = _copy_into(layer_like(mlp, wiring, config, **options), mlp, wiring, redraw)
        model.set_submodule(names[0], layers[first])
    allow_checkpointing_under_compile()
    return model


def _matches(model: nn.Module, patterns: str | Sequence[str]) -> list[str]:
    """The outermost modules that match."""
    names, chosen = [name for name, _ in model.named_modules(remove_duplicate=False) if name], set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (matching := {name for name in names if fnmatchcase(name, pattern)}):
            likely = [name for name in names if len(linears_of(model.get_submodule(name))) in (2, 3)]
            likely = [name for name in likely if re.search("mlp|ffn|feed", name, re.IGNORECASE)] or likely
            raise UserError(
                f"no module matches {pattern!r}; name MLPs, such as {', '.join(likely[:3]) or 'none here'}"
            )
        chosen |= matching
    return [name for name in names if name in chosen and not any(name.startswith(f"{o}.") for o in chosen)]


def _locate(model: nn.Module, name: str) -> tuple[list[str], nn.Module, Wiring]:
    """The modules that make up the MLP at this name, the MLP as one module, and its wiring."""
    module = model.get_submodule(name)
    if isinstance(module, MoE):
        raise UserError(f"{name} has experts already; leave it out of the pattern")
    if wiring := recognise(module):
        return [name], module, wiring
    if isinstance(module, nn.Sequential):
        children = list(module._modules)
        places = [place for place, child in enumerate(module) if is_linear(child)]
        span = slice(min(places, default=0), max(places, default=0) + 1)
        if wiring := recognise(mlp := nn.Sequential(*list(module)[span]).train(module.training)):
            return [f"{name}.{child}" for child in children[span]], mlp, wiring
    parts = ", ".join(type(child).__name__ for child in module.children()) or "no layers"
    raise UserError(
        f"{name} ({type(module).__name__}, with {parts}) is not an MLP that experts can copy: two linear "
        "layers "
        "around an activation, or a gated form, with no norm or residual; name another module"
    )


def layer_like(mlp: nn.Module, wiring: Wiring, config: MoEConfig, **options: Any) -> MoE:
    """With experts of the MLP's form, which are still on the meta device."""
    linears = linears_of(mlp)
    weights = wiring.weights(linears)
    (dim, _), (hidden, out_dim) = weights["w1"].shape, weights["w2"].shape
    with deferred_experts():
        layer = MoE(
            dim,
            config.hidden or hidden,
            config=config,
            activation=wiring.activation,
            gated=wiring.gated,
            bias=any(linear.bias is not None for linear in linears),
            dropout=wiring.dropout,
            output_dropout=wiring.output_dropout,
            out_dim=out_dim,
            channels_first=isinstance(linears[0], nn.Conv2d),
            **options,
        )
    names = tuple(name for name, module in mlp.named_modules() if is_linear(module))
    layer.dense_form = DenseForm(names, Wiring(wiring.first, wiring.second, gate_last=wiring.gate_last))
    return layer


def _copy_into(layer: MoE, mlp: nn.Module, wiring: Wiring, redraw: float) -> MoE:
    linears = linears_of(mlp)
    weights, like = wiring.weights(linears), linears[0].weight
    copies = {
        name: weights[name].expand(layer.experts.count, *weights[name].shape) for name in layer.experts.inits
    }
    layer.experts.load_state_dict(
        {name: value.clone(memory_format=torch.contiguous_format) for name, value in copies.items()},
        assign=True,
    )
    assert isinstance(layer.experts, MlpExperts)
    layer.experts.redraw(redraw)
    layer.to(like.device, like.dtype).train(mlp.training)
    for name, parameter in layer.experts.named_parameters():
        source = linears[wiring.first[0] if name.endswith("1") else wiring.second]
        parameter.requires_grad_(
            (source.weight if name.startswith("w") or source.bias is None else source.bias).requires_grad
        )
    if layer.shared is not None:
        # It starts by adding nothing.
        nn.init.zeros_(layer.shared.fc2.weight)
    return layer
