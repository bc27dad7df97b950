"""From a YAML recipe and `key=value` overrides to a checked `Config`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from pmoe.engine.config import run_files
from pmoe.engine.config.keys import CHOOSERS, FIELDS, TEXT_KEYS, Keys, flatten, section_of
from pmoe.engine.config.sections import LOGGERS, TASKS, Config, LogConfig
from pmoe.engine.config.yaml_text import read_value, read_yaml
from pmoe.errors import UserError
from pmoe.models.config import ROUTERS
from pmoe.models.networks.config import NETWORKS
from pmoe.section import Section, explain, refuse_switch, suggest

SHIPPED = Path(__file__).parents[2] / "configs"
LENGTHS = {"train.epochs", "train.steps"}


def merge(*layers: Keys) -> Keys:
    """Later layers win. One that sets the run's length replaces the length before it, in either unit."""
    keys: Keys = {}
    for layer in layers:
        if any(layer.get(key) is not None for key in LENGTHS):
            keys = {key: value for key, value in keys.items() if key not in LENGTHS}
        idle = _idle_under(layer, keys)
        keys = {key: value for key, value in keys.items() if key not in idle} | layer
    return keys


def _idle_under(layer: Keys, inherited: Keys) -> set[str]:
    """The inherited keys that a layer leaves with no effect, as when it names another router."""
    keys, idle = inherited | layer, set[str]()
    for chooser in CHOOSERS:
        before = section_of(inherited, chooser.section)
        name = chooser.named_in(section_of(keys, chooser.section))
        if before and name != chooser.named_in(before):
            own = chooser.config_class(name).model_fields
            idle |= {f"{chooser.section}.{key}" for key in before if key not in own and "losses." not in key}
    if section_of(inherited, "moe") and NETWORKS.key in layer and not takes_moe(str(layer[NETWORKS.key])):
        idle |= {key for key in inherited if key.startswith("moe.")}
    elif section_of(inherited, "moe") and (moe := section_of(layer, "moe")):
        router = ROUTERS.config_class(ROUTERS.named_in(section_of(keys, "moe")))
        idle |= {f"moe.{key}" for key in router.idle_keys(moe)}
    if LOGGERS.key in layer:
        known = _logger_keys(_validated(LogConfig, {"loggers": layer[LOGGERS.key]}, "log."))
        idle |= {f"log.{key}" for key in section_of(inherited, "log") if key not in known}
    return idle


def takes_moe(kind: str) -> bool:
    """Whether a network is built by the recipe's `moe` section."""
    return NETWORKS.ships(kind) or NETWORKS.takes(kind, "moe")


def _logger_keys(log: LogConfig) -> set[str]:
    return {
        *LogConfig.model_fields,
        *(key for name in log.loggers for key in LOGGERS.config_class(name).model_fields),
    }


def _validated[SectionT: Section](section: type[SectionT], values: Keys, prefix: str = "") -> SectionT:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise UserError(explain(error, prefix)) from None


def parse_overrides(overrides: Iterable[str]) -> Keys:
    keys = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"{override!r} is not an override; write key=value, as in optim.lr=0.1")
        # A path or a name stays as typed, even if YAML would see a number, a date or a comment in it.
        if key in TEXT_KEYS and text != "null":
            keys[key] = text
            continue
        try:
            keys[key] = read_value(text)
        except (ValueError, yaml.YAMLError):
            raise UserError(
                f"{key}: cannot read the value; write a list as [1,2], and quote any URL in it"
            ) from None
    return flatten(keys)


def recipe_keys(name: str, folder: Path = Path(), inside: tuple[Path, ...] = ()) -> Keys:
    """The keys of a recipe, by path or shipped name, over those of the recipe that its `base` names."""
    path = next((p for p in (folder / name, SHIPPED / f"{name}.yaml") if p.is_file()), None)
    if path is None:
        shipped = ", ".join(sorted(recipe.stem for recipe in SHIPPED.glob("*.yaml")))
        raise UserError(f"no recipe {name}; give a YAML file, or one of: {shipped}")
    if path.resolve() in inside:
        raise UserError(f"{path} is its own base; remove a `base` line")
    tree = read_yaml(path)
    base = tree.pop("base", None)
    under = recipe_keys(str(base), path.parent, (*inside, path.resolve())) if base else {}
    keys = merge(under, {"run.dir": f"runs/{path.stem}"}, flatten(tree))
    resolved = (run := path.parent) / run_files.RECIPE
    if (
        resolved.is_file()
        and run_files.RUN.holds(run)
        and keys["run.dir"] == flatten(read_yaml(resolved)).get("run.dir")
    ):
        # The run may be a copy, or have been started elsewhere.
        keys["run.dir"] = str(run)
        if isinstance(shards := keys.get("data.shards"), str):
            keys["data.shards"] = run_files.locate(shards, run_files.working_directory(run))
    return keys


