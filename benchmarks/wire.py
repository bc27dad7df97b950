"""Two nodes as network namespaces, joined by a link of a set rate. Needs root and iproute2."""

import ctypes
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.timing import Row

ADDRESSES = ("10.213.0.1", "10.213.0.2")
"""Of the two nodes, which reach nothing but each other."""
RATE = "PMOE_LINK_MBIT"
"""In the ranks' environment: the link's rate."""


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


def across_link(suite: str, mbit: int) -> list[Row]:
    """The rows of a suite that is run on both ends."""
    if os.geteuid():
        sys.exit(f"making the link needs root; or use a real one: torchrun ... -m benchmarks {suite}")
    cores = sorted(os.sched_getaffinity(0))
    env = os.environ | {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "DS_ACCELERATOR": "cpu", RATE: str(mbit)}
    env |= {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
    with two_nodes() as nodes, ExitStack() as stack:
        result = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "rows.json"
        command = [sys.executable, "-m", "benchmarks", suite, "--json", str(result)]
        shaping = f"qdisc add dev wire root tbf rate {mbit}mbit burst 64kb latency 200ms"
        ranks = []
        for rank, node in enumerate(nodes):
            system("tc", "-n", node, *shaping.split())
            place = ["ip", "netns", "exec", node, "taskset", "-c", str(cores[rank % len(cores)])]
            ranks.append(
                subprocess.Popen(place + command, env=env | {"RANK": str(rank)}, stdout=subprocess.DEVNULL)
            )
            stack.callback(ranks[-1].kill)
        if any(rank.wait() for rank in ranks):
            sys.exit("a rank failed")
        return json.loads(result.read_text())
