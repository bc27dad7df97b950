"""Two ranks in network namespaces of their own, joined by a link of a set rate. Needs root and iproute2."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.timing import Row

RATE = "PMOE_LINK_MBIT"
"""In the ranks' environment: the link's rate."""


def _run(*words: str) -> None:
    subprocess.run(words, check=True)


def across_link(suite: str, mbit: int) -> list[Row]:
    """The rows of a suite that is run on both ends."""
    if os.geteuid():
        sys.exit(f"making the link needs root; or use a real one: torchrun ... -m benchmarks {suite}")
    spaces = [f"pmoe-{os.getpid()}-{rank}" for rank in range(2)]
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        result = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "rows.json"
        for space in spaces:
            _run("ip", "netns", "add", space)
            stack.callback(_run, "ip", "netns", "delete", space)
        _run(*f"ip link add wire netns {spaces[0]} type veth peer name wire netns {spaces[1]}".split())
        for rank, space in enumerate(spaces):
            _run(*f"ip -n {space} address add 10.200.0.{rank + 1}/24 dev wire".split())
            _run(*f"ip -n {space} link set wire up".split())
            _run(*f"ip -n {space} link set lo up".split())
            _run(
                *f"tc -n {space} qdisc add dev wire root tbf rate {mbit}mbit burst 64kb latency 200ms".split()
            )
        env = os.environ | {
            "WORLD_SIZE": "2",
            "LOCAL_RANK": "0",
            "GLOO_SOCKET_IFNAME": "wire",
            RATE: str(mbit),
        }
        env |= {"MASTER_ADDR": "10.200.0.1", "MASTER_PORT": "29500", "DS_ACCELERATOR": "cpu"}
        ranks = []
        for rank, space in enumerate(spaces):
            command = [sys.executable, "-m", "benchmarks", suite, "--json", str(result)]
            place = ["ip", "netns", "exec", space, "taskset", "-c", str(cores[rank % len(cores)])]
            ranks.append(
                subprocess.Popen(place + command, env=env | {"RANK": str(rank)}, stdout=subprocess.DEVNULL)
            )
            stack.callback(ranks[-1].kill)
        if any(rank.wait() for rank in ranks):
            sys.exit("a rank failed")
        return json.loads(result.read_text())
