"""`pmoe.MoE` by itself: shapes, compilation, checkpointing, and a loop that makes no further calls."""

import copy
import inspect
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import pmoe
from examples.cosine_router import Cosine
from pmoe.models import counter
from pmoe.models.monitor import gates

KEYS = {
    "expert_choice": {"losses": {"z": 0.1}},
    "top_k": {"router": "top_k", "bias_rate": 0.1, "uniform_steps": 1, "losses": {"z": 0.1}},
    "dropless": {"router": "top_k", "dropless": True},
    "soft": {"router": "soft", "capacity": 2},
    "mixture": {"router": "mixture"},
    "own": {"router": Cosine, "sharpness": 2},
}


def layer_of(name, **more):
    torch.manual_seed(0)
    return pmoe.MoE(6, 8, experts=4, router_std=0.5, **KEYS[name], **more)


def images(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("name", KEYS)
@given(st.integers(1, 3), st.lists(st.integers(1, 4), max_size=3))
def test_one_layer_takes_any_number_of_patches_in_any_shape(name, count, sides):
    layer, x = layer_of(name, dropout=0.2), images(count, *sides, 6)
    expected = layer(x.reshape(count, -1, 6)).view(x.shape)
    assert torch.equal(layer(x), expected)
    assert torch.equal(
        layer_of(name, dropout=0.2, channels_first=True)(x.movedim(-1, 1)), expected.movedim(-1, 1)
    )


def test_gated_experts_are_swiglu():
    layer, x = layer_of("mixture", activation="silu", gated=True, bias=False), images(2, 3, 6)
    expected = sum(
        gate[..., None] * ((F.silu(x @ w1[:, :8]) * (x @ w1[:, 8:])) @ w2)
        for gate, w1, w2 in zip(
            (x @ layer.router.weight.T).softmax(2).unbind(2), layer.experts.w1, layer.experts.w2, strict=True
        )
    )
    torch.testing.assert_close(layer(x), expected)


def after_steps(layer, forward, update=None):
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(3):
        # Two passes, of which the first is recomputed only after the second has run.
        (
            forward(images(2, 5, 6)).square().mean() + forward(-images(2, 5, 6)).mean() + pmoe.aux_loss(layer)
        ).backward()
        (update or optimizer.step)()
        optimizer.zero_grad()
    return dict(layer.state_dict())


@pytest.mark.parametrize("name", KEYS)
def test_checkpointing_and_compiling_whole_change_nothing(name):
    def with_noise():
        return layer_of(name, dropout=0.2, input_dropout=0.2, output_dropout=0.2)

    def checkpointed(x):
        return checkpoint(layer, x, use_reentrant=False)

    expected = after_steps(layer := with_noise(), layer)
    torch.testing.assert_close(after_steps(layer := with_noise(), checkpointed), expected)
    torch.compiler.reset()
    compiled = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.testing.assert_close(after_steps(layer := with_noise(), compiled), expected)


def test_a_compiled_layer_takes_other_numbers_of_patches():
    layer = layer_of("expert_choice")
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for shape in ((2, 5, 6), (3, 9, 6), (2, 4, 3, 6)):
        torch.testing.assert_close(compiled(images(*shape)), layer(images(*shape)))


def test_reentrant_checkpointing_cannot_lose_the_balancing_loss_in_silence():
    layer = layer_of("mixture")
    checkpoint(layer, images(2, 5, 6).requires_grad_(), use_reentrant=True)
    with pytest.raises(pmoe.UserError, match="use_reentrant=False"):
        pmoe.aux_loss(layer)


def test_the_bias_balances_and_the_noise_moves_on_with_no_further_calls():
    layer = pmoe.MoE(4, 2, experts=4, router="top_k", k=1, bias_rate=0.01)
    layer.router.weight.data = torch.eye(4)
    x, uses = images(8, 64, 4) + torch.tensor([2.0, 0, 0, -1]), []
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    for _ in range(100):
        layer(x).sum().backward()
        optimizer.step()
        uses.append(layer.routing.tokens_per_expert_E / 512)
    assert uses[0][0] > 0.7
    assert uses[-1].tolist() == pytest.approx([0.25] * 4, abs=0.06)
    noisy = pmoe.MoE(4, 2, router="top_k")
    first = noisy(x)
    pmoe.finish_step(noisy)
    assert not torch.equal(noisy(x), first)


def test_no_two_images_or_steps_share_their_noise():
    layer, draws = pmoe.MoE(2, 1, experts=2, router="top_k", dropless=True), []
    for _ in range(16):
        layer(torch.zeros(16, 400, 2))
        draws.append(gates(layer.routing)[..., 0])
        pmoe.finish_step(layer)
    correlations = torch.cat(draws).corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 0.25 and correlations.std().item() == pytest.approx(400**-0.5, rel=0.1)


def test_the_warm_up_ends_by_the_optimizers_steps_and_survives_a_reload():
    layer, x = layer_of("mixture", uniform_steps=1), images(2, 5, 6)
    layer(x)
    assert gates(layer.routing).unique().tolist() == [0.25]
    other = layer_of("mixture", uniform_steps=1)
    other.load_state_dict(after_steps(layer, layer))
    torch.testing.assert_close(other(x), layer.eval()(x))


def test_an_update_by_hand_counts_as_a_step_and_another_models_does_not():
    @torch.no_grad()
    def by_hand():
        for parameter in layer.parameters():
            parameter -= 0.1 * parameter.grad
        stranger.step()

    stranger = torch.optim.SGD(nn.Linear(1, 1).parameters())
    expected = after_steps(layer := layer_of("top_k"), layer)
    after_steps(layer := layer_of("top_k"), layer, by_hand)
    layer(images(2, 5, 6))
    torch.testing.assert_close(dict(layer.state_dict()), expected)


def test_steps_that_the_layer_cannot_see_are_an_error_with_a_remedy_that_works(monkeypatch):
    monkeypatch.setattr(counter, "MAX_BATCHES_A_STEP", 5)
    layer = layer_of("top_k")
    assert after_steps(layer, layer, lambda: pmoe.finish_step(layer))["router.bias"].any()
    with pytest.raises(pmoe.UserError, match=r"call pmoe\.finish_step"):
        after_steps(layer, layer, lambda: None)


def test_a_layer_can_be_copied_and_pickled_in_the_middle_of_training():
    layer = layer_of("top_k", gated=True)
    after_steps(layer, layer)
    layer(images(2, 5, 6))
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    expected = after_steps(layer, layer)
    for other in copies:
        torch.testing.assert_close(after_steps(other, other), expected)


def test_in_bf16_the_bias_keeps_its_small_steps():
    layer = layer_of("top_k").bfloat16()
    assert (layer(images(2, 5, 6).bfloat16()).dtype, layer.router.bias.dtype) == (
        torch.bfloat16,
        torch.float32,
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"capacity_factr": 1}, "did you mean moe.capacity_factor"),
        ({"k": 1}, "moe.k has no effect with moe.router=expert_choice"),
        ({"router": "hash"}, "use expert_choice, top_k, soft, mixture or module:Class"),
        ({"router": nn.Linear}, "must be a subclass of pmoe.Router"),
        ({"router": "soft", "capacity_factor": 1}, "give patches=N"),
        ({"router": "top_k", "noise_decay": True}, "total_steps=N"),
        ({"blocks": [1]}, "says where a network has experts"),
        ({"activation": "swish"}, "use gelu"),
        ({"experts": 0}, "use a dense MLP"),
        ({"dropout": 1}, "dropout from 0 to below 1"),
        ({"channels_first": True}, r"takes \[images, ..., 6\]"),
    ],
)
def test_a_mistake_names_its_remedy(keys, message):
    with pytest.raises(pmoe.UserError, match=message):
        pmoe.MoE(6, **keys)(images(2, 5, 6))


@pytest.mark.parametrize("name", pmoe.__all__)
def test_every_public_name_has_a_docstring_of_its_own(name):
    public = getattr(pmoe, name)
    assert public.__doc__ and not public.__doc__.startswith(f"{name}(")
    if "Args:" in public.__doc__:
        assert [
            each for each in inspect.signature(public).parameters if f"{each}:" not in public.__doc__
        ] == []
