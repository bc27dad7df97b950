"""Nodes as network namespaces, joined by links. Needs root and iproute2."""

import ctypes
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

ADDRESSES = ("10.213.0.1", "10.213.0.2", "10.213.0.3")
"""Of the nodes, which reach nothing but each other."""


class Unavailable(Exception):
    """This needs root, or a tool that is not installed."""


def system(*words: object) -> None:
    try:
        subprocess.run([str(word) for word in words], check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        raise Unavailable(f"cannot run {' '.join(map(str, words[:3]))} here") from error


@contextmanager
def linked_nodes(count: int = 2) -> Iterator[list[str]]:
    """The names of network namespaces, each with an interface `wire`. More than two meet at a switch."""
    with ExitStack() as stack:

        def namespace() -> str:
            system("ip", "netns", "add", name := f"pmoe-{secrets.token_hex(4)}")
            stack.callback(system, "ip", "netns", "delete", name)
            return name

        def link(node: str, other: str, end: str) -> None:
            system("ip", "-n", node, "link", "add", "wire", "type", "veth", "peer", end, "netns", other)

        nodes = [namespace() for _ in range(count)]
        if count == 2:
            link(nodes[0], nodes[1], "wire")
        else:
            system("ip", "-n", switch := namespace(), "link", "add", "switch", "up", "type", "bridge")
            for number, node in enumerate(nodes):
                link(node, switch, f"port{number}")
                system("ip", "-n", switch, "link", "set", f"port{number}", "up", "master", "switch")
        for node, address in zip(nodes, ADDRESSES, strict=False):
            system("ip", "-n", node, "address", "add", f"{address}/24", "dev", "wire")
            for interface in ("lo", "wire"):
                system("ip", "-n", node, "link", "set", interface, "up")
        yield nodes


def throttle(node: str, mbit: int) -> None:
    """What it sends."""
    system("tc", "-n", node, *f"qdisc add dev wire root tbf rate {mbit}mbit burst 64kb latency 200ms".split())


def enter(node: str) -> None:
    with Path("/run/netns", node).open() as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {node}")
