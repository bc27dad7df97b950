"""`pmoe.upcycle` keeps the function of other libraries' models."""

import copy

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import pmoe
from pmoe.models.layer import moe_layers

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2}
HF = {"image_size": 32, "patch_size": 8, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SWIN = {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2]}


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=5, **options)


def torchvision_convnext():
    stage = torchvision.models.convnext.CNBlockConfig(8, None, 2)
    return torchvision.models.ConvNeXt([stage], num_classes=5)


MODELS = {
    "timm ViT": (from_timm("vit_tiny_patch16_224", **VIT), "blocks.*[13579].mlp"),
    "timm ViT, Mish": (from_timm("vit_tiny_patch16_224", **VIT, act_layer="mish", proj_bias=False), "*mlp*"),
    "DINOv2": (from_timm("vit_small_patch14_dinov2", **VIT), "blocks.*.mlp"),
    "DINOv2, packed SwiGLU": (from_timm("vit_giant_patch14_dinov2", **VIT), "blocks.*.mlp"),
    "EVA-02, gated": (from_timm("eva02_tiny_patch14_224", **VIT), "blocks.*.mlp"),
    "gated Mixer": (
        lambda: timm.models.MlpMixer(
            5, 32, embed_dim=24, num_blocks=2, mlp_layer=timm.layers.GluMlp, act_layer=nn.SiLU
        ),
        "*.mlp_channels",
    ),
    "Swin": (from_timm("swin_tiny_patch4_window7_224", img_size=32, window_size=4, **SWIN), "*.mlp"),
    "ConvNeXt": (from_timm("convnext_tiny", dims=[8] * 4, depths=[1] * 4), "stages.*.mlp"),
    "ConvNeXt, by 1x1 convs": (from_timm("convnext_atto", dims=[8] * 4, depths=[1] * 4), "stages.*.mlp"),
    "transformers ViT": (
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**HF, intermediate_size=40)),
        "*.mlp",
    ),
    "transformers DINOv2, SwiGLU": (
        lambda: transformers.Dinov2ForImageClassification(
            transformers.Dinov2Config(**HF, use_swiglu_ffn=True)
        ),
        "*.mlp",
    ),
    "torchvision ViT": (lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 24, 40), "*.mlp"),
    "torchvision Swin": (
        lambda: torchvision.models.SwinTransformer([4, 4], **SWIN, window_size=[4, 4]),
        "*.mlp",
    ),
    "torchvision ConvNeXt": (torchvision_convnext, "features.*.block"),
}


def randomised(model):
    """Zero heads and tiny layer scales would hide a wrong MLP."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model.eval()


def logits(model, x):
    return getattr(output := model(x), "logits", output)


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_stay_and_depend_on_the_experts(name):
    make, pattern = MODELS[name]
    model, x = randomised(make()), torch.randn(3, 3, 32, 32)
    expected = logits(model, x)
    assert pmoe.upcycle(model, pattern, experts=4) is model
    torch.testing.assert_close(logits(model, x), expected, rtol=0, atol=1e-4)
    for layer in moe_layers(model).values():
        layer.experts.w1.data[0] = 0
        layer.experts.w1.data[1:] *= -1
    assert (logits(model, x) - expected).abs().max() > 1e-3


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up, self.gate = nn.Linear(9, 6, False), nn.Linear(6, 9, False), nn.Linear(6, 9, False)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"experts": 1},
        {"k": 1, "bias_rate": 0.1},
        {"router": "mixture", "shared": True},
        {"router": "expert_choice", "capacity_factor": 8},
    ],
    ids=str,
)
def test_the_function_stays_in_training_too_and_in_the_models_dtype(keys):
    model, x = nn.Sequential(Llama()).double(), torch.randn(2, 7, 6).double()
    expected = model(x)
    torch.testing.assert_close(pmoe.upcycle(model, "0", **keys)(x), expected, rtol=0, atol=1e-6)
    assert model[0].experts.b1 is None


def test_an_mlp_in_two_places_stays_one_and_relu6_stays_relu6():
    mlp, x = timm.layers.Mlp(2, 2, act_layer=nn.ReLU6), 100 * torch.randn(2, 9, 2)
    expected = mlp(mlp(x))
    model = pmoe.upcycle(nn.Sequential(mlp, mlp), "*")
    assert model[0] is model[1] and isinstance(model[1].experts.activation, nn.ReLU6)
    torch.testing.assert_close(model(x), expected)


def test_dropout_and_freezing_carry_over():
    mlp = timm.layers.Mlp(6, 8, drop=(0.1, 0.3)).requires_grad_(False)
    mlp.fc2.bias.requires_grad_()
    (layer,) = pmoe.upcycle(nn.Sequential(mlp), "0")
    assert (layer.experts.dropout.rate, layer.output_dropout.rate) == (0.1, 0.3)
    assert [name for name, p in layer.named_parameters() if p.requires_grad] == [
        "router.weight",
        "experts.b2",
    ]


@pytest.mark.parametrize(
    ("make", "pattern", "message"),
    [
        (MODELS["timm ViT"][0], "layers.*.mlp", "no module matches .* such as blocks.0.mlp, blocks.1.mlp"),
        (
            MODELS["timm ViT"][0],
            ["blocks.0.mlp", "blocks.1.attn"],
            "blocks.1.attn .Attention.* is not an MLP",
        ),
        (
            from_timm("convnextv2_atto", dims=[8] * 4, depths=[1] * 4),
            "*.mlp",
            "GlobalResponseNorm.* is not an MLP",
        ),
        (from_timm("vit_tiny_patch16_224", **VIT, scale_mlp_norm=True), "*.mlp", "LayerNorm.* is not an MLP"),
        (
            lambda: pmoe.upcycle(MODELS["timm ViT"][0](), "*1.mlp"),
            "*.mlp",
            "blocks.1.mlp has experts already",
        ),
    ],
)
def test_what_cannot_be_copied_is_refused_and_the_model_left_as_it_was(make, pattern, message):
    before = copy.deepcopy(model := make())
    with pytest.raises(pmoe.UserError, match=message):
        pmoe.upcycle(model, pattern)
    assert repr(model) == repr(before)
