"""What all experts share. E experts, L of them on this rank, G routing groups, S patches a group, D width."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pmoe import noise
from pmoe.errors import UserError
from pmoe.models.context import ParallelContext, ParallelModule
from pmoe.models.plan import Plan
from pmoe.models.step import new_salt
from pmoe.models.weights import SelfInitialising, fill, local

ONE_RANKS_STATE = (
    "as the state_dict() of a sharded model does; "
    "save pmoe.full_state_dict(model), or use torch.distributed.checkpoint"
)
DEFERRED = ContextVar("deferred", default=False)


@contextmanager
def deferred_experts() -> Iterator[None]:
    """Experts that are made inside start on the meta device, so that a rank can then make only its own."""
    token = DEFERRED.set(True)
    try:
        yield
    finally:
        DEFERRED.reset(token)


class Init(NamedTuple):
    """A tensor's first values. An expert's depend on its global index, and not on the layout."""

    means: tuple[float, ...] = (0,)
    """The experts take them in turn."""
    std: float = 0
    salt: int = 0

    @staticmethod
    def normal(std: float) -> "Init":
        return Init(std=std, salt=new_salt())


class _DivideGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, divisor: int) -> Tensor:
        ctx.divisor = divisor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.divisor, None


class Experts(ParallelModule, SelfInitialising):
    """This rank's experts. Every parameter and buffer starts with the dimension L."""

    additive = False
    """Slots are independent, and a patch's output is a sum over them, so a dispatcher may split the work."""
    needs_seeds = False
    is_awaited = False
    """The link is idle until these weights have gradients, so any that can be made early should be."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.count, self.width, self.local_experts = count, width, range(count)
        self.inits: dict[str, tuple[tuple[int, ...], Init]] = {}

    def add(self, name: str, shape: tuple[int, ...], init: Init, buffer: bool = False) -> None:
        """Registers a tensor that has this shape for each expert."""
        values = torch.empty(len(self.local_experts), *shape, device="meta" if DEFERRED.get() else None)
        if buffer:
            self.register_buffer(name, values)
        else:
            self.register_parameter(name, nn.Parameter(values))
        self.inits[name] = shape, init
        self._initialise(name)

    def _initialise(self, name: str) -> None:
        tensor, (shape, init) = getattr(self, name), self.inits[name]
        if tensor.is_meta:
            return
        values = torch.empty(len(self.local_experts), *shape, device="cpu")
        for row, expert in zip(values, self.local_experts, strict=True):
            row.fill_(init.means[expert % len(init.means)])
            if init.std:
                generator = torch.Generator().manual_seed(noise.fold(init.salt, expert))
                row += torch.randn(shape, generator=generator, device="cpu") * init.std
        fill(tensor, values, are_local_experts=True)

    def reset_parameters(self) -> None:
        for name in self.inits:
            self._initialise(name)

    def set_context(self, context: ParallelContext) -> None:
        if self.count % context.dispatcher.size:
            raise UserError(
                f"{self.count} experts cannot be split over {context.dispatcher.size} expert ranks"
            )
        mine = context.dispatcher.local_experts(self.count)
        if mine != self.local_experts:
            if len(self.local_experts) < self.count:
                raise UserError("this model's experts are sharded already, in another way; build it again")
            for name in self.inits:
                tensor = getattr(self, name)
                # In place, so that an optimizer which was made first still holds the right parameters.
                tensor.grad, tensor.data = None, tensor.data[mine.start : mine.stop].clone()
        self.context, self.local_experts = context, mine

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in self.inits if len(self.local_experts) == self.count else ():
            if hasattr(state.get(prefix + name), "placements") and not hasattr(
                getattr(self, name), "placements"
            ):
                raise UserError(f"{prefix}{name} holds only one rank's experts, {ONE_RANKS_STATE}")
        super()._load_from_state_dict(state, prefix, *rest)

    def usable(self, parameter: Tensor) -> Tensor:
        """What to compute with in its place.

        An expert's gradient is a sum over the ranks that sent it patches. It is divided by their number, so
        that a mean over replicas gives the mean over all ranks.
        """
        if (ranks := self.context.experts.size) > 1:
            return _DivideGradient.apply(local(parameter), ranks)
        return local(parameter)

    def forward(self, x_GSD: Tensor, plan: Plan) -> Tensor:
        """All ranks' experts on this rank's patches. FSDP2 has the weights gathered for this call."""
        return self.context.dispatcher(self, x_GSD, plan)

    def dispatch(self, x_GSD: Tensor, plan: Plan) -> list[Tensor]:
        """What `compute` takes after S, for all experts: each tensor is `[E, G, ...]`."""
        raise NotImplementedError

    def compute(self, patches: int, *inputs: Tensor) -> Tensor:
        """`[L, G, ...]`: the results of this rank's experts."""
        raise NotImplementedError

    def compute_in_parts(self, parts: int, like: Tensor) -> list[Callable[..., Tensor]]:
        """A `compute` for each of `split_evenly`'s parts of the local experts. Several only if `additive`."""
        return [self.compute]

    def combine(self, y: Tensor, plan: Plan, patches: int) -> Tensor:
        """`[G, ...]` from the results of all experts, `[E, G, ...]`."""
        raise NotImplementedError

    def serve(self, x_GSD: Tensor, plan: Plan) -> Tensor:
        """Dispatch, compute and combine, for a plan that names only this rank's experts."""
        patches = x_GSD.shape[1]
        return self.combine(self.compute(patches, *self.dispatch(x_GSD, plan)), plan, patches)


def expert_state(model: nn.Module) -> Iterator[tuple[str, Experts]]:
    """The names in the model's state dict of which a rank holds only its own rows, with their owners."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Experts):
            yield from ((f"{prefix}.{name}".lstrip("."), module) for name in module.inits)
