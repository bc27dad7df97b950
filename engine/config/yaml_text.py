"""YAML as people write it, within limits."""

import io
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from pmoe.errors import UserError
from pmoe.text import decode

MAX_BYTES = 2**20
MAX_VALUES = 10_000
MAX_DEPTH = 20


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


def read_value(text: str) -> Any:
    return yaml.load(text, _Loader)
