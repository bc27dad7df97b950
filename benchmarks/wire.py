"""Running a suite on two nodes, joined by the loopback or by a link of a set rate."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.timing import Row
from tests.jobs import free_port
from tests.namespaces import ADDRESSES, linked_nodes, throttle

RATE = "PMOE_LINK_MBIT"
"""In the ranks' environment: the link's rate, or 0 for the loopback."""


def across_link(suite: str, mbit: int, node_ranks: int = 1) -> list[Row]:
    """The rows of a suite that is run on both ends, with a core for each node."""
    if mbit and os.geteuid():
        sys.exit(f"making the link needs root; or use a real one: torchrun ... -m benchmarks {suite}")
    cores = sorted(os.sched_getaffinity(0))
    env = os.environ | {"WORLD_SIZE": str(2 * node_ranks), "DS_ACCELERATOR": "cpu", RATE: str(mbit)}
    env |= {"MASTER_ADDR": ADDRESSES[0] if mbit else "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        result = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "rows.json"
        command = [sys.executable, "-m", "benchmarks", suite, "--json", str(result)]
        nodes = stack.enter_context(linked_nodes()) if mbit else []
        for node in nodes:
            throttle(node, mbit)
        ranks = []
        for rank in range(2 * node_ranks):
            number, local_rank = divmod(rank, node_ranks)
            place = ["ip", "netns", "exec", nodes[number]] if nodes else []
            place += ["taskset", "-c", str(cores[number % len(cores)])]
            own = {"RANK": str(rank), "LOCAL_RANK": str(local_rank)}
            ranks.append(subprocess.Popen(place + command, env=env | own, stdout=subprocess.DEVNULL))
            stack.callback(ranks[-1].kill)
        while (codes := {rank.poll() for rank in ranks}) != {0}:
            if codes - {0, None}:
                sys.exit("a rank failed")
            time.sleep(0.5)
        return json.loads(result.read_text())
