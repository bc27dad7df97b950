"""Dotted keys: those that pmoe ships, and how nested ones become dotted."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic.fields import FieldInfo

from pmoe.address import Address
from pmoe.engine.config.sections import LOGGERS, TASKS, Config
from pmoe.errors import UserError
from pmoe.models.config import ROUTERS
from pmoe.models.networks.config import NETWORKS
from pmoe.plugins import Plugins
from pmoe.section import LocalPath, Section

Keys = dict[str, Any]
"""Values by dotted key."""


CHOOSERS: tuple[Plugins, ...] = (NETWORKS, ROUTERS, TASKS)
"""For each section whose keys depend on what one of them names."""


def fields_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from fields_of(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


FIELDS = dict(fields_of(Config)) | {
    key: field
    for chooser in (*CHOOSERS, LOGGERS)
    for _, own in chooser.shipped.values()
    for key, field in fields_of(own, f"{chooser.section}.")
}
"""Every key that pmoe ships."""
TEXT_KEYS = {key for key, field in FIELDS.items() if field.annotation in (str, Address, LocalPath | None)} | {
    "train.freeze",
    "train.unfreeze",
    "train.class_weights",
    "optim.lr_scales",
}
"""An override of these is not read as YAML."""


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
        elif isinstance(value, Mapping) and not prefix and key not in FIELDS:
            found = {f"{key}.{inner}": each for inner, each in value.items()}
        else:
            found = {key: value}
        if twice := keys.keys() & found.keys():
            raise UserError(f"{min(twice)} is given twice; remove one")
        keys |= found
    return keys


def section_of(keys: Keys, name: str) -> Keys:
    return {key.removeprefix(f"{name}."): value for key, value in keys.items() if key.startswith(f"{name}.")}


def keys_of(config: Config) -> Keys:
    """`data.shards` stays an `Address`, so a config made from these can still read it."""
    return flatten(config.model_dump(mode="json")) | {"data.shards": config.data.shards}
