"""An Inductor pass that fixes the order of pmoe's collectives, and fills their waits."""

from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass

aten = torch.ops.aten
MATMULS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.convolution_backward.default)
COLLECTIVES = ("pmoe.sum.default", "pmoe.send.default", "pmoe.receive.default")


def _is_collective(node: fx.Node) -> bool:
    return str(node.target) in COLLECTIVES


def _fill_waits(graph: fx.Graph) -> None:
    """Matmuls that no collective needs, such as weight gradients, move to just before the next wait."""
    needed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if _is_collective(node) or not needed.isdisjoint(node.users):
            needed.add(node)
    moving: dict[fx.Node, None] = {}
    for node in list(graph.nodes):
        if node.target is torch.ops.pmoe.receive.default:
            for each in moving:
                node.prepend(each)
            moving = {}
        elif node not in needed and (node.target in MATMULS or moving.keys() & node.all_input_nodes):
            moving[node] = None


def _chain(graph: fx.Graph) -> None:
    """Ranks match collectives by their order, and Inductor's own choices can differ between ranks."""
    before = None
    for node in filter(_is_collective, graph.nodes):
        operator: Any = node.target
        node.args, before = (*node.args[: len(operator._schema.arguments) - 1], before), node


class _InOrder(CustomGraphPass):
    def __init__(self, others: Any) -> None:
        self.others = list(others) if isinstance(others, list | tuple) else [others] if others else []

    def __call__(self, graph: fx.Graph) -> None:
        for each in (*self.others, _fill_waits, _chain):
            each(graph)

    def uuid(self) -> Any:
        """For Inductor's cache, which None turns off."""
        theirs = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.others]
        return None if None in theirs else (Path(__file__).read_bytes(), *theirs)


def install() -> None:
    """For all later graphs of this process. A pass of the user's own runs first."""
    config: Any = torch._inductor.config
    if not isinstance(config.post_grad_custom_post_pass, _InOrder):
        config.post_grad_custom_post_pass = _InOrder(config.post_grad_custom_post_pass)
    # It would move the matmuls back.
    config.reorder_for_peak_memory = False
