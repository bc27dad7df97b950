"""What holds for whole networks: sizes, independence of batch mates, precision, and derivatives."""

import pytest
import torch
import torchvision
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from pmoe.models.config import ROUTERS
from pmoe.models.layer import moe_layers
from pmoe.models.networks.build import Shape, build
from tests.models.cases import config_of, run, step_for

SMALL = Shape(3, 16, 16, 2)
VIT = "tiny-vit model.patch=4 moe.router_std=0.5"
WRN = "tiny-wrn moe.router_std=0.1"
NETWORKS = {
    **{f"vit, {router}": f"{VIT} moe.router={router} moe.input_norm=true" for router in ROUTERS.shipped},
    "vit, expert choice in groups": f"{VIT} moe.group=2 moe.renormalise=true model.pool=token",
    "vit, top-k in groups": f"{VIT} moe.router=top_k moe.group=2 moe.priority=true moe.shared=true",
    "vit, top-k with its own capacity": f"{VIT} moe.router=top_k moe.group=2 moe.eval_capacity_factor=0.5",
    "vit, dropless": f"{VIT} moe.router=top_k moe.form=shazeer moe.dropless=true moe.bias_rate=0.01",
    "wrn": f"{WRN} moe.patch=2 moe.kernel=3",
    "wrn, top-k in groups": f"{WRN} moe.router=top_k moe.group=2 moe.blocks=[0,-1]",
    "resnet, sparse": "cifar10-resnet18-sparse moe.uniform_steps=0",
    "two layers": "collage-joint model.patch=4 moe.router_std=0.5 model.init_std=1",
}


def network_of(line, shape=SMALL, seed=0):
    config = config_of(line)
    return build(config.model, config.moe, shape, seed)


def images(count):
    return torch.randn(count, *SMALL[:3], generator=torch.Generator().manual_seed(0))


def loss_of(network, x, step):
    logits, stats = run(network, x, step)
    loss = F.cross_entropy(logits.float(), torch.arange(len(x), device=x.device) % 2)
    return loss + sum(layer.aux_loss for layer in stats), stats


def count_of(line, shape):
    with torch.device("meta"):
        return sum(p.numel() for p in network_of(line, shape).parameters())


@pytest.mark.parametrize(
    ("recipe", "shape", "count"),
    [
        ("cifar10-wrn-pmoe", Shape(3, 32, 32, 10), 3_962_890),
        ("cifar10-wrn", Shape(3, 32, 32, 10), 7_438_730),
        ("celeba-smiling-wrn-pmoe", Shape(3, 64, 64, 4), 7_320_324),
        ("celeba-smiling-wrn", Shape(3, 64, 64, 4), 7_434_884),
        # timm's counts for vit_tiny, small, base and large_patch16_224.
        *[
            (
                f"cifar10-vit model.size={size} model.patch=16 model.pool=token",
                Shape(3, 224, 224, 1000),
                count,
            )
            for size, count in {"Ti": 5_717_416, "S": 22_050_664, "B": 86_567_656, "L": 304_326_632}.items()
        ],
    ],
)
def test_parameter_counts_are_the_published_ones(recipe, shape, count):
    assert count_of(recipe, shape) == count


@pytest.mark.parametrize(
    ("head", "count"),
    [
        ("dense", 513 * 512 + 513 * 10),
        ("mixture", 8 * (513 * 64 + 65 * 10) + 8 * 512),
        ("sparse", 8 * (513 * 64 + 65 * 10) + 2 * 8 * 512),
    ],
)
def test_the_three_resnet_heads_are_matched_in_size(head, count):
    total = count_of(f"cifar10-resnet18-{head} moe.input_norm=false", Shape(3, 32, 32, 10))
    assert total == 11_168_832 + count
    assert round(total / 1e6, 2) == 11.44


def test_the_resnets_trunk_is_torchvisions_and_can_be_narrowed():
    trunk, theirs = network_of("cifar10-resnet18-dense").trunk, torchvision.models.resnet18()
    theirs.conv1, theirs.maxpool, theirs.fc = trunk.conv1, torch.nn.Identity(), torch.nn.Identity()
    assert trunk.layer3[0].conv1.weight.std().item() == pytest.approx((2 / 9 / 256) ** 0.5, rel=0.02)
    trunk.load_state_dict({k: v for k, v in theirs.state_dict().items() if "num_batches" not in k})
    torch.testing.assert_close(trunk.eval()(images(2)), theirs.eval()(images(2)))
    narrow = network_of("cifar10-resnet18-sparse model.channels=4")
    assert narrow.trunk(images(2)).shape == (2, 32)
    assert narrow.head.experts.hidden == 32 // 8


