"""`train.init`: upcycling a pretrained ViT, and starting from a run or an export."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from timm.layers import resample_abs_pos_embed
from timm.models import save_for_hf

import pmoe
from pmoe.data.augment import normalise
from pmoe.data.info import DataInfo
from pmoe.engine.checkpoints import checkpoint
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.checkpoints.export import export
from pmoe.engine.checkpoints.warm_start import open_source, warm_start, with_source_keys
from pmoe.engine.monitoring import metrics
from pmoe.errors import UserError
from pmoe.models.networks.build import build
from tests.models.cases import config_of, train_all
from tests.ranks import run_ranks

HF = Path(__file__).parent / "fixtures" / "hf-vit"
EXPECTED = load_file(HF / "expected.safetensors")
VIT = "tiny-vit model.dim=8 model.patch=4 model.pool=token"
HF_VIT = f"{VIT} model.norm_eps=1e-12"
SUM_TO_ONE = [
    "moe.experts=0",
    "moe.router=mixture moe.shared=true",
    "moe.router=top_k moe.group=8 moe.renormalise=true",
    "moe.router=top_k moe.form=shazeer moe.dropless=true moe.blocks=[0,1]",
    "moe.capacity_factor=4",
]


def started(line, channels=3, side=8, classes=3):
    """The network, a function from pixels to its logits, and the note."""
    config = config_of(line)
    names = list(map(str, range(classes)))
    info = DataInfo(
        channels=channels, height=side, width=side, classes=names, mean=[0.1] * channels, std=[2] * channels
    )
    config = with_source_keys(config, source := open_source(config, info))
    network = build(config.model, config.moe, shape_of(info), 0).eval()
    info, note = warm_start(network, config, info, source)
    return network, lambda pixels: network(normalise(pixels, info)), note


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def timm_vit(folder, **keys):
    shape = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2, **keys}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=3, **shape).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    model.pretrained_cfg |= {"mean": (0.3, 0.4, 0.5), "std": (0.2, 0.3, 0.4)}
    save_for_hf(model, folder, model_args=shape, safe_serialization=True)
    return model


@pytest.mark.parametrize("moe", SUM_TO_ONE)
def test_an_upcycled_hugging_face_vit_gives_the_dense_logits(moe):
    _, logits, _ = started(f"{HF_VIT} {moe} train.init={HF}")
    assert_close(logits(EXPECTED["pixels"]), EXPECTED["logits"])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [({}, ""), ({"class_token": False, "global_pool": "avg", "fc_norm": False}, "model.pool=mean")],
)
def test_an_upcycled_timm_vit_gives_the_dense_logits(tmp_path, theirs, ours):
    model, pixels = timm_vit(tmp_path, **theirs), EXPECTED["pixels"]
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    line = f"{VIT} {ours} moe.router=mixture train.init={tmp_path}"
    assert_close(started(line)[1](pixels), model((pixels / 255 - mean) / std))

    # A file alone says nothing of normalisation.
    (tmp_path / "config.json").unlink()
    _, logits, note = started(f"{line}/model.safetensors")
    assert_close(logits(pixels), model(pixels / 127.5 - 1))
    assert "both are 0.5" in note


def test_a_hub_name_is_looked_up_in_the_hubs_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    shutil.copytree(HF, tmp_path / "models--some--vit" / "snapshots" / ("a" * 40))
    _, logits, _ = started(f"{HF_VIT} moe.experts=0 train.init=hf:some/vit@{'a' * 40}")
    assert_close(logits(EXPECTED["pixels"]), EXPECTED["logits"])
    for name in ("some/other", "not/a/name"):
        with pytest.raises(UserError, match=f"cannot get .* of {name} from the Hugging Face hub"):
            started(f"{HF_VIT} train.init=hf:{name}")


def test_another_image_size_resamples_positions_and_other_classes_get_a_new_head():
    network, _, note = started(f"{HF_VIT} train.init={HF}", side=20, classes=7)
    theirs = load_file(HF / "model.safetensors")
    assert_close(
        network.pos_embed, resample_abs_pos_embed(theirs["vit.embeddings.position_embeddings"], [5, 5])
    )
    assert torch.equal(network.norm.weight, theirs["vit.layernorm.weight"])
    assert note.endswith("positions resampled from 2x2 to 5x5; new head and routers")


def test_grey_images_give_the_logits_of_the_same_images_in_colour():
    line, grey = f"{HF_VIT} moe.router=mixture train.init={HF}", EXPECTED["pixels"][:, :1]
    assert_close(started(line, channels=1)[1](grey), started(line)[1](grey.expand(-1, 3, -1, -1)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model.heads=4 model.norm_eps=1e-6", "set model.heads=2 model.norm_eps=1e-12"),
        ("model.depth=3 model.pool=mean", "set model.depth=2 model.pool=token"),
        ("moe.hidden=4", r"needs blocks.1.mlp.experts.w1 as \[4, 8, 4\], but .* has \[4, 8, 32\]"),
        ("train.init=google/vit", "does not exist; give a path, or hf:OWNER/MODEL"),
    ],
)
def test_a_recipe_that_does_not_fit_its_source_is_told_what_to_set(keys, message):
    with pytest.raises(UserError, match=message):
        started(f"{HF_VIT} train.init={HF} {keys}")


def test_files_that_are_no_plain_vit_are_refused(tmp_path):
    def refused(path, message):
        with pytest.raises(UserError, match=message):
            started(f"{VIT} train.init={path}")

    torch.save({}, tmp_path / "model.pth")
    refused(tmp_path / "model.pth", "no safetensors weights")
    (tmp_path / "cut.safetensors").write_bytes((HF / "model.safetensors").read_bytes()[:-9])
    refused(tmp_path / "cut.safetensors", "cannot read .* as safetensors")
    save_file({"conv1.weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    refused(tmp_path / "other.safetensors", "does not hold a timm or Hugging Face ViT")
    timm_vit(tmp_path, init_values=0.1)
    refused(tmp_path, "has blocks.0.ls1.gamma, for which this network has no place")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "swin"}))
    refused(tmp_path, "it is a swin model")


def test_ranks_upcycle_their_own_experts_and_a_resume_needs_no_source(tmp_path):
    source = shutil.copytree(HF, tmp_path / "source")
    line = f"{HF_VIT} data.pad_to=null data.crop=0 data.resize=8 train.steps=4 train.init={source}"
    line += " parallel.zero=2"
    run_ranks(1, train_all, f"{line} run.dir={tmp_path}/whole")
    run_ranks(2, train_all, f"{line} run.dir={tmp_path}/cut train.stop_at=2 parallel.expert_ranks=2")
    shutil.rmtree(source)
    run_ranks(1, train_all, f"{line} run.dir={tmp_path}/cut")
    whole, cut = ([row["train/loss"] for row in metrics.read(tmp_path / name)] for name in ("whole", "cut"))
    assert len(cut) == 4 and cut == pytest.approx(whole, rel=1e-4)
    assert pmoe.load(tmp_path / "cut").data_info.mean == pytest.approx([0.449])


def test_a_run_starts_from_another_run_or_its_export(tmp_path):
    line = "tiny-vit train.steps=2 moe.router=top_k moe.bias_rate=0.1"
    run_ranks(1, train_all, f"{line} train.ema=0.5 run.dir={tmp_path}/first")
    export(tmp_path / "first", tmp_path / "export")
    # At rate 0, and with the bias all but still, a run ends on the weights that it began with.
    still = f"{line} run.seed=1 optim.lr=0 moe.bias_rate=1e-12"
    names = ("first", "export")
    run_ranks(
        2, train_all, *[f"{still} train.init={tmp_path / n} run.dir={tmp_path}/from-{n}" for n in names]
    )
    first = pmoe.load(tmp_path / "first").state_dict()
    for name in names:
        torch.testing.assert_close(
            pmoe.load(tmp_path / f"from-{name}").state_dict(), first, rtol=0, atol=1e-10
        )

    init = f"train.init={tmp_path}/first"
    network, _, note = started(f"tiny-vit moe.router=soft {init}", channels=1, side=16)
    assert torch.equal(network.blocks[1].mlp.experts.w1, first["blocks.1.mlp.experts.w1"])
    assert note.endswith("from 4x4 to 2x2; new head and routers")
    with pytest.raises(UserError, match=r"as \[8, 32, 128\], but .* has \[4, 32, 128\]"):
        started(f"tiny-vit moe.experts=8 {init}", channels=1)


def assert_gives(folder, pool, model):
    """`model` takes pixels scaled to [0, 1]."""
    for moe in ("moe.experts=0", "moe.router=mixture"):
        logits = started(f"{VIT} model.pool={pool} {moe} train.init={folder}")[1]
        assert_close(logits(EXPECTED["pixels"]), model(EXPECTED["pixels"] / 255))


@pytest.mark.parametrize(
    "theirs",
    [
        {"global_pool": "avg"},
        {"global_pool": "avg", "fc_norm": False},
        {"global_pool": "avg", "class_token": False},
        {"act_layer": "quick_gelu"},
        {"act_layer": "gelu_tanh", "qkv_bias": False},
        {"act_layer": "silu", "no_embed_class": True, "fc_norm": True},
    ],
    ids=str,
)
def test_a_timm_vit_s_settings_are_followed(tmp_path, theirs):
    model = timm_vit(tmp_path, **theirs)
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    assert_gives(tmp_path, "mean" if "global_pool" in theirs else "token", lambda x: model((x - mean) / std))


@pytest.mark.parametrize(
    "theirs", [{"global_pool": "max"}, {"norm_layer": "rmsnorm"}, {"act_layer": "mish"}], ids=str
)
def test_a_timm_vit_that_ours_cannot_match_is_refused(tmp_path, theirs):
    timm_vit(tmp_path, **theirs)
    with pytest.raises(UserError, match=r"computes something that|activation is none of"):
        started(f"{VIT} train.init={tmp_path}")


def transformers_vit(kind, **settings):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    kind = getattr(transformers, kind)
    model = kind(
        kind.config_class(image_size=8, patch_size=4, layer_norm_eps=1e-6, **sizes, **settings)
    ).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model


@pytest.mark.parametrize(
    ("settings", "shard"),
    [({}, "3KB"), ({"qkv_bias": False}, "1GB"), ({"hidden_act": "gelu_new"}, "1GB")],
    ids=str,
)
def test_a_transformers_vit_s_settings_and_shards_are_followed(tmp_path, settings, shard):
    model = transformers_vit("ViTForImageClassification", num_labels=3, **settings)
    model.save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / "model.safetensors").exists() == (shard == "1GB")
    processor = {
        "image_processor_type": "ViTImageProcessor",
        "do_normalize": False,
        "rescale_factor": 1 / 510,
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    assert_gives(tmp_path, "token", lambda x: model(x / 2).logits)


def test_the_encoder_of_a_masked_autoencoder_loads(tmp_path):
    decoder = {"decoder_hidden_size": 8, "decoder_num_attention_heads": 2, "decoder_num_hidden_layers": 1}
    model = transformers_vit("ViTMAEForPreTraining", **decoder)
    model.save_pretrained(tmp_path)
    network, logits, note = started(f"{VIT} moe.experts=0 train.init={tmp_path}")
    model.config.mask_ratio = 0.0
    features = model.vit(EXPECTED["pixels"] / 127.5 - 1).last_hidden_state[:, 0]
    assert_close(logits(EXPECTED["pixels"]), network.head(features))
    assert note.endswith("new head")


def test_a_run_keeps_the_settings_that_it_took_from_its_source(tmp_path):
    timm_vit(tmp_path / "source", act_layer="quick_gelu", global_pool="avg")
    line = f"{VIT} model.pool=mean data.pad_to=null data.resize=8 train.steps=2 train.init={tmp_path}/source"
    run_ranks(2, train_all, f"{line} run.dir={tmp_path}/run train.stop_at=1")
    shutil.rmtree(tmp_path / "source")
    run_ranks(1, train_all, f"{line} run.dir={tmp_path}/run")
    model = checkpoint.find(tmp_path / "run").config().model
    assert (model.activation, model.class_token, model.norm_after_pool) == ("quick_gelu", True, True)


def test_a_head_is_known_by_its_name_and_not_its_size(tmp_path):
    run_ranks(1, train_all, f"tiny-vit moe.experts=10 train.steps=1 run.dir={tmp_path}")
    with pytest.raises(UserError, match=r"experts\.w1 as \[8, 32, 128\], but .* has \[10, 32, 128\]"):
        started(f"tiny-vit moe.experts=8 train.init={tmp_path}", channels=1, side=32, classes=8)
    network, _, note = started(
        f"tiny-vit moe.experts=10 train.init={tmp_path}", channels=1, side=32, classes=8
    )
    assert note.endswith("new head")
    assert torch.equal(network.blocks[1].mlp.experts.w1, pmoe.load(tmp_path).blocks[1].mlp.experts.w1)


@pytest.mark.parametrize(
    "line",
    [
        "tiny-vit model.kind=tests.engine.own:TenClasses",
        "collage-joint data.shards=digits data.samples=40",
    ],
)
def test_a_network_with_a_fixed_number_of_classes_starts_from_its_own_run(tmp_path, line):
    line += " train.steps=1 data.test_samples=20"
    second = f"{line} optim.lr=0 run.seed=1 train.init={tmp_path}/a run.dir={tmp_path}/b"
    run_ranks(1, train_all, f"{line} run.dir={tmp_path}/a", second)
    torch.testing.assert_close(*(pmoe.load(tmp_path / name, trust_code=True).state_dict() for name in "ab"))
