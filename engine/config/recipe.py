"""From a YAML recipe and `key=value` overrides to a checked `Config`."""

import difflib
import io
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from pmoe.address import Address
from pmoe.engine.config import run_files
from pmoe.engine.config.sections import Config
from pmoe.errors import UserError
from pmoe.models.config import idle_keys
from pmoe.section import LocalPath, Section, explain
from pmoe.text import decode

SHIPPED = Path(__file__).parents[2] / "configs"
MAX_BYTES = 2**20
MAX_VALUES = 10_000
MAX_DEPTH = 20
LENGTHS = {"train.epochs", "train.steps"}

Keys = dict[str, Any]
"""Values by dotted key."""


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


FIELDS = dict(_fields(Config))
TEXT_KEYS = {key for key, field in FIELDS.items() if field.annotation in (str, Address, LocalPath | None)}


class _Loader(yaml.SafeLoader):
    """PyYAML would let the last of two equal keys win, read 010 as 8, and expand aliases without end."""

    def __init__(self, text: str) -> None:
        # As a stream, or its errors would quote the line, which may hold a secret.
        super().__init__(io.StringIO(text))
        self.depth, self.size = 0, 0
        self.anchor_sizes: dict[str, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event, before = self.peek_event(), self.size
        if isinstance(event, yaml.AliasEvent):
            # One inside its own anchor has no size yet, and no end.
            self.size += self.anchor_sizes.get(str(event.anchor), MAX_BYTES * (event.anchor in self.anchors))
        self.size += MAX_BYTES // MAX_VALUES + len(getattr(event, "value", ""))
        if self.depth > MAX_DEPTH or self.size > MAX_BYTES:
            problem = (
                f"it is past the limit of {MAX_VALUES:,} values, aliases expanded, or {MAX_DEPTH} levels"
            )
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self.anchor_sizes[event.anchor] = self.size - before
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
            # A key is a name, even one such as `off` or `1.10`.
            if isinstance(key, yaml.ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        digits = node.value.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)


def read_yaml(path: Path) -> dict[str, Any]:
    """A file's top-level mapping."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over the limit of 1 MiB for a recipe; is it the right file?")
        content = decode(path.read_bytes(), path).replace("\N{NO-BREAK SPACE}", " ")
        tree = yaml.load("\n".join(line.rstrip() for line in content.split("\n")), _Loader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error) else ""
        if "got '?'" in str(error):
            hint = "; put quotes around a URL"
        cause = " ".join(str(error).replace('in "<file>",', "at").split())
        raise UserError(f"cannot read {path}: {cause}{hint}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold keys and values, such as `train: {{epochs: 10}}`")
    return tree


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Keys:
    """Dotted keys from nested ones, or from a mix of both."""
    keys: Keys = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        is_section = any(field.startswith(f"{key}.") for field in FIELDS)
        if key == "model.options" or is_section:
            if not isinstance(value, Mapping | None):
                raise UserError(
                    f"{key}={value}: {key} is a section; set a key inside it, as in {key}.KEY=VALUE"
                )
            found = flatten(value or {}, f"{key}.")
        elif isinstance(value, Mapping) and not prefix:
            found = {f"{key}.{inner}": each for inner, each in value.items()}
        else:
            found = {key: value}
        if twice := keys.keys() & found.keys():
            raise UserError(f"{min(twice)} is given twice; remove one")
        keys |= found
    return keys


def merge(*layers: Keys) -> Keys:
    """Later layers win. One that sets the run's length replaces the length before it, in either unit."""
    keys: Keys = {}
    for layer in layers:
        if any(layer.get(key) is not None for key in LENGTHS):
            keys = {key: value for key, value in keys.items() if key not in LENGTHS}
        idle = idle_keys(layer)
        keys = {key: value for key, value in keys.items() if key not in idle} | layer
    return keys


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
            keys[key] = yaml.load(text, _Loader)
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


def make_config(*layers: Keys) -> Config:
    tree: dict[str, Any] = {"train": {}}
    for key, value in merge(*layers).items():
        if key not in FIELDS and not key.startswith("model.options."):
            raise UserError(f"unknown key {key}; {_suggestion(key)}")
        # pydantic would take `yes` for the number 1.
        if isinstance(value, bool) and key in FIELDS and FIELDS[key].annotation not in (bool, bool | None):
            raise UserError(f"{key}={str(value).lower()}: it is not a switch; give it a value")
        *sections, name = key.split(".", 2)
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def load_recipe(name: str, overrides: Iterable[str] = ()) -> Config:
    return make_config(recipe_keys(name), parse_overrides(overrides))


def keys_of(config: Config) -> Keys:
    """`data.shards` stays an `Address`, so a config made from these can still read it."""
    return flatten(config.model_dump(mode="json")) | {"data.shards": config.data.shards}


def _suggestion(key: str) -> str:
    same_name = [field for field in FIELDS if field.rpartition(".")[2] == key.lower().rpartition(".")[2]]
    if close := same_name or difflib.get_close_matches(key.lower(), FIELDS, n=2, cutoff=0.75):
        return f"did you mean {' or '.join(close)}?"
    section = key.partition(".")[0]
    if section in Config.model_fields:
        return f"use one of {', '.join(field for field in FIELDS if field.startswith(f'{section}.'))}"
    return f"the sections are {', '.join(Config.model_fields)}"
