"""Networks, routers, tasks and loggers by name or import path, each with its own keys."""

import hashlib
import inspect
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from pmoe.errors import UserError
from pmoe.section import Section, explain, refuse_switch, suggest

_GIVEN: dict[str, Any] = {}


def import_path(factory: Any) -> str:
    """That of a class or function. In this process it works even for one in a notebook or a function."""
    path = f"{factory.__module__}:{factory.__qualname__}"
    _GIVEN[path] = factory
    return path


def object_name(given: Any, description: str = "") -> str:
    """What stands in a run's recipe for an object that `pmoe.train` was given.

    It changes with the description.
    """
    digest = hashlib.sha256(re.sub(r" at 0x\w+", "", description).encode()).hexdigest()[:8]
    return f"<python {type(given).__name__} {digest}>"


def is_object(name: str) -> bool:
    return name.startswith("<python ")


@dataclass(frozen=True)
class Plugins[SectionT: Section]:
    """All that one key can name. Each is a class, with its keys in the attribute `Config`."""

    key: str
    base: str
    """The import path of their base class."""
    config: type[SectionT]
    """The keys that all have."""
    shipped: Mapping[str, tuple[str, type[SectionT]]]
    """Import paths by short name. Each has its `Config` beside it, so that checking a recipe needs no
    torch. `family:NAME` stands for every name with that prefix."""

    @property
    def section(self) -> str:
        return self.key.partition(".")[0]

    @cached_property
    def shipped_fields(self) -> dict[str, FieldInfo]:
        return {name: field for _, own in self.shipped.values() for name, field in own.model_fields.items()}

    def _shipped_as(self, name: str) -> tuple[str, type[SectionT]] | None:
        family, colon, _ = name.partition(":")
        return self.shipped.get(f"{family}:NAME" if colon else name)

    def ships(self, name: str) -> bool:
        return self._shipped_as(name) is not None

    def is_foreign(self, name: str) -> bool:
        """Whether loading it runs code that is not pmoe's."""
        return not self.ships(name) and not is_object(name)

    def load(self, name: str) -> Any:
        """The class, or a function whose annotation says that it returns one."""
        if is_object(name):
            raise UserError(
                f"{self.key} was an object given to pmoe.train, so only Python can make it again; call "
                "pmoe.train as before, or pmoe.load(RUN, model=...). Commands need it named as module:Class"
            )
        path = own[0] if (own := self._shipped_as(name)) else name
        if ":" not in path:
            raise UserError(f"{self.key}={name} is unknown; use {', '.join(self.shipped)} or module:Class")
        try:
            factory = _GIVEN.get(path) or pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"{self.key}={name}: {error}; install it, or add it to PYTHONPATH") from error
        # Or a recipe alone could call any function, with any arguments.
        made = factory if not inspect.isfunction(factory) else _returned_by(factory)
        if not (isinstance(made, type) and issubclass(made, pkgutil.resolve_name(self.base))):
            base = self.base.replace(":", ".")
            raise UserError(f"{self.key}={name} must be a subclass of {base}, or a function with `-> {base}`")
        return factory

    def takes(self, name: str, argument: str) -> bool:
        """Whether its constructor names the argument."""
        return not is_object(name) and argument in inspect.signature(self.load(name)).parameters

    def create(self, name: str, offered: Mapping[str, Any], options: Mapping[str, Any] = {}) -> Any:
        """Calls it with the options, and with those of the `offered` arguments that it names."""
        factory = self.load(name)
        signature = inspect.signature(factory)
        arguments = {key: value for key, value in offered.items() if key in signature.parameters} | {
            **options
        }
        try:
            signature.bind(**arguments)
        except TypeError as error:
            more = f", and {self.section}.options" if "options" in self.config.model_fields else ""
            raise UserError(f"{self.key}={name}: {error}; it can take {', '.join(offered)}{more}") from None
        return factory(**arguments)

    def config_class(self, name: str) -> type[SectionT]:
        if shipped := self._shipped_as(name):
            return shipped[1]
        own = self.config if is_object(name) else getattr(self.load(name), "Config", self.config)
        if not (isinstance(own, type) and issubclass(own, self.config)):
            raise UserError(
                f"{self.key}={name}: its Config must be a subclass of pmoe.{self.config.__name__}"
            )
        return own

    def named_in(self, values: Mapping[str, Any]) -> str:
        """The one that the section's values choose."""
        field = self.key.partition(".")[2]
        return str(values.get(field, self.config.model_fields[field].default))

    def configure(self, values: Mapping[str, Any], name: str | None = None) -> SectionT:
        """The checked keys of the one that is named, here or in the values."""
        name = name or self.named_in(values)
        own = self.config_class(name)
        for key, value in values.items():
            if key in own.model_fields:
                refuse_switch(f"{self.section}.{key}", value, own.model_fields[key])
            elif key not in self.shipped_fields:
                known = [f"{self.section}.{field}" for field in own.model_fields]
                raise UserError(
                    f"unknown key {self.section}.{key}; {suggest(f'{self.section}.{key}', known)}"
                )
            # The runs of version 0.1.0 list the others' keys too, at their defaults.
            elif value != self.shipped_fields[key].default:
                on = "on" if self.section == "model" else "with"
                raise UserError(
                    f"{self.section}.{key} has no effect {on} {self.key}={name}; remove it, or change that"
                )
        try:
            return own.model_validate({key: values[key] for key in values if key in own.model_fields})
        except ValidationError as error:
            raise UserError(explain(error, f"{self.section}.")) from None


def _returned_by(function: Any) -> Any:
    returned = inspect.signature(function).return_annotation
    try:
        return (
            inspect.get_annotations(function, eval_str=True)["return"]
            if isinstance(returned, str)
            else returned
        )
    except (NameError, AttributeError):
        return None
