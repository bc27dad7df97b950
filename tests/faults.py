"""A run that is broken again and again, and held to an unbroken one."""

import errno
import functools
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from pmoe.engine.checkpoints import checkpoint
from pmoe.engine.monitoring import metrics
from tests.elastic import ElasticJob
from tests.jobs import Ended, Job, Rank, run_job
from tests.namespaces import ADDRESSES, enter, linked_nodes, system

RECIPE = (
    "train tiny-vit moe.router=top_k model.drop_path=0.1 data.flip=true data.test_samples=50 "
    "train.batch_size=16 train.ema=0.9 optim.name=adamw optim.lr=1e-3 eval.every=0 checkpoint.every=2"
)
LAYOUTS = [(1, 1), (2, 1), (2, 2), (3, 1), (3, 2), (4, 2), (4, 4), (5, 4)]
"""Ranks, and the expert ranks that are asked for. 3 and 5 divide neither those nor the batch."""
MOMENTS = ("start", "train", "train", "save", "save")
STEPS_A_FAULT = 10
ELASTIC_FAULTS = 10
"""As how many a node's loss and return counts. The job trains on while the node starts."""
TIMEOUT = 10


def expect(holds: object, ended: Ended, what: str) -> None:
    if not holds:
        raise AssertionError(f"expected {what}; the ranks exited with {ended.codes} after:\n{ended.err}")


