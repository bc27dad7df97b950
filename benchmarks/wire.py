"""Running a suite on two nodes that are joined by a link of a set rate. Needs root and iproute2."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.timing import Row
from tests.namespaces import ADDRESSES, system, two_nodes

RATE = "PMOE_LINK_MBIT"
"""In the ranks' environment: the link's rate."""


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
