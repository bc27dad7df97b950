"""What is learnt: a task owns its targets, its loss and its metrics. B images."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from pmoe import noise
from pmoe.data.info import DataInfo
from pmoe.engine.config.sections import TASKS, Config, TaskConfig

Loss = Callable[[nn.Module, Tensor, Tensor, Tensor], Tensor]


class Phase(NamedTuple):
    """A part of a run, in which `loss` trains these parameters and the others stay as they are."""

    parameters: Iterable[nn.Parameter]
    loss: Loss


class Task:
    """The base of all tasks. A subclass gives `loss`, and calls the model as it likes.

    Its constructor may take any of `config` (its keys, as an instance of its attribute `Config`), `info` (the
    data's size, classes, mean and std) and `train` (that section of the recipe).
    """

    Config: ClassVar[type[TaskConfig]] = TaskConfig
    metric = "loss"
    """The one of `metrics` by which the best checkpoint is chosen, and a sweep compares its runs."""
    higher_is_better = False
    collected: ClassVar[tuple[str, ...]] = ()
    """Those of `metrics` that are not averaged, but go to `summarise`. They may have more dimensions."""

    def targets(self, labels: Tensor) -> Tensor:
        """From the data's labels.

        With `data.mixup` or `data.cutmix`, whole numbers then become probabilities, and others blend.
        """
        return labels

    def loss(self, model: nn.Module, images: Tensor, targets: Tensor, seeds: Tensor) -> Tensor:
        """`[B]`: each image's loss, without the routers'. It runs under autocast, and may be compiled.

        The images are normalised. Noise that `pmoe.noise` draws from their seeds is the same on any layout.
        """
        raise NotImplementedError

    def metrics(self, model: nn.Module, images: Tensor, targets: Tensor, seeds: Tensor) -> dict[str, Tensor]:
        """`[B]` by name, in evaluation. Each is averaged over a split, and logged as `eval/NAME`."""
        return {"loss": self.loss(model, images, targets, seeds)}

    def summarise(self, classes: Sequence[str], collected: dict[str, Tensor]) -> dict[str, Any]:
        """Figures that are no mean over images, from the `collected` values of a whole split, on the CPU.

        Numbers are logged. Anything else is only printed, by `pmoe eval`.
        """
        return {}

    def phases(self, model: nn.Module) -> list[Phase]:
        """One; or two, of which the first lasts for `train.router_epochs`."""
        return [Phase(model.parameters(), self.loss)]


def make_task(config: Config, info: DataInfo) -> Task:
    offered = {"config": config.task, "info": info, "train": config.train}
    return TASKS.create(config.task_name(info.multi_label), offered)


def evaluation_seeds(ids_B: Tensor) -> Tensor:
    """An image has the same in every evaluation, so that figures which need noise can be compared."""
    return noise.image_seeds(0, -1, ids_B.clamp(min=0))
