"""What `torch.compile` needs in order to keep communication in order, and beside the computing."""

from typing import Any

import torch

from pmoe.engine.parallel.buckets import bucket_values

MAX_GRAPHS = 6
"""Each is compiled apart, and its edges stop fusion."""


@torch.compiler.assume_constant_result
def _split_graph(part_bytes: int) -> bool:
    """The compiler calls this as it traces, and leaves it out of the graph."""
    from torch._dynamo.backends.distributed import DDPOptimizer
    from torch._dynamo.symbolic_convert import InstructionTranslator

    class Splitter(DDPOptimizer):
        def add_param(self, bucket: Any, param: Any, name: str) -> None:
            """Torch counts a weight's storage, which under ZeRO is that of all weights."""
            size = bucket.size
            super().add_param(bucket, param, name)
            bucket.size = size + param.numel() * param.element_size()

    output: Any = InstructionTranslator.current_tx().output
    is_split = isinstance(getattr(output.compiler_fn, "__self__", None), DDPOptimizer)
    if torch.is_grad_enabled() and torch._dynamo.config.optimize_ddp and not output.export and not is_split:
        output.compiler_fn = Splitter(part_bytes, output.compiler_fn, part_bytes).compile_fn
    return True


def part_bytes(model: torch.nn.Module) -> int:
    """The parameters of one part of a split graph."""
    return 4 * max(bucket_values(), sum(parameter.numel() for parameter in model.parameters()) // MAX_GRAPHS)


def split_graph(part_bytes: int) -> None:
    """One graph gives all its gradients at its end. So the one that is being traced is cut, as DDP's is."""
    if torch.compiler.is_dynamo_compiling():
        _split_graph(part_bytes)


def keep_collectives_in_order() -> None:
    # Only now, as importing Inductor takes a second.
    from pmoe.engine.parallel import graph_order

    graph_order.install()
