"""`pmoe keys`: the reference of a recipe's keys, from the schema. docs/keys.md is its output."""

import argparse
import json


def add_commands(commands: argparse._SubParsersAction) -> None:
    keys = commands.add_parser("keys", help="list every key of a recipe, with its default")
    keys.set_defaults(run=lambda _: print(reference(), end=""))


def reference() -> str:
    from pmoe.engine.config.recipe import FIELDS

    lines, section = (
        ["# Keys", "", "The output of `pmoe keys`. [Recipes](recipes.md) says how to set them."],
        "",
    )
    for key, field in FIELDS.items():
        if key.partition(".")[0] != section:
            section = key.partition(".")[0]
            lines += ["", f"## {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        default = field.get_default(call_default_factory=True)
        shown = "" if default is None else f"`{default if isinstance(default, str) else json.dumps(default)}`"
        lines.append(f"| `{key}` | {shown} | {' '.join((field.description or '').split())} |")
    return "\n".join(lines) + "\n"
