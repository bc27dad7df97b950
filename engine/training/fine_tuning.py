"""Which parameters are trained, and how fast: `train.freeze`, `optim.lr_scales` and `optim.layer_decay`."""

import re
from fnmatch import fnmatchcase

from torch import nn

from pmoe.engine.config.sections import OptimConfig, TrainConfig
from pmoe.errors import UserError
from pmoe.models.layer import moe_layers


def _covers(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _matching(network: nn.Module, key: str, pattern: str) -> set[nn.Parameter]:
    """Those whose own name matches, or that of a module which holds them."""
    named = list(network.named_parameters(remove_duplicate=False))
    found = {p for name, p in named if _covers(pattern, name)}
    if pattern == "head" and callable(get_classifier := getattr(network, "get_classifier", None)):
        # timm's networks also call it `fc` and `classifier`, and a distilled one has two.
        heads = get_classifier()
        found |= set(nn.ModuleList(heads if isinstance(heads, tuple) else [heads]).parameters())
    # The dense baseline of any recipe is allowed.
    if not found and (moe_layers(network) or not re.search("router|expert|shared", pattern)):
        inside = f"*.{pattern}"
        if any(_covers(inside, name) for name, _ in named):
            raise UserError(f"{key}: {pattern!r} matches no whole name; did you mean {inside!r}?")
        parts = dict.fromkeys(re.sub(r"^([^.]+(\.\d+)?).*", r"\1", name) for name, _ in named)
        raise UserError(f"{key}: {pattern!r} matches no parameter; this network has {', '.join(parts)}")
    return found


def freeze[NetworkT: nn.Module](network: NetworkT, train: TrainConfig) -> NetworkT:
    """A frozen BatchNorm is left in evaluation mode, so that its statistics stay too."""
    frozen, spared = (
        set[nn.Parameter]().union(*(_matching(network, f"train.{key}", pattern) for pattern in patterns))
        for key, patterns in (("freeze", train.freeze), ("unfreeze", train.unfreeze))
    )
    frozen -= spared
    if frozen and not any(p.requires_grad and p not in frozen for p in network.parameters()):
        raise UserError("train.freeze leaves nothing to train; name some part in train.unfreeze")
    for parameter in frozen:
        parameter.requires_grad_(False)
    for module in network.modules():
        own = set(module.parameters(recurse=False))
        if hasattr(module, "running_var") and own and own <= frozen:
            module.training = False
    return network


def learning_rate_scales(network: nn.Module, optim: OptimConfig) -> dict[nn.Parameter, float]:
    """The factors of all patterns that match are multiplied, with that of the layer."""
    scales = dict.fromkeys(network.parameters(), 1.0)
    if optim.layer_decay < 1:
        depths = _depths(network)
        top = max(depths.values())
        scales = {
            p: optim.layer_decay ** (top - depths.get(name, top)) for name, p in network.named_parameters()
        }
    for pattern, factor in sorted(optim.lr_scales.items()):
        for parameter in _matching(network, "optim.lr_scales", pattern):
            scales[parameter] *= factor
    return scales


def _depths(network: nn.Module) -> dict[str, int]:
    """Each parameter's layer, as timm counts them."""
    if not callable(matcher := getattr(network, "group_matcher", None)):
        raise UserError(
            "optim.layer_decay needs a network that names its layers in a group_matcher(), as timm's do; "
            "use optim.lr_scales"
        )
    from timm.models import group_parameters

    return group_parameters(network, matcher(coarse=False), reverse=True)
