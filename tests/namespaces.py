"""Two nodes as network namespaces, joined by a link. Needs root and iproute2."""

import ctypes
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

ADDRESSES = ("10.213.0.1", "10.213.0.2")
"""Of the two nodes, which reach nothing but each other."""


class Unavailable(Exception):
    """This needs root, or a tool that is not installed."""


def system(*words: object) -> None:
    try:
        subprocess.run([str(word) for word in words], check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        raise Unavailable(f"cannot run {' '.join(map(str, words[:3]))} here") from error


@contextmanager
def two_nodes() -> Iterator[list[str]]:
    """The names of two network namespaces, each with one end, `wire`, of a link."""
    nodes = [f"pmoe-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with ExitStack() as stack:
        for node in nodes:
            system("ip", "netns", "add", node)
            stack.callback(system, "ip", "netns", "delete", node)
        system("ip", "-n", nodes[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", nodes[1])
        for node, address in zip(nodes, ADDRESSES, strict=True):
            system("ip", "-n", node, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                system("ip", "-n", node, "link", "set", link, "up")
        yield nodes


def enter(node: str) -> None:
    with Path("/run/netns", node).open() as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {node}")
