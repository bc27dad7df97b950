"""`model.kind=timm:NAME`: where its experts go, and that it starts as timm's or transformers' own model."""

import re

import onnxruntime
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from timm.models._hub import save_for_hf
from torchvision.transforms.functional import to_pil_image

import pmoe
from pmoe.data.augment import normalise, to_model_size
from pmoe.data.config import DataConfig
from pmoe.data.info import DataInfo, expecting
from pmoe.data.loading.torch_dataset import from_torch
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.checkpoints.export import export
from pmoe.engine.checkpoints.warm_start import warm_start
from pmoe.engine.config.recipe import make_config, parse_overrides
from pmoe.errors import UserError
from pmoe.models.context import Dispatcher, ParallelContext
from pmoe.models.layer import moe_layers
from pmoe.models.networks.build import build
from pmoe.models.step import Step, share_clock
from tests.models.cases import train_all
from tests.ranks import run_ranks

SMALL = {
    "test_vit": {"depth": 4},
    "swin_tiny_patch4_window7_224": {
        "embed_dim": 8,
        "depths": [2, 2, 2],
        "num_heads": [1, 1, 1],
        "window_size": 2,
    },
    "convnext_atto": {"dims": [8, 16, 24, 32], "depths": [1, 1, 3, 1]},
    "vit_small_patch14_dinov2": {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 8},
    "test_efficientnet": {},
}
BLOCKS = {
    "test_vit": ["blocks.1.mlp", "blocks.3.mlp"],
    "swin_tiny_patch4_window7_224": ["layers.1.blocks.1.mlp", "layers.2.blocks.1.mlp"],
    "convnext_atto": ["stages.2.blocks.1.mlp", "stages.3.blocks.0.mlp"],
    "test_efficientnet": [],
}
IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def keys_for(name):
    options = [f"model.options.{key}={value}".replace(" ", "") for key, value in SMALL.get(name, {}).items()]
    return [f"model.kind=timm:{name}", *options, *(["moe.experts=0"] if BLOCKS.get(name) == [] else [])]


def started(name, *overrides, side=32, classes=5, context=None):
    config = make_config({"train.steps": 1}, parse_overrides([*keys_for(name), *overrides]))
    info = DataInfo(
        channels=3, height=side, width=side, classes=[*"abcdefg"[:classes]], mean=[0] * 3, std=[1] * 3
    )
    network = build(config.model, config.moe, shape_of(info), 0, context or ParallelContext())
    return network.eval(), *(warm_start(network, config, info) if config.train.init else (info, ""))


