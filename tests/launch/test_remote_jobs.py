"""Jobs on remote shards keep their secrets, and stop when they are told to."""

import base64
import copy
import json
import pickle
import signal

import pytest

from pmoe.address import Address
from tests.data.samples import write_shards
from tests.jobs import Job, run_job
from tests.launch.runs import QUICK, argv, contents, saved_steps, succeeded, the_message, trained

URL = "http://ann:hush1@127.0.0.1:9/shards?token=hush2"


def test_an_address_shows_no_secret_in_any_form_and_keeps_it_for_workers():
    address = Address(URL)
    assert "hush" not in f"{address}{address!r}{[address]}{json.dumps(address)}{address + ''}{address[:]}"
    for same in (pickle.loads(pickle.dumps(address)), copy.deepcopy(address), address.child("a")):
        assert (same.login, same.query) == ("ann:hush1", "token=hush2")


def test_commands_that_read_an_address_send_its_secrets_and_keep_none(tmp_path, server):
    write_shards(server.folder, [40], (1, 32, 32))
    server.login = ("Basic " + base64.b64encode(b"ann:hush1").decode(), "token=hush2")
    url, out = f"{server.url.replace('://', '://ann:hush1@')}?token=hush2", tmp_path / "out"
    keys = [f"data.shards={url}", f"data.cache_dir={out}/cache"]
    ended = [
        succeeded(*words)
        for words in (
            ["data", "verify", url],
            ["check", *argv(out / "run", *keys)[1:]],
            argv(out / "run", *keys),
            ["eval", out / "run", keys[0]],
            ["report", out / "run", "--shards", url, "--images", 4],
            ["hessian", out / "run", "--shards", url, "--images", 2, "--top", 1, "--probes", 2],
            ["export", out / "run", "--out", out / "export"],
            ["scale", "tiny-vit", *keys, *QUICK, "--ranks", "2", "--node-ranks", 1, "--out", out / "scale"],
            ["scale", "tiny-vit", *keys, *QUICK, "--ranks", "1", "--measure", "--out", out / "scale"],
        )
    ]
    server.login = (None, "")
    ended += [run_job(["eval", out / "run", keys[0]]), run_job(argv(out / "bad", *keys))]
    assert all("HTTP Error 401" in the_message(each) for each in ended[-2:])
    assert server.url in (out / "run/config.yaml").read_text()
    assert "hush" not in f"{ended}{contents(out)}"


MISPLACED = [
    *("train tiny-vit run.dir=URL", "train tiny-vit train.init=URL", "train tiny-vit data.cache_dir=URL"),
    *("train URL", "train tiny-vit data.shard=URL", "train tiny-vit train.steps=URL", "train tiny-vit URL"),
    *("train tiny-vit moe.blocks=[URL,URL]", "train tiny-vit --ranks URL", "train tiny-vit data=URL", "URL"),
    *("data prepare folder --source URL --out out", "data prepare digits --out URL", "data prepare URL"),
    *("data index --train URL --out out", "data index --train x --classes URL --out out", "eval URL"),
    *("export URL --out out", "export run --out URL", "predict URL x.png", "predict run URL", "report URL"),
    *("sweep URL --out out", "sweep collage --out URL", "sweep collage --out out data.shards=[URL,URL]"),
    *("scale tiny-vit --ranks 1 --out URL", "train broken.yaml", "sweep twins.yaml --out out"),
]


@pytest.mark.parametrize("line", MISPLACED)
def test_an_address_in_the_wrong_place_is_refused_without_its_secrets(tmp_path, monkeypatch, capsys, line):
    from pmoe.launch.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "broken.yaml").write_text(f'data: {{shards: "{URL}" oops}}')
    (tmp_path / "twins.yaml").write_text(
        f"base: tiny-vit\nstudy: {{grid: {{data.shards: {[URL, URL + '3']}}}}}"
    )
    with pytest.raises(SystemExit) as caught:
        main(line.replace("URL", URL).split())
    said = str(capsys.readouterr())
    assert caught.value.code and "hush" not in said and "Traceback" not in said
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("typed", ["ann:hush@host/a", "https:/ann:hush@host/a", "HTTPX://host/a?t=hush"])
def test_a_mistyped_address_keeps_its_secrets_too(tmp_path, typed):
    assert "hush" not in the_message(run_job(argv(tmp_path, f"data.shards={typed}")))


@pytest.mark.parametrize(("slow", "ranks"), [("training", 1), ("training", 2), ("evaluation", 2)])
def test_sigterm_saves_and_exits_while_a_server_trickles(tmp_path, server, slow, ranks):
    write_shards(server.folder, [16] * 200, (1, 32, 32))
    # With so many shards, the first windows of training need only some of them.
    keys = [f"data.shards={server.url}", f"data.cache_dir={tmp_path}/cache", "data.test_samples=null"]
    keys += ["train.batch_size=256", "data.workers=0", f"train.steps={12 if slow == 'training' else 1}"]
    with Job(argv(run := tmp_path / "run", *keys), ranks, hold=1) as job:
        job.until_steps(1)
        server.slow, asked = ("",), len(server.requests)
        job.release()
        job.until(lambda: len(server.requests) > asked)
        job.signal(0, signal.SIGTERM)
        ended = job.end()
    (step,) = saved_steps(run)
    assert f"SIGTERM: saved step {step};" in the_message(ended, 128 + signal.SIGTERM)
    server.slow = ()
    assert json.loads(trained(run, *keys).out)["count"] == 3200
