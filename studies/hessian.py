"""The curvature of a task's loss around trained weights, as in Rokah et al. 2026. P parameters."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from pmoe import folders
from pmoe.engine.runtime import signals
from pmoe.engine.training.task import Task
from pmoe.errors import Stopped, UserError
from pmoe.models.layer import moe_layers
from pmoe.models.monitor import gates
from pmoe.studies import plots
from pmoe.studies.tables import Row
from pmoe.studies.trained import Inputs, Trained

VERSION = 1
PROBES = 100
TOLERANCE = 1e-4
DISTANCES = [round(0.05 * place, 2) for place in range(-10, 11)]


class Curvature:
    """Of the mean loss over some batches, by the trainable parameters of a network in evaluation mode."""

    def __init__(self, network: nn.Module, task: Task, batches: Sequence[Inputs]) -> None:
        self.network, self.task, self.batches = network, task, batches
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.images, self.device = sum(len(inputs.images) for inputs in batches), batches[0][0].device
        self.bar = tqdm(disable=True)

    def _parts(self, vector_P: Tensor) -> list[Tensor]:
        parts = vector_P.to(self.device).split(self.sizes)
        return [part.view(p.shape) for part, p in zip(parts, self.parameters, strict=True)]

    def _loss(self, inputs: Inputs) -> Tensor:
        """As it is evaluated, if the task does that, and otherwise as it is trained."""
        loss_B = self.task.metrics(self.network, *inputs).get("loss")
        return (self.task.loss(self.network, *inputs) if loss_B is None else loss_B).sum() / self.images

    def times(self, vector_P: Tensor) -> Tensor:
        """The Hessian's product with a vector."""
        if signals.received():
            raise Stopped(signals.received(), "stopped while measuring a Hessian")
        parts, total_P = self._parts(vector_P), torch.zeros(len(vector_P), device=self.device)
        for inputs in self.batches:
            # The fused attention kernels have no second derivative.
            with sdpa_kernel(SDPBackend.MATH):
                loss = self._loss(inputs)
            first = torch.autograd.grad(loss, self.parameters, create_graph=True, materialize_grads=True)
            slope = torch.stack([(grad * part).sum() for grad, part in zip(first, parts, strict=True)]).sum()
            second = torch.autograd.grad(slope, self.parameters, materialize_grads=True)
            total_P += torch.cat([grad.flatten() for grad in second])
        self.bar.update()
        return total_P.cpu()

    def top(self, count: int) -> tuple[list[float], Tensor]:
        """The largest eigenvalues, in descending order, and the first one's unit eigenvector."""
        size = sum(self.sizes)
        if count >= size:
            raise UserError(f"--top {count} is too many for a model of {size} parameters; lower it")
        start_P = F.normalize(torch.randn(size, generator=torch.Generator().manual_seed(0)), dim=0)
        # ARPACK's test of convergence is absolute for small values, and a fitted training set has those.
        scale = float(self.times(start_P).double().norm())
        if not scale:
            return [0.0] * count, start_P
        operator = LinearOperator(
            (size, size), lambda v: (self.times(torch.tensor(v).view(-1)) / scale).numpy(), dtype=np.float32
        )
        values, vectors = eigsh(operator, count, which="LA", v0=start_P.numpy(), tol=TOLERANCE)
        order = np.argsort(-values)
        return (values[order] * scale).tolist(), torch.from_numpy(vectors[:, order[0]].copy())

    def trace(self, probes: int = PROBES) -> tuple[float, float]:
        """Hutchinson's estimate, and its standard error."""
        generator, estimates = torch.Generator().manual_seed(0), []
        for _ in range(probes):
            signs_P = torch.randint(2, (sum(self.sizes),), generator=generator) * 2.0 - 1
            estimates.append(float(signs_P.double() @ self.times(signs_P).double()))
        return float(np.mean(estimates)), float(np.std(estimates, ddof=1)) / math.sqrt(probes)

    def _loss_and_choices(self) -> tuple[float, list[Tensor]]:
        total, choices = 0.0, []
        layers = moe_layers(self.network).values()
        for inputs in self.batches:
            total += float(self._loss(inputs))
            choices += [
                gates(layer.routing) > 0 for layer in layers if layer.routing and layer.router.is_sparse
            ]
        return total, choices

    @torch.no_grad()
    def along(self, direction_P: Tensor, distances: Sequence[float] = DISTANCES) -> list[Row]:
        """The loss on a line, and the patches whose experts change there, which the Hessian cannot see."""
        trained, parts = [p.clone() for p in self.parameters], self._parts(direction_P)
        _, before = self._loss_and_choices()
        patches, rows = sum(taken[..., 0].numel() for taken in before), []
        try:
            for distance in distances:
                for parameter, value, part in zip(self.parameters, trained, parts, strict=True):
                    parameter.copy_(value + distance * part)
                loss, now = self._loss_and_choices()
                flips = sum(int((a != b).any(2).sum()) for a, b in zip(before, now, strict=True))
                rows.append(
                    {"distance": distance, "loss": loss, "flips": flips, "flip_share": flips / (patches or 1)}
                )
        finally:
            for parameter, value in zip(self.parameters, trained, strict=True):
                parameter.copy_(value)
        return rows


def analyse(run: Trained, out: Path, images: int, count: int, probes: int, batch_size: int) -> dict[str, Any]:
    """Writes `hessian.json` and `hessian.png` in `out`, and gives the former's contents."""
    result: dict[str, Any] = {"version": VERSION, "step": run.step}
    figure, (loss_axes, flip_axes) = plots.panels(2)
    for split in ("train", "test"):
        curvature = Curvature(run.network, run.task, run.batches(run.sample(split, images), batch_size))
        with tqdm(desc=split, unit=" products", disable=None, leave=False) as curvature.bar:
            values, direction_P = curvature.top(count)
            trace, error = curvature.trace(probes)
        line = curvature.along(direction_P)
        result[split] = {
            "images": curvature.images,
            "eigenvalues": values,
            "trace": trace,
            "trace_error": error,
            "line": line,
        }
        loss_axes.plot(DISTANCES, [row["loss"] for row in line], marker="o", label=split)
        flip_axes.plot(DISTANCES, [100 * row["flip_share"] for row in line], marker="o")
    for axes, label in ((loss_axes, "loss"), (flip_axes, "patches routed differently, %")):
        axes.set(xlabel="distance along the top eigenvector", ylabel=label)
    loss_axes.legend()
    folders.write(out / "hessian.json", json.dumps(result, indent=2) + "\n")
    folders.write(out / "hessian.png", plots.render(figure))
    return result