def with_random_weights(model):
    """Layer scales and the last norm of a block start near 0, where they would hide the MLPs."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def saved_by_timm(folder, name, **more):
    torch.manual_seed(0)
    arguments = (
        SMALL.get(name, {})
        | more
        | ({"img_size": 32} if timm.get_pretrained_cfg(name).fixed_input_size else {})
    )
    overlay = {"mean": (0.1, 0.2, 0.3), "crop_pct": 0.8, "input_size": (3, 32, 32)}
    model = with_random_weights(
        timm.create_model(name, num_classes=5, pretrained_cfg_overlay=overlay, **arguments)
    )
    save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    # Older files on the hub hold buffers that timm now computes, and drops as it loads.
    indices = {name: value.clone() for name, value in model.named_buffers() if "position_index" in name}
    save_file(load_file(folder / "model.safetensors") | indices, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    return model


@pytest.mark.parametrize("name", BLOCKS)
def test_it_starts_as_the_dense_model_with_that_ones_preprocessing(tmp_path, name):
    dense = saved_by_timm(tmp_path, name)
    network, info, _ = started(name, f"train.init={tmp_path}")
    assert list(moe_layers(network)) == BLOCKS[name]
    torch.testing.assert_close(network(IMAGES), dense(IMAGES), rtol=1e-4, atol=1e-5)

    stored = (
        torch.nn.functional.interpolate(64 * IMAGES[:1, :, :6, :6] + 128, 50, mode="bicubic")
        .clamp(0, 255)
        .byte()
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(dense))
    expected = transform(to_pil_image(stored[0]))
    torch.testing.assert_close(
        normalise(to_model_size(stored, info), info)[0], expected, rtol=0, atol=1.1 / 255 / 0.22
    )


def test_another_size_and_other_classes_keep_all_but_the_positions_and_head(tmp_path):
    dense = saved_by_timm(tmp_path, "test_vit")
    network, _, note = started("test_vit", f"train.init={tmp_path}", side=64, classes=3)
    dense.set_input_size((64, 64))
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(
        network.forward_features(images), dense.forward_features(images), rtol=1e-4, atol=1e-4
    )
    assert "new head and routers" in note


def test_dinov2_as_transformers_saves_it_gives_its_dense_features(tmp_path):
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=32, patch_size=8
    )
    (dense := with_random_weights(transformers.Dinov2Model(config))).save_pretrained(tmp_path)
    transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size=32).save_pretrained(tmp_path)
    network, info, _ = started("vit_small_patch14_dinov2", f"train.init={tmp_path}")
    torch.testing.assert_close(
        network.forward_features(IMAGES), dense(IMAGES).last_hidden_state, rtol=1e-4, atol=1e-5
    )
    assert (info.crop_pct, info.interpolation) == (0.8, "bicubic")


def test_a_resnet_as_transformers_saves_it_gives_its_logits(tmp_path):
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[1] * 4, hidden_sizes=[64, 8, 8, 8], num_labels=5
    )
    (dense := with_random_weights(transformers.ResNetForImageClassification(config))).save_pretrained(
        tmp_path
    )
    options = "model.options.layers=[1,1,1,1]", "model.options.channels=[64,8,8,8]", "moe.experts=0"
    network = started("resnet18", f"train.init={tmp_path}", *options)[0]
    torch.testing.assert_close(network(IMAGES), dense(IMAGES).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("saved", "keys", "message"),
    [
        ({"depth": 2}, [], "it lacks blocks.2"),
        ({"depth": 6}, [], "no place for its blocks.4"),
        ({"act_layer": "relu"}, [], "computes something else"),
        ({}, ["model.kind=timm:test_vit2"], "set model.kind=timm:test_vit"),
    ],
)
def test_weights_of_another_network_are_refused_also_under_a_new_head(tmp_path, saved, keys, message):
    saved_by_timm(tmp_path, "test_vit", **saved)
    with pytest.raises(UserError, match=message):
        started("test_vit", f"train.init={tmp_path}", *keys, classes=3)


class SecondOfTwo(Dispatcher):
    size, rank = 2, 1


def test_redrawing_changes_that_share_of_each_experts_units_on_any_layout(tmp_path):
    mlp = saved_by_timm(tmp_path, "test_vit").blocks[1].mlp
    keys = f"train.init={tmp_path}", "train.redraw=0.25"
    experts = started("test_vit", *keys)[0].blocks[1].mlp.experts
    redrawn_EH = (experts.w1 != mlp.fc1.weight.T).any(1)
    assert redrawn_EH.sum(1).tolist() == [48] * 4 and len(redrawn_EH.unique(dim=0)) == 4
    assert torch.equal(redrawn_EH, (experts.w2 != mlp.fc2.weight.T).any(2))
    assert experts.w2[redrawn_EH].std().item() == pytest.approx(mlp.fc2.weight.std().item(), rel=0.05)
    half = started("test_vit", *keys, context=ParallelContext(SecondOfTwo()))[0].blocks[1].mlp.experts
    assert torch.equal(half.w1, experts.w1[2:])
    library = pmoe.upcycle(torch.nn.ModuleList([mlp]), "0", redraw=0.25)[0].experts
    assert (library.w1 != mlp.fc1.weight.T).any(1).sum(1).tolist() == [48] * 8


def test_swins_dropout_follows_the_image_through_its_windows():
    drops = [f"model.options.{name}_rate=0.3" for name in ("drop", "attn_drop", "proj_drop")]
    network = started("swin_tiny_patch4_window7_224", "model.drop_path=0.3", *drops)[0].train()
    clock, zero = share_clock(network), torch.zeros(())

    def logits(rows, first_seed=0):
        clock.step = Step(first_seed + torch.arange(4)[rows], zero, zero)
        return network(IMAGES[rows])

    torch.testing.assert_close(logits(slice(4))[2:], logits(slice(2, 4)))
    assert not torch.allclose(logits(slice(4)), logits(slice(4), first_seed=9))


def test_its_batch_norm_trains_as_timms_own(tmp_path):
    dense = saved_by_timm(tmp_path, "test_efficientnet").train()
    network = started("test_efficientnet", f"train.init={tmp_path}")[0].train()
    torch.testing.assert_close(network(IMAGES), dense(IMAGES), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(network.bn2.running_var, dense.bn2.running_var, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("test_resnet", [], "has no MLP for experts to replace; set moe.experts=0"),
        ("convnextv2_atto", ["model.options.dims=[8,8,8,8]"], "GlobalResponseNormMlp"),
        ("test_vti", [], "did you mean test_vit"),
        ("test_vit.nope", [], "use one of test_vit.r160_in1k"),
        ("hf-hub:someone/model", [], "must name one of timm.list_models()"),
        ("test_vit", ["model.options.checkpoint_path=x.pth"], "is not passed on to timm"),
        ("test_vit", ["model.options.patch_drop_rate=0.5"], "would differ from one layout to another"),
        ("test_vit", ["model.options.deep=2"], "check model.options"),
    ],
)
def test_what_cannot_work_is_refused_with_a_remedy(name, keys, message):
    with pytest.raises(UserError, match=re.escape(message)):
        started(name, *keys)


def test_a_datasets_floats_stay_as_its_transform_made_them():
    config = DataConfig(shards="<python TensorDataset 0>")
    info = from_torch(torch.utils.data.TensorDataset(IMAGES, torch.arange(4)), config, 0).info
    info = expecting(info, started("test_vit")[0].preprocessing, config)
    assert torch.equal(normalise(to_model_size(IMAGES, info), info), IMAGES)


def test_a_tag_or_the_switch_names_the_hubs_weights():
    def init(*keys):
        return make_config({"train.steps": 1}, parse_overrides(keys)).train.init

    tagged, untagged = "model.kind=timm:resnet18.a1_in1k", "model.kind=timm:resnet18"
    assert init(tagged) == init(untagged, "model.pretrained=true") == "hf:timm/resnet18.a1_in1k"
    assert init(untagged) is init(tagged, "model.pretrained=false") is None
    assert init(tagged, "train.init=runs/first") == "runs/first"


def test_a_dense_run_upcycles_and_its_export_opens_without_trust(tmp_path):
    common = " ".join(
        [
            "tiny-vit train.steps=1 data.pad_to=null data.resize=32 data.test_samples=10",
            *keys_for("convnext_atto"),
        ]
    )
    dense = f"{common} moe.experts=0 run.dir={tmp_path}/dense"
    sparse = f"{common} train.init={tmp_path}/dense optim.lr=0 moe.last=1 run.dir={tmp_path}/moe"
    run_ranks(2, train_all, dense, f"{sparse} parallel.expert_ranks=2")
    export(tmp_path / "moe", tmp_path / "export", onnx=True)
    network, grey = pmoe.load(tmp_path / "export"), IMAGES[:3, :1]
    assert (len(moe_layers(network)), network.data_info.crop_pct) == (1, 0.875)
    expected = pmoe.load(tmp_path / "dense")(grey)
    torch.testing.assert_close(network(grey), expected)
    (found,) = onnxruntime.InferenceSession(tmp_path / "export/model.onnx").run(
        None, {"images": grey.numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(found), expected)
