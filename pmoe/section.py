"""The base of every section of a recipe, and how its faults are told."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from pmoe.address import Address, without_credentials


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
