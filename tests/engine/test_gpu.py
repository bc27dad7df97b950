"""The CUDA and NCCL path, on as many GPUs as there are. Run with `make test-gpu`."""

import itertools

import pytest
import torch

from pmoe.engine.parallel.groups import make_context
from pmoe.models.networks.build import Shape, build
from tests.engine.test_compile import compiled_training
from tests.engine.test_parity import MAIN, NETWORKS, ROUTERS, assert_plain_steps, config_of, trajectories
from tests.library import loops
from tests.library.test_parallelize import three_steps
from tests.ranks import run_ranks

pytestmark = pytest.mark.gpu


def need(gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")


@pytest.mark.parametrize(("ranks", "expert_ranks"), [(1, 1), (2, 1), (2, 2), (4, 2)])
def test_a_step_on_gpus_equals_one_on_cpu(ranks, expert_ranks):
    need(ranks)
    cases = MAIN | ROUTERS
    for name, path in run_ranks(ranks, trajectories, cases, expert_ranks, device="cuda")[0].items():
        # Other kernels round otherwise, which can flip a ReLU.
        assert_plain_steps(config_of(cases[name]), path, tolerance=1e-3)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("network", NETWORKS)
def test_the_default_bf16_compiled_step_is_one_graph_and_near_fp32(network, ranks):
    need(ranks)
    path, graphs, breaks = run_ranks(
        ranks, compiled_training, f"{NETWORKS[network]} train.precision=bf16", device="cuda"
    )[0]
    assert (graphs, breaks) == (1, {})
    assert_plain_steps(config_of(NETWORKS[network]), path, tolerance=0.1)


def own_loops(world):
    cases = itertools.product(loops.ROUTERS, (False, True))
    return {case: three_steps(case[0], world.size, case[1]) for case in cases}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_users_loop_on_gpus_equals_one_on_cpu_with_and_without_fsdp(ranks):
    need(ranks)
    for (router, _), weights in run_ranks(ranks, own_loops, device="cuda")[0].items():
        torch.testing.assert_close(weights, loops.alone(router), rtol=0, atol=1e-3)


def passes_with_syncs_forbidden(world):
    for line in (*NETWORKS.values(), ROUTERS["v-moe"], ROUTERS["soft"]):
        config = config_of(line)
        network = build(config.model, config.moe, Shape(1, 32, 32, 10), 0, make_context(world.size)).cuda()
        images = torch.randn(8, 1, 32, 32, device="cuda")
        # The first pass may sync, to choose its kernels.
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            network(images).sum().backward()
        torch.cuda.set_sync_debug_mode("default")


def test_forward_and_backward_never_wait_for_the_device():
    run_ranks(1, passes_with_syncs_forbidden, device="cuda")
