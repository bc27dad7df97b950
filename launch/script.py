"""`pmoe.train`: the trainer, from a script or a notebook."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map

from pmoe.data.loading.torch_dataset import from_torch
from pmoe.engine.checkpoints.export import open_network
from pmoe.engine.config.keys import Keys
from pmoe.engine.config.recipe import make_config, parse_overrides, recipe_keys
from pmoe.engine.config.sections import LOGGERS, TASKS, LogConfig
from pmoe.engine.monitoring.logger import Logger
from pmoe.engine.parallel.reducer import ATTRIBUTE
from pmoe.engine.runtime import signals
from pmoe.engine.runtime.world import join
from pmoe.engine.training.task import Task
from pmoe.errors import UserError
from pmoe.launch import discovery
from pmoe.models.layer import moe_layers
from pmoe.models.networks.config import NETWORKS
from pmoe.models.weights import keeping_modes
from pmoe.plugins import import_path, object_name


def train(
    recipe: str | Path,
    *overrides: str,
    model: nn.Module | Callable[..., nn.Module] | None = None,
    dataset: Any = None,
    task: Task | type[Task] | None = None,
    loggers: Sequence[Logger | type[Logger] | str] = (),
    amend: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """As the command `pmoe train`: trains, or resumes the run in `run.dir`. Under a launcher, call it on all
    ranks.

    Returns the closing evaluation, such as `{"split": "test", "accuracy": 0.9, "loss": 0.3, "count": 1000}`.
    Raises `pmoe.UserError` for a mistake and, once the run is saved, `pmoe.Stopped` for Ctrl-C or SIGTERM.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        *overrides: Such as `"train.epochs=1"`.
        model: In place of `model.kind`. A class is built as that key's are. Of a module a copy is trained,
            and the module itself gets the weights that were evaluated, at the end.
        dataset: In place of `data.shards`: a map-style dataset of `(image, target)`, of which a tenth is held
            out for testing; or a dict of them, with `train`, and any of `validation` and `test`.
        task: In place of `task.kind`: a `pmoe.Task`, or its class.
        loggers: Beside those of `log.loggers`: names, `pmoe.Logger`s, or their classes.
        amend: Resume with other `optim` keys or another schedule, and record it.
        quiet: Print no progress.
    """
    if wrong := [override for override in overrides if not isinstance(override, str)]:
        raise UserError(f'a {type(wrong[0]).__name__} is not an override; write text, as in "optim.lr=0.1"')
    loggers = [loggers] if isinstance(loggers, str | Logger | type) else loggers
    keys, changes = recipe_keys(str(recipe)), parse_overrides(overrides)
    named = _names(model, dataset, task)
    if twice := sorted(named.keys() & changes.keys()):
        raise UserError(f"{twice[0]} is set by an override and by an argument; remove one")
    if more := [
        each if isinstance(each, str) else import_path(each)
        for each in loggers
        if isinstance(each, str | type)
    ]:
        listed = LogConfig.model_validate(
            {"loggers": value} if (value := (keys | changes).get(LOGGERS.key)) is not None else {}
        )
        changes[LOGGERS.key] = [*listed.loggers, *more]
    config = make_config(keys, named | changes)
    if config.log.peak_tflops and (isinstance(model, nn.Module) or isinstance(task, Task)):
        raise UserError(
            "log.peak_tflops builds the network and its task again to count FLOPs; give their classes, "
            "or drop it"
        )
    objects = [each for each in loggers if not isinstance(each, str | type)]
    if not all(isinstance(each, Logger) for each in objects):
        raise UserError("loggers must be names, or subclasses of pmoe.Logger; give one of those")

    discovery.adopt()
    world = join(config.parallel)
    # Only now, as DeepSpeed chooses its device when it is imported.
    from pmoe.engine.training import job

    given = job.Given(
        model if isinstance(model, nn.Module) else None,
        None if dataset is None else from_torch(dataset, config.data, config.run.seed),
        task if isinstance(task, Task) else None,
        objects,
    )
    # Each step seeds torch's generator, on which the caller's next model or split must not depend.
    with signals.listening(), torch.random.fork_rng([world.device] if world.device.type == "cuda" else []):
        result = job.train(config, world, quiet, amend, given)
    if given.model is not None:
        with keeping_modes(given.model):
            open_network(Path(config.run.dir).expanduser(), into=given.model)
    return result


def _names(model: Any, dataset: Any, task: Any) -> Keys:
    """What stands for each in the run's recipe, by which a resume knows that it has the same."""
    keys = {}
    if isinstance(model, nn.Module):
        if any(hasattr(m, ATTRIBUTE) for m in model.modules()) or any(p.is_meta for p in model.parameters()):
            raise UserError(
                "pmoe.train shards the model itself; give it one with weights that is not parallel"
            )
        layers = [layer.config.model_dump(exclude_defaults=True) for layer in moe_layers(model).values()]
        trained = [(name, list(p.shape), p.requires_grad) for name, p in model.named_parameters()]
        keys[NETWORKS.key] = object_name(model, repr((model, layers, trained)))
    elif model is not None:
        keys[NETWORKS.key] = _path("model", model)
    if isinstance(task, Task):
        keys[TASKS.key] = object_name(task, repr(tree_map(_setting, vars(task))))
    elif task is not None:
        keys[TASKS.key] = _path("task", task)
    if dataset is not None:
        keys["data.shards"] = object_name(dataset)
    return keys


def _setting(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _path(argument: str, factory: Any) -> str:
    if not hasattr(factory, "__qualname__"):
        raise UserError(
            f"{argument} is a {type(factory).__name__}; give an nn.Module as model, and a pmoe.Task as task"
        )
    return import_path(factory)
