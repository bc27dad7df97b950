"""The reducer for a loop that is not pmoe's, where parameters may be replaced, go unused or drift apart."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from pmoe.engine.parallel.buckets import BackwardPass, Reducer
from pmoe.engine.parallel.compiling import part_bytes, split_graph
from pmoe.engine.parallel.groups import torch_group
from pmoe.engine.parallel.optimizer_state import watch_optimizers_of
from pmoe.engine.parallel.transport import is_native
from pmoe.errors import UserError
from pmoe.models.context import ParallelContext
from pmoe.models.layer import moe_layers
from pmoe.models.precision import autocasts_to_bf16

ATTRIBUTE = "_pmoe_reducer"
_REDUCERS: "weakref.WeakValueDictionary[int, ModelReducer]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


@torch.compiler.assume_constant_result
def _attach(number: int) -> bool:
    """The compiler calls this as it traces, and leaves it out of the graph."""
    _REDUCERS[number].attach()
    return True


class ModelReducer(Reducer):
    """Lives on the model, and is copied with it."""

    def __init__(
        self, model: nn.Module, context: ParallelContext, bf16_gradients: bool | None, overlaps: bool
    ) -> None:
        super().__init__(model, context)
        self.overlaps = overlaps
        self.bf16, self.follows_autocast = bool(bf16_gradients), bf16_gradients is None
        self.enabled, self.passes = context.world.size > 1, 0
        self.part_bytes = part_bytes(model) if self.enabled else 0
        self.__setstate__({})
        self.attach()
        # On a layer too, for callers of `forward_features` and the like.
        for module in (model, *list(moe_layers(model).values())[:1]):
            module.register_forward_pre_hook(self._before_forward)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"hooked": None, "witness": None, "current": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.hooked, self.number = WeakTensorKeyDictionary(), next(_NUMBERS)
        self.witness: tuple[str, nn.Parameter] | None = None
        """A hooked parameter. While the model still has it, none has been replaced."""
        _REDUCERS[self.number] = self

    def _before_forward(self, *_: Any) -> None:
        _attach(self.number)
        if self.part_bytes:
            split_graph(self.part_bytes)
        if self.follows_autocast and torch.is_grad_enabled():
            self.bf16 = autocasts_to_bf16()

    def attach(self) -> None:
        """Hooks the parameters, again if `to_empty`, a copy or a load has replaced them."""
        if self.witness:
            name, parameter = self.witness
            # A wrapper that came later may have changed the name.
            with suppress(AttributeError):
                if self.model.get_parameter(name) is parameter:
                    return
        for name, parameter in self.model.named_parameters():
            if parameter.is_floating_point() and not hasattr(parameter, "placements"):
                self.witness = name, parameter
                if parameter not in self.hooked:
                    # Frozen ones too, for when they are trained later.
                    trained = parameter.requires_grad
                    parameter.requires_grad_().register_post_accumulate_grad_hook(self.ready)
                    self.hooked[parameter] = True
                    parameter.requires_grad_(trained)
        watch_optimizers_of(self.model)

    @torch.no_grad()
    def finish(self, backward: BackwardPass, parameters: Sequence[nn.Parameter]) -> None:
        if not parameters:
            return
        self.passes += 1
        self._check_order(backward)
        has_gradient = [parameter.grad is not None for parameter in parameters]
        # Before any other collective, as another rank may have started them already.
        backward.start_waiting(set(parameters))
        dense = [parameter for parameter in parameters if parameter not in self.experts]
        # In passes 1, 2, 4 and so on, which costs nothing in the long run.
        if self.passes.bit_count() == 1:
            self._check_agreement(dense)
        used, overflow = self._survey(parameters, has_gradient)
        super().finish(backward, used)
        for parameter in set(parameters).difference(used):
            parameter.grad = None
        for kind in ([p for p in used if p not in self.experts], [p for p in used if p in self.experts]):
            for gradient in (parameter.grad for parameter in kind[:1] if parameter.grad is not None):
                gradient[(0,) * gradient.ndim].add_(overflow)

    def _check_order(self, backward: BackwardPass) -> None:
        """NCCL needs one order on all ranks, and a bucket that is held back falls behind the all-to-alls."""
        held = (parameter for bucket in backward.waiting for parameter in bucket.parameters)
        missing = next((p for p in held if p.requires_grad and p not in backward.arrived), None)
        if missing is None or self.context.experts.size == 1:
            return
        if is_native(torch_group(self.context.world), missing.device):
            raise UserError(
                f"{self._name(missing)} got no gradient in this pass, but did in the first, and the ranks "
                "could deadlock; call pmoe.parallelize with find_unused_parameters=True"
            )

    def _name(self, parameter: nn.Parameter) -> str:
        return next((name for name, p in self.model.named_parameters() if p is parameter), "a parameter")

    def _survey(
        self, parameters: Sequence[nn.Parameter], used: list[bool]
    ) -> tuple[list[nn.Parameter], Tensor]:
        """The parameters that any rank used. The others keep no gradient, as in one process.

        Also NaN if any rank's experts overflowed, and else 0, so that a GradScaler skips the step on all
        ranks.
        """
        report = torch.tensor([*used, 0], dtype=torch.float32).to(parameters[0].device, non_blocking=True)
        if self.context.experts.size > 1:
            gradients = [p.grad for p in parameters if p in self.experts and p.grad is not None]
            report[-1] = 0 * nn.utils.get_total_norm(gradients)
        report = self.context.world.sum(report)
        counts = used if all(used) else report[:-1].tolist()
        return [parameter for parameter, count in zip(parameters, counts, strict=True) if count], report[-1]

    @torch.no_grad()
    def _check_agreement(self, dense: list[nn.Parameter]) -> None:
        if not dense:
            return
        norms = torch.stack([torch.linalg.vector_norm(parameter, dtype=torch.float64) for parameter in dense])
        bounds = torch.stack([norms, -norms])
        dist.all_reduce(bounds, dist.ReduceOp.MAX, torch_group(self.context.world))
        if (differing := (bounds.sum(0) > 1e-7 * bounds[0]).nonzero()).numel():
            name = self._name(dense[differing[0]])
            raise UserError(
                f"the ranks hold different values of {name}. Clip with pmoe.clip_grad_norm_ alone, "
                "as torch's and an optimizer's own see only one rank's experts; "
                "and after pmoe.parallelize, load or initialise weights alike on all ranks"
            )


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """As DDP's: backward passes inside send no gradients, and the first one after it averages them all."""
    reducer = getattr(model, ATTRIBUTE, None)
    if reducer is None:
        raise UserError("pmoe.no_sync needs the model that pmoe.parallelize returned; give that")
    before, reducer.enabled = reducer.enabled, False
    try:
        yield
    finally:
        reducer.enabled = before
