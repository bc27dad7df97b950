"""`pmoe.parallelize` in a plain loop gives one process's weights on any layout, or an error."""

import copy
import functools
import io
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timm.optim import Lookahead
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import pmoe
from tests.engine.test_sharding import LargestTensor
from tests.library.loops import (
    ROUTERS,
    alone,
    assert_same,
    backward,
    batch,
    sgd,
    spread,
    torch_clip,
    train,
    vit,
)
from tests.ranks import run_ranks

LAYOUTS = {1: [1], 2: [2], 4: [2, 4]}
"""Expert ranks by ranks."""
alone = functools.cache(alone)


def three_steps(router, expert_ranks, fsdp):
    # Only rank 0's seed counts.
    model = spread(vit(router, seed=dist.get_rank()), expert_ranks, fsdp)
    return pmoe.full_state_dict(train(model, sgd(model)))


def save(folder, fsdp):
    model = spread(vit("loss-free"), 2, fsdp)
    train(model, optimizer := sgd(model), range(2))
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / str(fsdp))
    return pmoe.full_state_dict(model)


def resume(folder, saved_with_fsdp, fsdp):
    model = vit("loss-free")
    for parameter in model.parameters():
        parameter.data.zero_()
    optimizer = sgd(spread(model, dist.get_world_size(), fsdp))
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder / str(saved_with_fsdp))
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return pmoe.full_state_dict(train(model, optimizer, [2]))


def on_ranks(world, folder, full):
    results = {
        (router, size, fsdp): three_steps(router, size, fsdp)
        for router in ROUTERS
        for size in LAYOUTS[world.size]
        for fsdp in (False, True)
    }
    if full is None:
        results["saved"] = [save(folder, fsdp) for fsdp in (False, True)]
    else:
        results["resumed"] = [
            resume(folder, before, now) for before in (False, True) for now in (False, True)
        ]
        model = pmoe.parallelize(vit("loss-free", seed=1), expert_ranks=world.size)
        model.load_state_dict(full)
        results["reloaded"] = pmoe.full_state_dict(model)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    four = run_ranks(4, on_ranks, folder, None)
    return {4: four} | {ranks: run_ranks(ranks, on_ranks, folder, four[0]["saved"][0]) for ranks in (1, 2)}


@pytest.mark.parametrize("fsdp", [False, True], ids=["alone", "fsdp"])
@pytest.mark.parametrize("router", ROUTERS)
def test_three_clipped_steps_give_the_same_weights_on_1_2_and_4_ranks(results, router, fsdp):
    expected, start = alone(router), vit(router).state_dict()
    for name in ("blocks.1.mlp.router.weight", "blocks.1.mlp.experts.w1"):
        assert (expected[name] - start[name]).abs().max() > 1e-4
    for ranks, sizes in LAYOUTS.items():
        for size in sizes:
            for each_rank in results[ranks]:
                assert_same(each_rank[router, size, fsdp], expected)


@pytest.mark.parametrize("ranks", [1, 2])
def test_saved_on_4_ranks_it_loads_and_goes_on_as_if_unbroken(results, ranks):
    assert alone("loss-free")["blocks.0.mlp.router.bias"].any()
    for weights in (*results[4][0]["saved"], results[ranks][-1]["reloaded"]):
        assert_same(weights, alone("loss-free", 2))
    for weights in results[ranks][-1]["resumed"]:
        assert_same(weights, alone("loss-free"))


def compiled():
    model = pmoe.parallelize(vit("loss-free"))
    model.set_grad_checkpointing()
    return train(torch.compile(model, fullgraph=True, backend="aot_eager"), sgd(model))


def checkpointed():
    model = pmoe.parallelize(vit("loss-free"))
    model.set_grad_checkpointing()
    return train(model, sgd(model))


def reentrant():
    model = pmoe.parallelize(vit("loss-free"))
    for block in model.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=True)
    return train(model, sgd(model))


def copied():
    model = pmoe.parallelize(vit("loss-free"))
    model.eval()(batch(0)[0])
    return train(other := copy.deepcopy(model).train(), sgd(other))


def optimizer_first():
    optimizer = sgd(model := vit("loss-free"))
    return train(pmoe.parallelize(model), optimizer)


def unfrozen_later():
    model = vit("loss-free").requires_grad_(False)
    model.unused = torch.nn.Parameter(torch.ones(1))
    pmoe.parallelize(model).requires_grad_(True)
    del model.unused
    return train(model, sgd(model))


