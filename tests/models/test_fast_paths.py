"""Each fast path computes what the plain one does."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from pmoe.models.experts.base import Experts
from pmoe.models.experts.mlp import MlpExperts
from pmoe.models.norm import BatchNorm
from pmoe.models.ops import fused_mlp, winograd
from pmoe.models.plan import Slots


def with_gradients(y, inputs):
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(0), dtype=y.dtype)
    return y, *torch.autograd.grad(y, inputs, grad)


def assert_near(results, expected, tolerance):
    for result, exact in zip(results, expected, strict=True):
        assert (result - exact).norm() <= tolerance * exact.norm()


@given(*[st.integers(1, 3)] * 3, st.sampled_from([1, 2]), st.sampled_from([1, 2048]))
def test_winograd_equals_a_direct_conv(images, rows, columns, stride, chunk):
    torch.manual_seed(0)
    shapes = (images, 5, 4 * stride * rows, 4 * stride * columns), (7, 5, 3, 3), (7,)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = with_gradients(F.conv2d(*inputs, stride, 1), inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "CHUNK_TILES", chunk)
        assert_near(with_gradients(winograd.winograd(*inputs, stride), inputs), expected, 5e-6)


def test_a_wide_conv_takes_winograd_and_compiles_whole():
    conv, x = winograd.Conv3x3(96, 8, 1), torch.randn(2, 96, 32, 32, requires_grad=True)
    inputs = [x, *conv.parameters()]
    expected = with_gradients(nn.Conv2d.forward(conv, x), inputs)
    assert torch.equal(conv(x), winograd.winograd(x, conv.weight, conv.bias, 1))
    compiled = torch.compile(conv, fullgraph=True, backend="aot_eager")
    assert_near(with_gradients(compiled(x), inputs), expected, 1e-5)


@pytest.mark.parametrize("hidden", [3, 9])
@pytest.mark.parametrize("activation", [F.gelu, F.relu])
@pytest.mark.parametrize("tile_bytes", [1, 3000, 2**30])
def test_the_fused_experts_equal_the_plain_ones_in_any_tiles(monkeypatch, hidden, activation, tile_bytes):
    monkeypatch.setattr(fused_mlp, "TILE_BYTES", tile_bytes)
    monkeypatch.setattr(fused_mlp, "MIN_TILE_SLOTS", 5)
    torch.manual_seed(0)
    experts = MlpExperts(5, 6, hidden, activation=activation).double()
    for bias in (experts.b1, experts.b2):
        nn.init.normal_(bias)
    x, gate = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 7, 6), (5, 3, 4)]
    )
    plan, inputs = Slots(torch.randint(7, (5, 3, 4)), gate), [x, gate, *experts.parameters()]
    expected = with_gradients(Experts.serve(experts, x, plan), inputs)
    assert_near(with_gradients(experts.serve(x, plan), inputs), expected, 1e-12)


def test_batch_norm_equals_torchs():
    torch.manual_seed(0)
    x = (torch.randn(6, 5, 4, 4, dtype=torch.float64) * 2 + 3).requires_grad_()
    results = []
    for norm in (BatchNorm(5).double(), nn.BatchNorm2d(5, 1e-3).double()):
        results.append(
            (*with_gradients(norm(x), [x, *norm.parameters()]), norm.running_mean, norm.running_var)
        )
    assert_near(*results, 1e-10)
