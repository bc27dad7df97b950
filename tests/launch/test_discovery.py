"""Which rank, node, GPU and cores a process has, from what launchers really set."""

import os
import subprocess
import sys
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from pmoe.engine.runtime import devices, rendezvous
from pmoe.engine.runtime.devices import Place
from pmoe.errors import UserError
from pmoe.launch import discovery
from pmoe.launch.cli import parse

# As Slurm 22.05 sets them.
BATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "16", "SLURM_PROCID": "0", "SLURM_TASK_PID": "9"}
TASK = BATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_JOB_NODELIST": "gpu[01-04]",
    "SLURM_STEP_NODELIST": "gpu[03-04]",
    "PMI_RANK": "5",
}


@pytest.fixture
def env(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def test_srun_gives_the_step_s_ranks_and_first_node(env):
    env.update(TASK)
    discovery.adopt()
    assert [env[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")] == [
        "5",
        "8",
        "1",
        "gpu03",
    ]
    ports = {
        discovery._from_slurm(TASK | {name: "1"})["MASTER_PORT"] for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")
    }
    assert len(ports | {env["MASTER_PORT"]}) == 3


@pytest.mark.parametrize(
    "variables",
    [{}, {"WORLD_SIZE": "4"}, BATCH, TASK | {"SLURM_STEP_ID": "4294967290"}],
    ids=["nothing", "a stray variable", "batch script", "salloc"],
)
def test_a_shell_is_one_rank(env, variables):
    env.update({name: value for name, value in variables.items() if name != "PMI_RANK"})
    discovery.adopt()
    assert rendezvous.world_size() == 1


def test_torchrun_inside_slurm_keeps_its_own_ranks(env):
    torchrun = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "3", "MASTER_ADDR": "a", "MASTER_PORT": "1"}
    env.update(TASK | torchrun)
    discovery.adopt()
    assert {name: env[name] for name in torchrun} == torchrun


@pytest.mark.parametrize("rank", ["2", "-1", "x"])
def test_a_rank_outside_the_world_is_refused(env, rank):
    env.update(RANK=rank, WORLD_SIZE="2")
    with pytest.raises(UserError, match="not a rank"):
        discovery.adopt()


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("a1", "a1"), ("a,b[1-2]", "a"), ("g[007,010-012],h", "g007"), ("r[2-3]n[08-09].x", "r2n08.x")],
)
def test_the_first_of_slurm_s_nodes(nodes, host):
    assert discovery.first_host(nodes) == host


@pytest.mark.parametrize("flag", [["--local_rank=1"], ["--local-rank=1"], ["--local-rank", "1"]])
def test_a_launcher_s_flag_is_accepted_and_options_may_stand_among_overrides(flag):
    args = parse([*flag, "train", "demo", "a=1", "--ranks", "2", "b=2"])
    assert (args.recipe, args.ranks, args.overrides) == ("demo", 2, ["a=1", "b=2"])


