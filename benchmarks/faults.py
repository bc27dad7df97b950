"""Fault injection: python -m benchmarks.faults [--kills N] [--seed N]

One run is broken again and again, on changing layouts. Every job must start from the last complete
checkpoint, see an unbroken run's batches and end without a hang, and the run must finish.
The full disk, the cut link and the lost node need root.
"""

import argparse
import functools
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from tests.faults import ELASTIC_FAULTS, MOMENTS, Trial
from tests.jobs import FORKS
from tests.namespaces import Unavailable, system


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    FORKS.set_forkserver_preload(["pmoe.engine.training.job", "pmoe.launch.cli", "torch._dynamo"])
    with tempfile.TemporaryDirectory(prefix="pmoe-faults-") as folder:
        trial = Trial(Path(folder), args.kills + 3 + ELASTIC_FAULTS, args.seed)
        trial.run.mkdir()
        faults: list[Callable[[], None]]
        faults = [functools.partial(trial.kill, trial.random.choice(MOMENTS)) for _ in range(args.kills)]
        faults += [trial.truncate, trial.cut_link, trial.lose_a_node]
        try:
            system("mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", trial.run)
            faults.append(trial.fill_disk)
        except Unavailable as error:
            print(f"no full disk: {error}")
        trial.random.shuffle(faults)
        try:
            for fault in faults:
                try:
                    fault()
                except Unavailable as error:
                    print(f"no nodes to cut off or lose: {error}")
            drift = trial.finish()
        finally:
            if trial.run.is_mount():
                system("umount", "--lazy", trial.run)
    print(json.dumps({**trial.counts, "steps": trial.steps, "largest difference in loss": drift}, indent=2))


if __name__ == "__main__":
    main()
