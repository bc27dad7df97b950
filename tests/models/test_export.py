"""`pmoe export`, `pmoe predict` and `pmoe.load`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import pmoe
from pmoe.data.augment import normalise
from pmoe.data.config import DataConfig
from pmoe.data.loading.dataset import open_dataset
from pmoe.engine.checkpoints.export import export
from pmoe.engine.monitoring import metrics
from pmoe.engine.training.trainer import Trainer
from pmoe.errors import UserError
from pmoe.launch.cli import parse
from tests.jobs import run_job
from tests.models.cases import config_of, train_all
from tests.ranks import run_ranks

ROOT = Path(__file__).parents[2]
V1 = Path(__file__).parent / "fixtures" / "export-v1"
RUNS = {
    "wrn": "tiny-wrn moe.patch=2 moe.kernel=3 moe.router_std=0.1 train.batch_size=8",
    "expert_choice": "tiny-vit moe.renormalise=true model.pool=token train.ema=0.9",
    "top_k": "tiny-vit moe.router=top_k moe.priority=true moe.bias_rate=0.01 moe.input_norm=true",
    "dropless": "tiny-vit moe.router=top_k moe.form=shazeer moe.group=4 moe.shared=true",
    "soft": "tiny-vit moe.router=soft",
    "mixture": "tiny-vit moe.router=mixture data.validation=20",
}


def some_digits(config):
    return next(open_dataset(config, 0).eval_batches("test", 7, 0, 1)).images


def train_and_classify(world, folder):
    """The logits of the live, sharded network at the end of each run."""
    results, step = {}, Trainer.step

    def last_step(self, *args, **keys):
        reported = step(self, *args, **keys)
        with self.weights_to_use() as network, torch.no_grad():
            x = normalise(some_digits(self.config.data), self.info)
            results[Path(self.config.run.dir).name] = x, network.eval()(x)
        network.train()
        return reported

    Trainer.step = last_step
    common = "parallel.zero=2 parallel.expert_ranks=2 train.steps=2 data.test_samples=20"
    train_all(world, *[f"{line} {common} run.dir={folder / name}" for name, line in RUNS.items()])
    return results


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return {
        name: (folder / name, *pair) for name, pair in run_ranks(2, train_and_classify, folder)[0].items()
    }


def command(*words):
    args = parse(list(map(str, words)))
    args.run(args)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_an_export_of_a_sharded_run_gives_its_logits_in_torch_and_onnxruntime(runs, name, tmp_path):
    run, x, logits = runs[name]
    command("export", run, "--out", tmp_path, "--onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for count in (1, 7):
        assert_close(torch.from_numpy(session.run(None, {"images": x[:count].numpy()})[0]), logits[:count])
    for path in (run, tmp_path):
        network = pmoe.load(path)
        assert_close(network(x), logits)
    # In a blank image, the patches of a conv layer tie.
    blank = torch.zeros_like(x[:1])
    assert_close(torch.from_numpy(session.run(["logits"], {"images": blank.numpy()})[0]), network(blank))
    assert not any(bytes(path) in file.read_bytes() for file in tmp_path.iterdir() for path in (ROOT, run))


def test_a_process_without_deepspeed_opens_runs_and_exports(runs, tmp_path):
    run, x, logits = runs["top_k"]
    export(run, tmp_path / "export")
    save_file({"x": x, "logits": logits}, tmp_path / "expected")
    script = """
import sys
sys.modules["deepspeed"] = None
import pmoe, torch, safetensors.torch
expected = safetensors.torch.load_file(sys.argv[1])
for path in sys.argv[2:]:
    torch.testing.assert_close(pmoe.load(path)(expected["x"]), expected["logits"], rtol=0, atol=1e-5)
"""
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "expected", tmp_path / "export", run], check=True
    )


def test_predict_treats_files_as_the_run_treated_its_images(runs, tmp_path):
    run, _, logits = runs["soft"]
    paths = [tmp_path / f'{n} "é".png' for n in range(7)]
    for path, image in zip(paths, some_digits(DataConfig(test_samples=20)), strict=True):
        Image.fromarray(image[0].numpy()).convert("RGB").save(path)
    (tmp_path / "notes.png").write_text("no image")
    said = run_job(["predict", run, tmp_path / "notes.png", *paths * 5, "--top", 99])
    assert said.codes == [1] and "skipped 1 of the 36 files" in said.err
    assert "notes.png is not a readable image" in said.err
    lines = list(map(json.loads, said.out.splitlines()))
    for line, path, shares in zip(lines, paths * 5, logits.softmax(1).repeat(5, 1), strict=True):
        assert (line["image"], line["class"]) == (str(path), str(int(shares.argmax())))
        found = {each["class"]: each["probability"] for each in line["top"]}
        assert found == pytest.approx(dict(zip("0123456789", shares.tolist(), strict=True)), abs=1e-5)


def test_an_export_replaces_only_an_export(runs, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(UserError, match=r"holds files, such as config\.json, and is not a pmoe export"):
        export(runs["soft"][0], tmp_path)
    out = tmp_path / "out"
    export(runs["soft"][0], out)
    (out / "model.onnx").write_text("of the model before")
    export(runs["mixture"][0], out, best=True)
    assert_close(pmoe.load(out)(runs["mixture"][1]), runs["mixture"][2])
    modes = {file.name: file.stat().st_mode for file in out.iterdir()}
    assert modes == dict.fromkeys(
        ("config.json", "model.safetensors"), (tmp_path / "config.json").stat().st_mode
    )


def test_a_version_1_export_still_opens():
    network, expected = pmoe.load(V1), load_file(V1 / "expected.safetensors")
    assert_close(network(expected["images"]), expected["logits"])
    assert not any(module.training for module in network.modules())
    assert network.data_info.classes == list("0123456789")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version 2; upgrade pmoe"),
        ('"sha256": "', '"sha256": "0', "does not match its checksum"),
        ('"experts": 4', '"experts": 2', "does not fit config.json"),
        (
            '"router": "top_k"',
            '"router": "os:system"',
            "moe.router=os:system, and opening it would import and run that code",
        ),
        ('"pmoe-export"', '"other"', "neither a pmoe export nor a run"),
        ('"format"', "", "cannot read"),
    ],
)
def test_a_changed_export_gets_a_message(tmp_path, old, new, message):
    config = shutil.copytree(V1, tmp_path / "export") / "config.json"
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        pmoe.load(config.parent)


def test_the_example_network_trains_on_two_ranks_and_opens_only_with_trust(tmp_path):
    line = f"{ROOT}/examples/own_model.yaml train.steps=40 parallel.expert_ranks=2 run.dir={tmp_path}/run"
    run_ranks(2, train_all, line)
    assert metrics.read(tmp_path / "run")[-1]["eval/accuracy"] > 0.6

    def refused(path):
        sys.modules.pop("examples.own_model", None)
        with pytest.raises(UserError, match="would import and run that code"):
            pmoe.load(path)
        assert "examples.own_model" not in sys.modules

    refused(tmp_path / "run")
    command("export", tmp_path / "run", "--out", tmp_path / "export", "--trust-code")
    refused(tmp_path / "export")
    run, exported = (pmoe.load(tmp_path / name, trust_code=True) for name in ("run", "export"))
    x = normalise(some_digits(config_of(line).data), run.data_info)
    assert torch.equal(run(x), exported(x))
