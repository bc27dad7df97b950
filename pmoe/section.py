"""The base of every section of a recipe, and how its faults are told."""

import difflib
import re
from collections.abc import Collection
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from pmoe.address import Address, without_credentials
from pmoe.errors import UserError


class Section(BaseModel):
    """Typed, frozen keys. A docstring under a key is its entry in the reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


def _on_disk(text: str) -> str:
    if Address(text).scheme:
        raise ValueError(f"{Address(text)} is a URL, and only data.shards may be one; give a path")
    return text


LocalPath = Annotated[str, Field(min_length=1), AfterValidator(_on_disk)]


Share = Annotated[float, Field(ge=0, lt=1)]
Size = Annotated[int, Field(gt=0, le=2**20)]
# No larger than fp32 holds.
Weight = Annotated[float, Field(ge=0, le=3.4e38)]
Scale = Annotated[float, Field(ge=1e-30, le=3.4e38)]


def _items(text: str) -> list[str]:
    """Of a list as it is typed in an override, where YAML would stumble over a pattern's `*` and `[`."""
    text = text.strip()
    text = text[1:-1] if text[:1] + text[-1:] in ("[]", "{}") else text
    return [item.strip(" '\"") for item in re.findall(r"(?:\[[^]]*]|[^,])+", text) if item.strip()]


def _patterns(value: Any) -> Any:
    return _items(value) if isinstance(value, str) else value or []


def _factors(value: Any) -> Any:
    if not isinstance(value, str):
        return value or {}
    pairs = [re.fullmatch(r"""(.+?)['"]?\s*[=:]\s*([^=:]+)""", item) for item in _items(value)]
    if not all(pairs):
        raise ValueError(f"{value!r} is no list of names and factors; write it as head=10,norm=2")
    return {pair[1]: pair[2] for pair in pairs if pair}


Patterns = Annotated[tuple[str, ...], BeforeValidator(_patterns)]
Factors = Annotated[dict[str, Weight], BeforeValidator(_factors)]


def refuse_switch(key: str, value: Any, field: FieldInfo) -> None:
    """pydantic would take `yes` for the number 1."""
    if isinstance(value, bool) and not {bool, Any} & {field.annotation, *get_args(field.annotation)}:
        raise UserError(f"{key}={str(value).lower()}: it is not a switch; give it a value")


def suggest(key: str, known: Collection[str]) -> str:
    """The remedy for a dotted key that is not among those `known`."""
    same_name = [field for field in known if field.rpartition(".")[2] == key.lower().rpartition(".")[2]]
    if close := same_name or difflib.get_close_matches(key.lower(), known, n=2, cutoff=0.75):
        return f"did you mean {' or '.join(close)}?"
    if beside := [field for field in known if field.partition(".")[0] == key.partition(".")[0]]:
        return f"use one of {', '.join(beside)}"
    return f"the sections are {', '.join(dict.fromkeys(field.partition('.')[0] for field in known))}"


def explain(error: ValidationError, prefix: str = "") -> str:
    """A line for each fault, with its key and value."""
    lines = []
    for fault in error.errors():
        key, value = ".".join(part for part in fault["loc"] if isinstance(part, str)), fault["input"]
        if fault["type"] == "value_error":
            lines.append(str(fault["ctx"]["error"]))
        elif fault["type"] in ("missing", "json_invalid"):
            lines.append(f"{prefix}{key or 'its text'}: {fault['msg']}")
        else:
            shown = without_credentials(str(value))[:80]
            lines.append(f"{prefix}{key}={shown}: {fault['msg'].replace('Input', 'it', 1)}")
    return "\n".join(lines[:10])