def _tree(keys: Keys) -> dict[str, Any]:
    """Nested again. The keys of networks, routers, tasks and loggers are left for those to check."""
    tree: dict[str, Any] = {name: {} for name in ("train", "model", "moe", "task", "log")}
    for key, value in keys.items():
        section, _, name = key.partition(".")
        is_open = section in ("model", "moe", "task", "log") and name and "." not in name
        if key not in FIELDS and not is_open and not key.startswith("model.options."):
            raise UserError(f"unknown key {key}; {suggest(key, FIELDS)}")
        if key in FIELDS and (not is_open or name in LogConfig.model_fields):
            refuse_switch(key, value, FIELDS[key])
        *sections, name = key.split(".", 2)
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def make_config(*layers: Keys) -> Config:
    """Imports what the keys name by import path. For keys that were stored, see `stored_config`."""
    tree = _tree(merge(*layers))
    tree["model"] = NETWORKS.configure(tree["model"])
    if weights := tree["model"].default_init(given=bool(tree["train"].get("init"))):
        tree["train"]["init"] = weights
    tree["moe"] = tree["model"].configure_moe(tree["moe"], has_init=bool(tree["train"].get("init")))
    tree["task"] = TASKS.configure(tree["task"])
    if not takes_moe(kind := tree["model"].kind):
        given = tree["moe"].model_dump(exclude_defaults=True)
        if wrong := sorted(key for key, value in given.items() if (key, value) != ("experts", 0)):
            raise UserError(
                f"moe.{wrong[0]} has no effect on model.kind={kind}, which does not take `moe` as it is "
                "built; remove it, or set it on the layers"
            )
        tree["moe"] = ROUTERS.configure({"experts": 0})
    config = _validated(Config, tree)
    known = _logger_keys(config.log)
    for name in sorted(tree["log"].keys() - known):
        if name in LOGGERS.shipped_fields:
            raise UserError(
                f"log.{name} has no effect unless log.loggers names its logger; add that, or remove it"
            )
        raise UserError(
            f"unknown key log.{name}; {suggest(f'log.{name}', [f'log.{key}' for key in sorted(known)])}"
        )
    for name in config.log.loggers:
        config.log.of_logger(name)
    return config


def _refuse_code(path: Path, keys: Keys, trust_code: bool) -> None:
    """Stored keys may be a stranger's."""
    for chooser in CHOOSERS:
        name = chooser.named_in(section_of(keys, chooser.section))
        if chooser.is_foreign(name) and ":" in name and not trust_code:
            raise UserError(
                f"{path} names {chooser.key}={name}, and opening it would import and run that code; "
                "if you trust it, pass --trust-code, or trust_code=True in Python"
            )


def stored_config(path: Path, keys: Keys, trust_code: bool) -> Config:
    """That of a stored run, without its loggers, which only a live job needs."""
    _refuse_code(path, keys, trust_code)
    unused = {
        f"log.{key}"
        for key in section_of(keys, "log")
        if key == "loggers" or key not in LogConfig.model_fields
    }
    if NETWORKS.is_foreign(kind := NETWORKS.named_in(section_of(keys, "model"))):
        # Version 0.1.0 let a user's network have any of the shipped keys.
        own = NETWORKS.config_class(kind).model_fields
        unused |= {f"model.{key}" for key in NETWORKS.shipped_fields if key not in own}
        unused |= set() if takes_moe(kind) else {key for key in keys if key.startswith("moe.")}
    return make_config({key: value for key, value in keys.items() if key not in unused})


def load_recipe(name: str, overrides: Iterable[str] = ()) -> Config:
    return make_config(recipe_keys(name), parse_overrides(overrides))
