import json

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from pmoe.engine.checkpoints.stored import open_run
from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.training.classification import Classification
from pmoe.models.networks.build import Shape, build
from pmoe.studies.hessian import Curvature, analyse
from pmoe.studies.trained import Inputs, Trained

VIT = "tiny-vit model.depth=1 model.dim=2 model.heads=1 model.patch=4 model.norm_eps=0.5"
MOE = f"{VIT} moe.blocks=[0] moe.experts=3 moe.hidden=2 moe.router_std=1"
TWO_LAYER = "model.patch=2 model.neurons=8 model.init_std=1"
# The recipe, and for a model too large for an explicit Hessian, the parameters that are left free.
MODELS = {
    "vit": (f"{VIT} moe.experts=0", None),
    **{router: (f"{MOE} moe.router={router}", None) for router in ("expert_choice", "top_k", "mixture")},
    # At width 2 a patch can be nearly 0 after LayerNorm, and scaling it to unit length magnifies rounding.
    "soft": (f"{MOE} moe.router=soft model.dim=3", None),
    "cnn": (f"collage-cnn {TWO_LAYER}", None),
    "separate": (f"collage-separate {TWO_LAYER}", None),
    "joint": (f"collage-joint {TWO_LAYER} moe.router_std=0.5", None),
    "wrn": (
        "tiny-wrn model.width=1 moe.kernel=3 moe.router_std=1",
        ("stem.bias", "experts.bias", "head.bias"),
    ),
    "resnet": ("cifar10-resnet18-sparse", ("experts.b2",)),
}


def tiny(name):
    words, free = MODELS[name]
    config = load_recipe(words.split()[0], words.split()[1:])
    network = build(config.model, config.moe, Shape(1, 8, 8, 2), 0).eval()
    for key, parameter in network.named_parameters() if free else []:
        parameter.requires_grad_(key.endswith(free))
    images, labels = torch.randn(7, 1, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(7) % 2
    # Unequal batches, so that a mean of their means would be wrong.
    batches = [Inputs(x, y, seeds_B=y) for x, y in zip(images.split(5), labels.split(5), strict=True)]
    return Curvature(network, Classification(), batches), images, labels


def explicit_hessian(network, images, labels):
    free = {name: p.detach() for name, p in network.named_parameters() if p.requires_grad}

    def loss(flat):
        parts = flat.split([value.numel() for value in free.values()])
        weights = {name: part.view(free[name].shape) for name, part in zip(free, parts, strict=True)}
        return F.cross_entropy(torch.func.functional_call(network, weights, images), labels)

    # As for export, the models then use torch's own operations, and none of their own derivatives.
    with pytest.MonkeyPatch.context() as patch, sdpa_kernel(SDPBackend.MATH):
        patch.setattr(torch.compiler, "is_exporting", lambda: True)
        flat = torch.cat([value.flatten() for value in free.values()])
        return torch.autograd.functional.hessian(loss, flat).double()


@pytest.mark.parametrize("name", MODELS)
def test_results_equal_an_explicit_hessians(name):
    curvature, images, labels = tiny(name)
    hessian = explicit_hessian(curvature.network, images, labels)
    expected, vectors = torch.linalg.eigh(hessian)
    values, direction = curvature.top(3)
    assert values == pytest.approx(expected.flip(0)[:3].tolist(), abs=1e-4 * float(expected[-1]))
    assert abs(float(direction.double() @ vectors[:, -1])) == pytest.approx(1, abs=1e-3)
    trace, error = curvature.trace(40)
    true_error = float(2 * (hessian - hessian.diag().diag()).square().sum() / 40) ** 0.5
    assert abs(trace - float(hessian.trace())) < 3 * true_error
    assert true_error / 2 < error < 2 * true_error


def test_the_loss_bends_along_the_line_as_the_eigenvalue_says():
    curvature, _, _ = tiny("mixture")
    (value,), direction = curvature.top(1)
    left, middle, right = curvature.along(direction, [-0.02, 0, 0.02])
    assert (left["loss"] - 2 * middle["loss"] + right["loss"]) / 0.02**2 == pytest.approx(value, rel=0.02)
    assert left["flips"] == right["flips"] == 0


def test_flips_are_the_patches_whose_experts_change():
    curvature, images, _ = tiny("joint")
    weight = curvature.network.moe.router.weight
    before, direction = weight.detach().clone(), curvature.top(1)[1]
    assert curvature.parameters[0] is weight
    patches = F.unfold(images, 2, stride=2).mT

    def taken(routers):
        return (patches @ routers.T).argsort(1, descending=True).argsort(1) < 6

    flips = int((taken(before) != taken(before + 2 * direction[:32].view(8, 4))).any(2).sum())
    here, there = curvature.along(direction, [0, 2])
    assert (here["flips"], there["flips"], there["flip_share"]) == (0, flips, flips / (7 * 16))
    assert flips > 0
    assert torch.equal(weight, before)


def test_a_loss_that_is_flat_has_no_curvature():
    curvature, _, _ = tiny("cnn")
    curvature.network.w1.data.zero_()
    assert curvature.top(2)[0] == [0, 0]


def test_a_runs_results_are_written(runs, tmp_path):
    result = analyse(Trained(open_run(runs / "vit"), torch.device("cpu")), tmp_path, 6, 2, 3, 50)
    assert json.loads((tmp_path / "hessian.json").read_text()) == result
    assert (tmp_path / "hessian.png").exists()
    for split in (result["train"], result["test"]):
        assert (split["images"], len(split["eigenvalues"]), len(split["line"])) == (6, 2, 21)
        assert (split["line"][10]["distance"], split["line"][10]["flips"]) == (0, 0)
    assert result["train"]["trace"] != result["test"]["trace"]
