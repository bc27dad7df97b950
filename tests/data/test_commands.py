import json
import signal
import subprocess
import sys

import pytest

from pmoe.launch.cli import main
from tests.data.samples import write_shards


def train(folder, *overrides):
    command = [sys.executable, "-m", "pmoe", "train", "tiny-wrn", f"run.dir={folder}", *overrides]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_prepare_index_and_verify(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    main(["data", "prepare", "digits", "--out", str(tmp_path / "a"), "--validation", "500"])
    assert "Wrote 3,500 train, 1,000 test, 500 validation images of 28x28x1" in capsys.readouterr().out
    main(["data", "index", "--train", f"{tmp_path}/a/train-*.tar", "--out", str(tmp_path / "b")])
    assert "no --test" in capsys.readouterr().out
    prepared, indexed = (json.loads((tmp_path / name / "manifest.json").read_text()) for name in "ab")
    assert all(prepared[key] == indexed[key] for key in ("layout", "classes", "mean", "std"))
    main(["data", "verify", str(tmp_path / "b")])
    assert "No fault in 3,500 train images" in capsys.readouterr().out


@pytest.mark.parametrize("option", [["--size", "0"], ["--validation", "1.5"], ["--test", "-3"]])
def test_a_bad_number_is_refused(tmp_path, capsys, option):
    with pytest.raises(SystemExit):
        main(["data", "prepare", "digits", "--out", str(tmp_path), *option])
    assert option[0] in capsys.readouterr().err


def test_one_ranks_bad_shard_stops_all_ranks_with_one_message_and_no_credentials(tmp_path, server):
    write_shards(server.folder, [8] * 32, (1, 32, 32))
    (server.folder / "5.tar").write_bytes((server.folder / "5.tar").read_bytes()[:5000])
    server.login = (None, "token=hush")
    keys = [f"data.shards={server.url}?token=hush", f"data.cache_dir={tmp_path}/cache", "data.retries=0"]
    done = train(tmp_path / "run", *keys, "--ranks", "2")
    output = done.stdout + done.stderr
    assert done.returncode and output.count("5.tar") == 1, output
    saved = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert server.url.encode() in saved
    assert "hush" not in output and b"hush" not in saved
    assert "Traceback" not in output, output
