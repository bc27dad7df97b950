"""The real launchers. A start costs seconds a rank, so each one shows all that it can."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.jobs import Rank, free_port, run_job, wait_for
from tests.launch.runs import ENDLESS, SHARDED, argv, losses, saved_steps, trained
from tests.namespaces import ADDRESSES, Unavailable, linked_nodes

BIN = Path(sys.executable).parent
STEPS = 4


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    trained(run)
    return pytest.approx(losses(run), rel=1e-5)


@pytest.fixture
def nodes():
    try:
        with linked_nodes() as names:
            yield [["ip", "netns", "exec", name] for name in names]
    except Unavailable as error:
        pytest.skip(str(error))


class Launched:
    def __init__(self, folder):
        self.run, self.log, self.launchers, self.seen = folder / "run", folder / "log", [], set()

    def start(self, *command):
        env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "TMPDIR": str(self.log.parent)}
        with self.log.open("a") as log:
            words = [str(word) for word in command]
            self.launchers.append(
                psutil.Popen(
                    words, env=env, cwd=self.log.parent, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            )

    def alive(self):
        for launcher in self.launchers:
            with suppress(psutil.NoSuchProcess):
                self.seen |= {launcher, *launcher.children(recursive=True)}
        alive = []
        for process in self.seen:
            with suppress(psutil.NoSuchProcess):
                alive += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return alive

    def until(self, happened):
        wait_for(
            lambda: happened() or all(each.poll() is not None for each in self.launchers), self.log.read_text
        )
        assert happened(), self.log.read_text()

    def stop(self, number=signal.SIGTERM):
        """Signals the last launcher once the run is under way. All ranks must save one step, and exit."""
        self.until(lambda: len(losses(self.run)) >= STEPS)
        self.alive()
        self.launchers[-1].send_signal(number)
        wait_for(lambda: not self.alive(), self.log.read_text)
        step = len(losses(self.run))
        assert saved_steps(self.run)[-1] == step
        assert self.log.read_text().count(f"saved step {step};") == 1

    def layout(self):
        env = json.loads((self.run / "env.json").read_text())
        return env["ranks"], env["expert_ranks"]


@pytest.fixture
def job(tmp_path):
    yield (job := Launched(tmp_path))
    for process in job.alive():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for launcher in job.launchers:
        launcher.wait()


def test_local_ranks_say_nothing_but_progress_and_listen_on_the_loopback_only(job, alone):
    job.start("pmoe", *argv(job.run, SHARDED, *ENDLESS), "--ranks", 2)
    job.until(lambda: losses(job.run))
    sockets = [each for process in job.alive() for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    job.stop(signal.SIGUSR1)
    assert job.launchers[0].wait() == 128 + signal.SIGUSR1
    assert (losses(job.run)[:STEPS], job.layout()) == (alone, (2, 2))
    assert all(line.startswith(("new run", "step ", "pmoe: ")) for line in job.log.read_text().splitlines())


def test_mpiexec(job, alone):
    pytest.importorskip("mpi4py")
    job.start(
        "mpiexec", "-launcher", "fork", "-iface", "lo", "-n", 2, "pmoe", *argv(job.run, SHARDED, *ENDLESS)
    )
    job.stop()
    assert (losses(job.run)[:STEPS], job.layout()) == (alone, (2, 2))


def test_the_deepspeed_launcher(job, alone):
    job.start(
        "deepspeed",
        "--num_gpus",
        2,
        "--master_port",
        free_port(),
        "--module",
        "pmoe",
        *argv(job.run, SHARDED, *ENDLESS),
    )
    job.stop()
    assert (losses(job.run)[:STEPS], job.layout()) == (alone, (2, 2))


def test_slurm_s_variables_for_two_nodes_of_two(tmp_path, alone):
    shared = dict.fromkeys(("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"))
    shared |= {
        "SLURM_PTY_PORT": "4000",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "4",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
    }
    ranks = [Rank(shared | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank % 2)}) for rank in range(4)]
    job = Launched(tmp_path)
    # With this key the experts go over the ranks of one node, which shows that those were found.
    assert run_job(argv(job.run, "parallel.batch_norm=local"), ranks).codes == [0] * 4
    assert (losses(job.run), job.layout()) == (alone, (4, 2))


def test_torchrun_restarts_a_job_whose_rank_was_killed(job, alone):
    torchrun = "torchrun", "--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}"
    job.start(*torchrun, "-m", "pmoe", *argv(job.run, SHARDED, *ENDLESS, "checkpoint.every=2"))
    job.until(lambda: saved_steps(job.run))
    job.launchers[0].children()[-1].kill()
    job.until(lambda: f"resuming {job.run} at step" in job.log.read_text())
    resumed = saved_steps(job.run)[-1]
    job.until(lambda: saved_steps(job.run)[-1] > resumed)
    job.stop()
    assert (losses(job.run)[:STEPS], job.layout()) == (alone, (2, 2))


def test_elastic_torchrun_across_two_nodes(job, nodes, alone):
    for node, address in zip(nodes, ADDRESSES, strict=False):
        meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400", f"--local-addr={address}"
        options = (
            "--nnodes=2:3",
            f"--rdzv-conf=is_host={address == ADDRESSES[0]},last_call_timeout=1",
            *meeting,
        )
        job.start(*node, "torchrun", *options, "-m", "pmoe", *argv(job.run, *ENDLESS))
    job.stop()
    assert (losses(job.run)[:STEPS], job.layout()[0]) == (alone, 2)
    assert "Gbit/s between nodes" in job.log.read_text()
    assert job.log.read_text().count("start torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1") == 1


def test_the_deepspeed_launcher_across_two_nodes(job, nodes, alone, tmp_path):
    (tmp_path / "hosts").write_text("".join(f"{address} slots=1\n" for address in ADDRESSES[:2]))
    for number, node in enumerate(nodes):
        options = "--hostfile=hosts", "--no_ssh", f"--node_rank={number}", f"--master_addr={ADDRESSES[0]}"
        job.start(*node, "deepspeed", *options, "--module", "pmoe", *argv(job.run, SHARDED))
    assert [launcher.wait() for launcher in job.launchers] == [0, 0], job.log.read_text()
    assert (losses(job.run), job.layout()) == (alone, (2, 2))


@pytest.mark.parametrize(
    ("status", "requeued"), [(128 + signal.SIGUSR1, True), (0, False), (1, False), (143, False)]
)
def test_the_batch_script_requeues_after_the_warning_only(tmp_path, status, requeued):
    for name, code in (("srun", status), ("scontrol", 0)):
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '%s|' {name} \"$@\"\nexit {code}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "script").write_bytes(subprocess.check_output([BIN / "pmoe", "sbatch"]))
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    done = subprocess.run(["bash", tmp_path / "script", "demo", "run.dir=a $b"], env=env, capture_output=True)
    assert done.returncode == status
    assert done.stdout.decode().endswith("|pmoe|train|demo|run.dir=a $b|" + "scontrol|requeue|7|" * requeued)


def test_help_and_a_mistake_in_a_recipe_import_no_torch():
    for words, code in ((["--help"], 0), (["train", "demo", "--ranks=2", "moe.expert=2"], 1)):
        done = subprocess.run(
            [sys.executable, "-Ximporttime", "-m", "pmoe", *words], capture_output=True, text=True
        )
        assert done.returncode == code
        assert "pmoe.launch.ranks" in done.stderr
        assert " torch" not in done.stderr