def test_the_wrn_can_start_as_keras_does():
    state = network_of(
        "celeba-smiling-wrn-pmoe model.width=2 model.init=xavier", Shape(3, 64, 64, 40)
    ).state_dict()
    fans = {
        "blocks.1.conv1.weight": 9 * (32 + 64),
        "blocks.1.shortcut.weight": 32 + 64,
        "blocks.2.moe.experts.weight": 9 * (128 + 16),
        "head.weight": 128 + 40,
    }
    for name, fan in fans.items():
        assert state[name].std().item() == pytest.approx((2 / fan) ** 0.5, rel=0.04), name
    assert state["blocks.2.moe.router.weight"].std().item() == pytest.approx(1e-4, rel=0.04)
    assert not any(value.any() for name, value in state.items() if name.endswith("bias"))


@pytest.mark.parametrize(
    ("keys", "blocks"),
    [
        ("", [1, 3, 5]),
        ("moe.last=2", [3, 5]),
        ("moe.blocks=[-1,0,0]", [0, 5]),
        ("moe.experts=0", []),
    ],
)
def test_the_chosen_blocks_have_experts(keys, blocks):
    assert list(moe_layers(network_of(f"{VIT} model.depth=6 {keys}"))) == [f"blocks.{n}.mlp" for n in blocks]


