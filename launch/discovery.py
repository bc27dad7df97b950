"""Puts what any launcher says about this rank into torchrun's environment variables."""

import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from pmoe.engine.runtime import signals
from pmoe.engine.runtime.rendezvous import STORE_FILE
from pmoe.errors import UserError

Variables = Mapping[str, str]
FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""Slurm numbers the batch script and `salloc`'s shell from here."""


def adopt() -> None:
    """The innermost launcher counts: torchrun or mpiexec inside a Slurm job sees Slurm's variables too."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        if not (env["RANK"] + env["WORLD_SIZE"]).isdecimal() or int(env["RANK"]) >= int(env["WORLD_SIZE"]):
            raise UserError(f"RANK={env['RANK']} is not a rank of WORLD_SIZE={env['WORLD_SIZE']}; unset both")
        if "CROSS_RANK" in env:
            env["GROUP_RANK"] = env["CROSS_RANK"]
        signals.follow(_launchers(env))
    elif "OMPI_COMM_WORLD_SIZE" in env or "MPI_LOCALRANKID" in env:
        env.update(_from_mpi(env))
    elif _is_srun_task(env):
        env.update(_from_slurm(env))
    elif "PMI_RANK" in env or "PMIX_RANK" in env:
        env.update(_from_mpi(env))


def _launchers(env: Variables) -> list[int]:
    """The `deepspeed` command dies of SIGTERM without telling its ranks, and any launcher may be killed."""
    if not env.keys() & {"TORCHELASTIC_RUN_ID", "CROSS_RANK", STORE_FILE}:
        return []
    parent = os.getppid()
    try:
        front = psutil.Process(psutil.Process(parent).ppid())
        names = {Path(word).name for word in front.cmdline()[:3]}
    except psutil.Error:
        return [parent]
    return [parent, front.pid] if names & {"deepspeed", "ds", "deepspeed.launcher.runner"} else [parent]


def _is_srun_task(env: Variables) -> bool:
    """A batch script or an interactive shell has SLURM_NTASKS too, but is only one process."""
    if "SLURM_PROCID" not in env or _is_in_a_shell(env):
        return False
    if "SLURM_STEP_ID" in env:
        return 0 <= int(env["SLURM_STEP_ID"]) < FIRST_SPECIAL_STEP
    return "SLURM_TASK_PID" not in env and env.get("ENVIRONMENT") != "BATCH"


def _is_in_a_shell(env: Variables) -> bool:
    """Whether this runs inside `srun --pty bash`, or in a batch script that was submitted from there.

    Every step that is started from such a shell inherits its variables, so only the processes can tell.
    """
    task = int(env.get("SLURM_TASK_PID", 0))
    if "SLURM_PTY_PORT" not in env or env["SLURM_PROCID"] != "0" or task == os.getpid():
        return False
    with suppress(psutil.Error):
        process = psutil.Process(task)
        if process.terminal() or ".batch]" in " ".join(psutil.Process(process.ppid()).cmdline()):
            return True
    return os.isatty(0)


def first_host(nodes: str) -> str:
    """Of a list such as `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).split(",")[0]


def _from_slurm(env: Variables) -> Variables:
    def first(*names: str, otherwise: str) -> str:
        return next((env[name] for name in names if name in env), otherwise)

    nodes = first("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST", otherwise="localhost")
    # Jobs and steps that share a node get ports of their own, below those that Linux hands out.
    port = 20000 + (int(env.get("SLURM_JOB_ID", 0)) * 37 + int(env.get("SLURM_STEP_ID", 0))) % 12000
    return {
        "RANK": env["SLURM_PROCID"],
        "WORLD_SIZE": first("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", otherwise="1"),
        "LOCAL_RANK": env.get("SLURM_LOCALID", "0"),
        "MASTER_ADDR": env.get("MASTER_ADDR", first_host(nodes)),
        "MASTER_PORT": env.get("MASTER_PORT", str(port)),
    }


def _from_mpi(env: Variables) -> Variables:
    """MPI only introduces the ranks. Then it is shut down, so that a rank may exit at any time."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UserError(
            f"mpiexec needs mpi4py and an MPI library ({str(error).splitlines()[0]}); pip install mpi4py"
        ) from error
    with socket.socket() as probe:
        probe.bind(("", 0))
        places = MPI.COMM_WORLD.allgather((socket.gethostname(), probe.getsockname()[1]))
    rank, hosts = MPI.COMM_WORLD.rank, [host for host, _ in places]
    MPI.Finalize()
    if int(env.get("OMPI_COMM_WORLD_SIZE", env.get("PMI_SIZE", len(hosts)))) != len(hosts):
        raise UserError("mpi4py loaded another MPI library than this mpiexec's; use the mpiexec of that one")
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(len(hosts)),
        "LOCAL_RANK": str(hosts[:rank].count(hosts[rank])),
        "MASTER_ADDR": env.get("MASTER_ADDR", hosts[0] if len(set(hosts)) > 1 else "127.0.0.1"),
        "MASTER_PORT": env.get("MASTER_PORT", str(places[0][1])),
    }