def from_meta(assign=False):
    with torch.device("meta"):
        model = vit("loss-free")
    pmoe.parallelize(model)
    (model if assign else model.to_empty(device="cpu")).load_state_dict(
        vit("loss-free").state_dict(), assign=assign
    )
    # The draws that set the layers' noise apart come after those of the weights, which the meta device skips.
    for module, source in zip(model.modules(), vit("loss-free").modules(), strict=True):
        if hasattr(source, "salt"):
            module.salt = source.salt
    return train(model, sgd(model))


def assigned():
    return from_meta(assign=True)


def loaded_with_a_mesh():
    model = vit("loss-free")
    whole = copy.deepcopy(model.state_dict())
    model.blocks[0].mlp.experts.w1.data.zero_()
    pmoe.parallelize(model, dist.init_device_mesh("cpu", (2,))).load_state_dict(whole)
    return train(model, sgd(model))


def in_a_wrapper():
    model = pmoe.parallelize(vit("loss-free"))
    return train(model, Lookahead(sgd(model)))


def scale_after_an_overflow():
    """In one rank's experts alone."""
    model, scaler = pmoe.parallelize(vit()), torch.amp.GradScaler("cpu", init_scale=8)
    model.blocks[0].mlp.experts.w1.register_hook(lambda grad: grad / dist.get_rank())
    scaler.scale(model(batch(0)[0]).sum()).backward()
    scaler.step(sgd(model))
    scaler.update()
    return scaler.get_scale()


def each_rank_saves_its_own():
    model = pmoe.parallelize(vit("loss-free"))
    train(model, optimizer := sgd(model), range(2))
    weights, moments = reloaded([model.state_dict(), optimizer.state_dict()])
    optimizer = sgd(model := pmoe.parallelize(vit("loss-free")))
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    return train(model, optimizer, [2])


def reloaded(value, from_rank_0=False):
    torch.save(value, file := io.BytesIO())
    content = [file.getvalue()]
    if from_rank_0:
        dist.broadcast_object_list(content)
    return torch.load(io.BytesIO(content[0]), weights_only=False)


WAYS = [
    compiled,
    checkpointed,
    reentrant,
    copied,
    optimizer_first,
    unfrozen_later,
    from_meta,
    assigned,
    loaded_with_a_mesh,
    in_a_wrapper,
    each_rank_saves_its_own,
]


def accumulated(model):
    """Also with a parameter that nothing uses."""
    model.unused = torch.nn.Parameter(torch.ones(2))
    backward(model, 0)
    if dist.is_initialized():
        with pmoe.no_sync(model):
            backward(model, 1)
    else:
        backward(model, 1)
    backward(model, 2)
    sgd(model).step()
    return pmoe.full_state_dict(model)