def test_ranks_agree_on_a_new_name_in_a_store_that_a_killed_job_used():
    store, names = dist.HashStore(), []

    def meet(rank):
        names.append(rendezvous._fresh_name(store, rank, 3, 60))

    for _ in range(2):
        # Rank 0 comes last, so that the others would find the old name if they could.
        threads = [threading.Thread(target=meet, args=[rank]) for rank in (2, 1, 0)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        store.add("pmoe/tickets", 1)
    assert len(set(names[:3])) == len(set(names[3:])) == 1
    assert names[0] != names[3]


def place(host="a", node="0", cores="0", gpu=None):
    return Place(host=host, node=node, cores=set(cores), gpu=gpu)


@pytest.mark.parametrize(("hosts", "together"), [("aaaa", 4), ("aaaabbbb", 4), ("aaaabb", 2), ("abab", 1)])
def test_expert_groups_can_stay_inside_a_node(hosts, together):
    assert devices.node_ranks([place(host) for host in hosts]) == together
    assert devices.node_ranks([place(node=node) for node in hosts]) == together


def threads(places, rank):
    return devices.threads(*devices.core_shares(places)[rank])


def places_seeing(monkeypatch, shown):
    """A node's ranks, each shown the given GPUs by a stand-in for CUDA."""
    places = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for rank, gpus in enumerate(shown):
        os.environ["LOCAL_RANK"] = str(rank)
        monkeypatch.setattr(torch.cuda, "device_count", gpus.__len__)
        monkeypatch.setattr(
            torch.cuda,
            "get_device_properties",
            lambda device, gpus=gpus: SimpleNamespace(uuid=gpus[device.index]),
        )
        places.append(devices.here(rank, devices.pick_device("auto")))
    devices.check_gpus(places)
    return "".join(each.gpu for each in places)


@pytest.mark.parametrize("shown", [["wxyz"] * 4, ["w", "x", "y", "z"], ["wx", "wx", "yz", "yz"]])
def test_each_rank_gets_a_gpu_of_its_own(env, monkeypatch, shown):
    assert places_seeing(monkeypatch, shown) == "wxyz"


@pytest.mark.parametrize(
    ("shown", "told"), [(["w"] * 2, "2 ranks for 1 GPU;"), (["wx"] * 3, "3 ranks for 2 GPUs")]
)
def test_more_ranks_than_gpus_are_refused(env, monkeypatch, shown, told):
    with pytest.raises(UserError, match=told):
        places_seeing(monkeypatch, shown)


def test_a_node_without_a_gpu_is_refused_beside_one_with():
    with pytest.raises(UserError, match="on b sees no GPU"):
        devices.check_gpus([place(gpu="w"), place("b")])


def test_ranks_share_physical_cores_within_the_quota(env, monkeypatch, tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)

    monkeypatch.setattr(devices, "SYSTEM", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(24)), raising=False)
    for cpu in range(24):
        write(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 12},{cpu % 12 + 12}\n")
    unbound = [devices.here(0, torch.device("cpu"))] * 3
    assert threads([*unbound, place("elsewhere")], 0) == 4
    assert threads([place(cores="012"), place(cores="3")], 0) == 3
    write("fs/cgroup/cpu.max", "600000 100000\n")
    assert threads(unbound, 0) == 2
    env["OMP_NUM_THREADS"] = "1"
    assert threads(unbound, 0) == 1
    env["TORCHELASTIC_RUN_ID"] = "none"
    assert threads(unbound, 0) == 2


PTY = TASK | {"SLURM_PTY_PORT": "4000", "SLURM_PROCID": "0"}


@pytest.fixture
def task(request):
    """The process that Slurm started for the step, with a terminal or without."""
    primary, secondary = os.openpty()
    opening = f"open({os.ttyname(secondary)!r}); " if request.param else ""
    command = [sys.executable, "-c", f"{opening}print(flush=True); input()"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        process.stdout.readline()
        yield process.pid
        process.kill()
    os.close(primary)
    os.close(secondary)


@pytest.mark.parametrize(("task", "size"), [(True, 1), (False, 8)], indirect=["task"])
def test_a_step_started_from_a_slurm_shell_is_a_job_and_the_shell_is_not(env, monkeypatch, task, size):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    env.update(PTY | {"SLURM_TASK_PID": str(task)})
    del env["PMI_RANK"]
    discovery.adopt()
    assert rendezvous.world_size() == size


def test_a_task_that_srun_gave_a_terminal_is_a_rank(env, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    env.update(PTY | {"SLURM_TASK_PID": str(os.getpid())})
    discovery.adopt()
    assert rendezvous.world_size() == 8


@pytest.mark.parametrize(
    ("warning", "gpus"), [("CUDA initialization: The NVIDIA driver is too old", 0), ("", 8)]
)
def test_a_gpu_that_cuda_cannot_start_on_is_refused_unless_the_cpu_is_asked_for(
    env, monkeypatch, warning, gpus
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(warnings.warn(warning, stacklevel=1)))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(UserError, match=r"too old.* parallel\.device=cpu or CUDA_VISIBLE_DEVICES=-1"):
        devices.pick_device("auto")
    assert devices.pick_device("cpu").type == "cpu"
    env["CUDA_VISIBLE_DEVICES"] = "-1"
    assert devices.pick_device("auto").type == "cpu"
