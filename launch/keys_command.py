"""`pmoe keys`: the reference of a recipe's keys, from the schema. docs/keys.md is its output."""

import argparse
import json
from typing import Any


def add_commands(commands: argparse._SubParsersAction) -> None:
    keys = commands.add_parser("keys", help="list every key of a recipe, with its default")
    keys.set_defaults(run=lambda _: print(reference(), end=""))


def reference() -> str:
    from pmoe.engine.config.keys import CHOOSERS, fields_of
    from pmoe.engine.config.sections import LOGGERS, Config

    lines = ["# Keys", "", "The output of `pmoe keys`. [Recipes](recipes.md) says how to set them."]
    for section in Config.model_fields:
        common = {key: field for key, field in fields_of(Config) if key.startswith(f"{section}.")}
        lines += ["", f"## {section}", *_table(common)]
        for chooser in (each for each in (*CHOOSERS, LOGGERS) if each.section == section):
            for name, (_, config) in chooser.shipped.items():
                if own := {
                    key: field for key, field in fields_of(config, f"{section}.") if key not in common
                }:
                    lines += ["", f"### With `{chooser.key}={name}`", *_table(own)]
    return "\n".join(lines) + "\n"


def _table(fields: dict[str, Any]) -> list[str]:
    lines = ["", "| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in fields.items():
        default = field.get_default(call_default_factory=True)
        shown = "" if default is None else f"`{default if isinstance(default, str) else json.dumps(default)}`"
        lines.append(f"| `{key}` | {shown} | {' '.join((field.description or '').split())} |")
    return lines