class Trial:
    """A run, and the unbroken one that it is held to."""

    def __init__(self, folder: Path, faults: int, seed: int) -> None:
        self.folder, self.random, self.counts = folder, random.Random(seed), Counter[str]()
        self.run, self.steps = folder / "run", STEPS_A_FAULT * (faults + 3)
        self.recipe = (*RECIPE.split(), f"train.steps={self.steps}")
        unbroken = run_job([*self.recipe, f"run.dir={folder / 'unbroken'}", "checkpoint.every=0"])
        expect(unbroken.codes == [0], unbroken, "the unbroken run to finish")
        self.batches = dict(unbroken.batches)

    def last_step(self) -> int:
        return max((int(path.name[5:]) for path in checkpoint.listed(self.run)), default=0)

    def start(self, *overrides: str, ranks: list[Rank] | None = None, hold: int = 0) -> Job:
        """On a random layout, unless the ranks are given."""
        size, experts = (len(ranks), len(ranks)) if ranks else self.random.choice(LAYOUTS)
        layout = f"parallel.expert_ranks={experts}", f"parallel.zero={self.random.randrange(3)}"
        self.resumes_from = self.last_step()
        return Job([*self.recipe, f"run.dir={self.run}", *layout, *overrides], ranks or size, hold)

    def end(self, job: Job | ElasticJob) -> Ended:
        ended = job.end()
        expect("Traceback" not in ended.err, ended, "no traceback")
        first = min((step for step, _ in ended.batches), default=self.resumes_from + 1)
        expect(first == self.resumes_from + 1, ended, f"a start from step {self.resumes_from}")
        for step, rows in ended.batches:
            expect(
                rows == [self.batches[step][row] for row, _, _ in rows], ended, f"the batch of step {step}"
            )
        self.counts["jobs"] += 1
        self.counts["batches compared"] += len({step for step, _ in ended.batches})
        return ended

    def go_on(self, steps: int, *overrides: str) -> Ended:
        with self.start(f"train.stop_at={self.last_step() + steps}", *overrides) as job:
            ended = self.end(job)
        expect(not any(ended.codes), ended, "the run to go on")
        return ended

    def kill(self, moment: str) -> None:
        """SIGKILL to one rank, or to all, while they `start`, `train` or `save`."""
        old = set(self.run.glob("checkpoints/partial*"))

        def saving() -> bool:
            return bool(set(self.run.glob("checkpoints/partial*")) - old)

        with self.start(hold=STEPS_A_FAULT) as job:
            ranks = range(len(job.processes))
            if moment == "start":
                time.sleep(self.random.uniform(0, 0.3))
            else:
                job.until_steps(self.random.randint(1, 6))
            if moment == "save":
                job.until(lambda: saving() or job.steps_begun() == STEPS_A_FAULT)
            time.sleep(self.random.uniform(0, 0.02 if moment == "train" else 0.003))
            victims = self.random.choice([ranks, [self.random.choice(ranks)]])
            if moment == "start":
                # Ranks that have not met yet would wait out parallel.timeout for the dead one.
                victims = ranks
            for rank in victims:
                job.signal(rank, signal.SIGKILL)
            ended = self.end(job)
        expect(all(ended.codes), ended, "every rank to fail")
        if any(code > 0 for code in ended.codes):
            expect(len(ended.messages) == 1 and "lost another rank" in ended.err, ended, "one message")
        self.counts["kills"] += 1
        self.counts["kills of one rank among several"] += len(victims) < len(ranks)
        self.counts["kills before the first step was done"] += len({step for step, _ in ended.batches}) < 2
        self.counts["kills inside a save"] += saving()

    def truncate(self) -> None:
        self.go_on(4)
        *_, before, newest = checkpoint.listed(self.run)
        file = self.random.choice(sorted(newest.glob("*.safetensors")))
        os.truncate(file, self.random.randrange(file.stat().st_size))
        with self.start(f"train.stop_at={self.last_step() + 2}") as job:
            self.resumes_from = int(before.name[5:])
            ended = self.end(job)
        expect(not any(ended.codes) and str(file) in ended.messages[0], ended, "the damaged file's name")
        self.counts["truncated files"] += 1

    def fill_disk(self) -> None:
        """The run folder must be on a small file system of its own."""
        ballast = self.run / "ballast"
        with self.start(ranks=[Rank()] * 2, hold=3) as job:
            job.until_steps(3)
            with ballast.open("wb", buffering=0) as file, suppress(OSError):
                while True:
                    file.write(bytes(2**20))
            job.release()
            ended = self.end(job)
        ballast.unlink()
        told = len(ended.messages) == 1 and os.strerror(errno.ENOSPC) in ended.messages[0]
        expect(ended.codes == [1, 1] and told, ended, "one message of a full disk")
        self.counts["full disks"] += 1

    def cut_link(self) -> None:
        with linked_nodes() as nodes:
            env = {"MASTER_ADDR": ADDRESSES[0], "LOCAL_RANK": "0"}
            ranks = [Rank(env, functools.partial(enter, node)) for node in nodes]
            with self.start(f"parallel.timeout={TIMEOUT}", ranks=ranks, hold=3) as job:
                job.until_steps(3)
                system("ip", "-n", nodes[1], "link", "set", "wire", "down")
                job.release()
                cut = time.monotonic()
                ended = self.end(job)
        expect(ended.codes == [1, 1] and "lost another rank" in ended.err, ended, "a message of a lost rank")
        self.counts["cut links"] += 1
        self.counts[f"seconds from the cut to the end, at parallel.timeout={TIMEOUT}"] = round(
            time.monotonic() - cut
        )

    def lose_a_node(self) -> None:
        """Of three under elastic torchrun. It comes back, and nobody restarts anything."""
        self.resumes_from = self.last_step()
        stop = self.resumes_from + ELASTIC_FAULTS * STEPS_A_FAULT
        argv = [*self.recipe, f"run.dir={self.run}", f"train.stop_at={stop}"]
        with linked_nodes(3) as nodes, ElasticJob(argv, nodes) as job:
            job.until_it_trains_on(3)
            job.kill(victim := self.random.choice([1, 2]))
            killed = time.monotonic()
            job.until_it_trains_on(2, steps=1)
            self.counts["seconds from a node's death to the next step"] = round(time.monotonic() - killed)
            job.bring_back(victim)
            job.until_it_trains_on(3)
            ended = self.end(job)
        expect(ended.codes == [0] * 3 and self.last_step() == stop, ended, "all three nodes to finish")
        self.counts["nodes lost and regained"] += 1

    def finish(self) -> float:
        """Gives the largest difference from the unbroken run's losses."""
        ended = self.go_on(self.steps)
        lines, unbroken = metrics.read(self.run), metrics.read(self.folder / "unbroken")
        expect(
            [line["step"] for line in lines] == list(range(1, self.steps + 1)), ended, "each step logged once"
        )
        expect(not list(self.run.glob("checkpoints/partial*")), ended, "no partial checkpoint left")
        return max(abs(a["train/loss"] - b["train/loss"]) for a, b in zip(lines, unbroken, strict=True))