def built_on_meta(fsdp):
    """The layer's weights, and the largest tensor that this rank made for them."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = torch.nn.Sequential(pmoe.MoE(6, 512, router="top_k", bias_rate=0.1))
    with LargestTensor() as largest:
        if dist.is_initialized():
            model.blocks = []
            spread(model, 1 if fsdp == "replicas" else 2, fsdp)
        model.to_empty(device="cpu")
    return pmoe.full_state_dict(model), largest.values


def refusal(mistake):
    try:
        mistake()
    except pmoe.UserError as error:
        return str(error)
    return None


def ddp_around_it():
    model = pmoe.parallelize(vit())
    model.blocks[0].mlp.experts.w1.data += dist.get_rank()
    before = pmoe.full_state_dict(model)
    wrapped = DistributedDataParallel(model)
    assert_same(pmoe.full_state_dict(model), before)
    backward(wrapped, 0)


def fsdp_with_no_mesh():
    model = fully_shard(pmoe.parallelize(vit()), mesh=dist.init_device_mesh("cpu", (2,)))
    train(model, sgd(model))


def rank_0s_state_dict():
    model = pmoe.parallelize(vit())
    model.load_state_dict(reloaded(model.state_dict(), from_rank_0=True))


def rank_0s_optimizer():
    train(model := pmoe.parallelize(vit()), optimizer := sgd(model), [0])
    optimizer.load_state_dict(reloaded(optimizer.state_dict(), from_rank_0=True))


def torchs_clipping():
    model = pmoe.parallelize(vit("mixture"))
    train(model, sgd(model), range(4), torch_clip)


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    train(model := pmoe.parallelize(vit()), ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD))


def optimizer_before_the_mesh():
    optimizer = sgd(model := vit())
    train(pmoe.parallelize(model, dist.init_device_mesh("cpu", (1, 2))), optimizer)


def fsdp_alone():
    train(model := fully_shard(vit("loss-free"), mesh=dist.init_device_mesh("cpu", (2,))), sgd(model))


MISTAKES = {
    zero_redundancy: "would copy one rank's experts",
    optimizer_before_the_mesh: "make it after pmoe.parallelize",
    fsdp_alone: r"call pmoe.parallelize\(model, mesh\) first",
    lambda: saved_bytes(pmoe.parallelize(vit())): "save pmoe.full_state_dict",
    ddp_around_it: "use pmoe.parallelize.model. alone",
    lambda: backward(DistributedDataParallel(vit("loss-free")), 0): "use pmoe.parallelize.model. alone",
    lambda: pmoe.parallelize(DistributedDataParallel(vit())): "give it the plain model",
    lambda: pmoe.parallelize(pmoe.parallelize(vit())): "parallel already",
    lambda: pmoe.parallelize(vit(), expert_ranks=4): r"use one of \[1, 2\]",
    lambda: pmoe.parallelize(vit(mlp_ratio=1 + dist.get_rank())): "built different models",
    lambda: pmoe.parallelize(vit()).load_state_dict(
        {"blocks.0.mlp.experts.b2": torch.zeros(2, 24)}
    ): "has 4 experts",
    fsdp_with_no_mesh: "give pmoe.parallelize a DeviceMesh",
    rank_0s_state_dict: "holds the experts of another rank",
    rank_0s_optimizer: "holds the experts of another rank",
    torchs_clipping: "Clip with pmoe.clip_grad_norm_",
}


def on_two_ranks(world):
    model = DistributedDataParallel(vit("mixture").eval())
    return {
        **{way.__name__: pmoe.full_state_dict(way()) for way in WAYS},
        "accumulated": accumulated(pmoe.parallelize(vit("loss-free"))),
        "meta": [built_on_meta(fsdp) for fsdp in (False, True, "replicas")],
        "scale": scale_after_an_overflow(),
        "ddp": train(model, sgd(model), clip=torch_clip).module.state_dict(),
        "part": saved_bytes(pmoe.parallelize(vit()).state_dict()),
        "refusals": [refusal(mistake) for mistake in MISTAKES],
    }


def saved_bytes(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture(scope="module")
def two():
    return run_ranks(2, on_two_ranks)


@pytest.mark.parametrize("way", [way.__name__ for way in WAYS])
def test_other_ways_to_write_the_loop_give_the_same_weights(two, way):
    for rank in two:
        assert_same(rank[way], alone("loss-free"))


def test_gradients_accumulate_with_and_without_no_sync(two):
    assert_same(two[1]["accumulated"], accumulated(vit("loss-free")))


def test_a_model_from_the_meta_device_makes_only_its_own_experts_and_the_same_ones(two):
    expected, whole = built_on_meta(False)
    assert expected["0.experts.w1"].std().item() == pytest.approx(6**-0.5, rel=0.05)
    assert expected["0.router.weight"].std().item() == pytest.approx(0.02, rel=0.3)
    for weights, _ in two[1]["meta"]:
        assert_same(weights, expected)
    assert [largest for _, largest in two[1]["meta"][:2]] == [whole // 2] * 2


def test_an_overflow_in_one_ranks_experts_skips_the_step_on_all(two):
    assert [rank["scale"] for rank in two] == [4, 4]


def test_ddp_alone_replicates_the_experts_and_is_right(two):
    model = vit("mixture").eval()
    assert_same(two[1]["ddp"], dict(train(model, sgd(model), clip=torch_clip).state_dict()))


@pytest.mark.parametrize("number", range(len(MISTAKES)))
def test_a_mistake_is_refused(two, number):
    assert re.search(list(MISTAKES.values())[number], two[1]["refusals"][number] or "no error")


def test_one_ranks_state_dict_does_not_pass_for_the_whole_model(two):
    with pytest.raises(pmoe.UserError, match=r"save pmoe\.full_state_dict"):
        vit().load_state_dict(torch.load(io.BytesIO(two[0]["part"]), weights_only=False))