def test_wrn_pmoe_is_the_papers_network():
    network, x = network_of(f"{WRN} moe.patch=2 moe.kernel=3").train(), images(4)

    def normed(module, x):
        return F.batch_norm(x, None, None, module.weight, module.bias, training=True, eps=1e-3).relu()

    def conv(module, x, stride=1):
        return F.conv2d(x, module.weight, module.bias, stride, module.weight.shape[2] // 2)

    y = conv(network.stem, x)
    for block, stride in zip(network.blocks[:2], (1, 2), strict=True):
        inner = normed(block.norm2, conv(block.conv1, normed(block.norm1, y), stride))
        y = conv(block.conv2, inner) + conv(block.shortcut, y, stride)
    last = network.blocks[2]
    y = last.moe(conv(last.conv1, normed(last.norm1, y), 2))
    torch.testing.assert_close(network(x), network.head(normed(network.norm, y).mean((2, 3))))


def test_the_wrn_routes_as_the_paper_does_by_default():
    (layer,) = moe_layers(network_of("cifar10-wrn-pmoe model.width=2", Shape(3, 32, 32, 10))).values()
    assert layer.config.gate == "patches"
    assert layer.router.capacity(64) == 16
    assert layer.router.weight.std().item() == pytest.approx(1e-4, rel=0.15)


@pytest.mark.parametrize(("name", "taken"), [("cnn", 16), ("separate", 2), ("joint", 6)])
def test_the_two_layer_models_follow_the_papers_formula(name, taken):
    network = network_of(f"collage-{name}", Shape(1, 112, 112, 2))
    x = torch.rand(1, 1, 112, 112, generator=torch.Generator().manual_seed(0))
    cells = [x[0, 0, y : y + 28, z : z + 28].flatten() for y in range(0, 112, 28) for z in range(0, 112, 28)]
    if name == "cnn":
        w, a, routers = network.w1[None], network.w2[None], torch.zeros(1, 784)
    else:
        w, a, routers = network.moe.experts.w1, network.moe.experts.w2, network.moe.router.weight
    f = 0
    for s, router in enumerate(routers):
        scores = torch.stack([router @ cell for cell in cells])
        chosen = scores.argsort(descending=True, stable=True)[:taken]
        gates = scores[chosen].softmax(0) if name == "joint" else torch.ones(taken)
        for j, gate in zip(chosen, gates, strict=True):
            f += gate * (a[s, :, 0] * (cells[j] @ w[s]).relu()).sum() / 16
    torch.testing.assert_close(network(x)[0], torch.stack([torch.tensor(0.0), f]))
    assert w.shape[0] * w.shape[2] == 40
    assert w.std().item() == pytest.approx(0.01 if name == "joint" else 0.1, rel=0.05)
    assert not (network.w2 if name == "cnn" else a).requires_grad
    if name == "separate":
        assert a.flatten().tolist() == [1] * 20 + [-1] * 20


@pytest.mark.parametrize("case", NETWORKS)
@torch.no_grad()
def test_in_evaluation_an_image_does_not_depend_on_its_batch_mates(case):
    network, x = network_of(NETWORKS[case]).eval(), images(7)
    together = network(x)
    assert torch.equal(together, network(x))
    assert together.std(0).max() > 1e-4
    torch.testing.assert_close(torch.cat([network(image[None]) for image in x]), together)
    torch.testing.assert_close(network(x[[5, 0, 5, 5]]), together[[5, 0, 5, 5]])


@pytest.mark.parametrize("case", NETWORKS)
def test_under_bf16_routers_stay_fp32(case):
    network, step = network_of(NETWORKS[case]), step_for(4)
    layer, inputs = next(iter(moe_layers(network).values())), []
    layer.register_forward_pre_hook(lambda _, args: inputs.append(args))
    with torch.autocast("cpu", torch.bfloat16):
        loss, (stats, *_) = loss_of(network, images(4), step)
    loss.backward()
    _, (exact,) = run(layer, inputs[0][0].float(), step)
    assert stats.probability_BNE.dtype == stats.aux_loss.dtype == torch.float32
    torch.testing.assert_close(tuple(stats.plan), tuple(exact.plan), rtol=0, atol=0)
    assert layer.router.weight.grad.isfinite().all() and layer.router.weight.grad.any()


@pytest.mark.parametrize("router", ROUTERS.shipped)
def test_a_network_cast_to_bf16_still_routes_in_fp32(router):
    network = network_of(NETWORKS[f"vit, {router}"]).bfloat16().eval()
    logits, (stats,) = run(network, images(2).bfloat16(), None)
    assert (logits.dtype, stats.probability_BNE.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("case", [case for case in NETWORKS if case.startswith("vit")])
def test_recomputation_changes_nothing(case):
    results = []
    for recompute in (False, True):
        noisy = "model.drop_path=0.4 moe.input_dropout=0.2 moe.losses.z=0.1"
        network = network_of(f"{NETWORKS[case]} {noisy} model.recompute={recompute}")
        calls = []
        network.blocks[1].norm1.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        loss, (stats,) = loss_of(network, images(4), step_for(4))
        loss.backward()
        assert len(calls) == 1 + recompute
        results.append(
            (loss, stats.losses, stats.tokens_per_expert_E, [p.grad for p in network.parameters()])
        )
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_stochastic_depth_drops_whole_images_at_a_rate_that_rises_with_depth():
    network, keys = network_of(f"{VIT} model.depth=3 model.drop_path=0.5"), step_for(4000).seeds_B
    for block, rate in zip(network.blocks, (0, 0.25, 0.5), strict=True):
        kept = block.drop_path1(torch.ones(4000, 2, 3), keys).flatten(1)
        assert (kept == kept[:, :1]).all()
        assert (kept == 0).float().mean().item() == pytest.approx(rate, abs=0.03)
        assert kept.max().item() == pytest.approx(1 / (1 - rate))


@pytest.mark.parametrize("case", [case for case in NETWORKS if "dropless" not in case])
def test_training_runs_on_the_meta_device_so_no_shape_depends_on_the_data(case):
    with torch.device("meta"):
        network = network_of(NETWORKS[case])
        loss_of(network, torch.empty(4, *SMALL[:3]), step_for(4))[0].backward()
    assert all(p.grad.shape == p.shape for p in network.parameters() if p.requires_grad)


@pytest.mark.parametrize("case", [case for case in NETWORKS if "resnet" not in case])
def test_double_backward_equals_that_of_plain_operations(case, monkeypatch):
    network, x = network_of(NETWORKS[case]).eval(), images(3)
    weights = [p for p in network.parameters() if p.requires_grad]
    torch.manual_seed(0)
    direction = [torch.randn_like(p) for p in weights]

    def product():
        with sdpa_kernel(SDPBackend.MATH):
            loss, _ = loss_of(network, x, None)
        grads = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
        slope = sum((grad * along).sum() for grad, along in zip(grads, direction, strict=True))
        return torch.cat([v.flatten() for v in torch.autograd.grad(slope, weights, materialize_grads=True)])

    ours = product()
    # The paths for export use torch's own operations in place of every custom backward.
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    assert ours.any()
    torch.testing.assert_close(ours, product(), rtol=0, atol=1e-4 * float(ours.abs().max()))
