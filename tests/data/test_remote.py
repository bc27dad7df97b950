import base64
import email.utils
import errno
import fcntl
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from pmoe.address import Address
from pmoe.data.config import DataConfig
from pmoe.data.shards import download
from pmoe.errors import UserError
from tests.data.samples import dataset, joined, steps, whole, write_shards


@pytest.fixture
def remote(server, tmp_path):
    server.images = write_shards(server.folder, [64] * 16)
    return lambda url=server.url, **keys: dataset(url, **{"cache_dir": str(tmp_path / "cache"), **keys})


def fetched(server):
    return [name for name in server.requests if name.endswith(".tar")]


def test_a_failing_server_gives_the_batches_of_the_disk(server, remote):
    server.faults = ["busy", "drop", "hang up", "garble"]
    over_http, from_disk = (joined(steps(data, 32, 40)) for data in (remote(), dataset(server.folder)))
    assert all(map(torch.equal, over_http, from_disk))
    assert len(fetched(server)) == 16 * 5


def test_retries_are_bounded_and_a_missing_file_gets_none(server, remote):
    server.faults = ["busy"] * 9
    with pytest.raises(UserError, match=r"manifest\.json in 3 tries \(HTTP Error 503"):
        remote(retries=2)
    assert len(server.requests) == 3
    server.faults = []
    (server.folder / "3.tar").unlink()
    with pytest.raises(UserError, match=r"3\.tar \(HTTP Error 404"):
        whole(remote())
    assert server.requests.count("3.tar") == 1


def test_a_shard_that_is_wrong_on_the_server_is_never_cached(server, remote, tmp_path):
    good = (server.folder / "3.tar").read_bytes()
    (server.folder / "3.tar").write_bytes(good[:-1] + b"!")
    with pytest.raises(UserError, match=r"3\.tar in 2 tries .*wrong checksum"):
        whole(remote(retries=1))
    assert not list((tmp_path / "cache").glob("*.partial"))
    (server.folder / "3.tar").write_bytes(good)
    assert np.array_equal(whole(remote()).images, server.images)


def test_a_cache_that_was_damaged_heals(server, remote, tmp_path):
    whole(remote())
    short, garbled = sorted((tmp_path / "cache").glob("*.shard"), key=lambda path: path.stat().st_size)[-2:]
    short.write_bytes(b"")
    garbled.write_bytes(garbled.read_bytes()[::-1])
    with pytest.raises(UserError, match="run again, to download it anew"):
        whole(remote())
    assert np.array_equal(whole(remote()).images, server.images)


def test_a_rank_fetches_only_the_shards_behind_its_rows(server, remote):
    own = joined(steps(dataset(server.folder), 32, 64, range(8))).ids // 64
    epoch, with_next = ({f"{shard}.tar" for shard in own[:count].tolist()} for count in (256, 512))
    steps(remote(workers=0), 32, 32, range(8))
    assert len(epoch) == 4 and len(with_next) <= 8
    assert epoch <= set(fetched(server)) <= with_next and len(set(fetched(server))) == len(fetched(server))


def test_ranks_share_one_download(server, remote):
    ranks = [multiprocessing.get_context("fork").Process(target=read_all, args=(remote,)) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    assert len(fetched(server)) == 16


def read_all(remote):
    remote().splits["train"].read(np.arange(1024))


def test_the_cache_keeps_to_its_size_and_to_its_own_files(server, remote, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    (cache / "mine.shard").write_text("not the cache's")
    assert np.array_equal(whole(remote(cache_gb=0.0005)).images, server.images)
    assert 250_000 < sum(path.stat().st_size for path in cache.iterdir()) <= 500_020
    assert (cache / "mine.shard").exists()
    with pytest.raises(UserError, match=r"more than data\.cache_gb=1e-05"):
        whole(remote(cache_gb=0.00001))


def test_credentials_are_sent_and_never_shown(server, remote):
    server.login = ("Basic " + base64.b64encode(b"me:se/cr@t").decode(), "token=hush")
    url = server.url.replace("://", "://me:se/cr%40t@") + "/?token=hush"
    data = remote(url)
    assert np.array_equal(whole(data, "test").images, server.images)
    server.login = (None, "")
    with pytest.raises(UserError, match="401") as caught:
        remote(url)
    config = data.config
    shown = f"{caught.value} {config} {config!r} {config.model_dump()} {config.model_dump_json()}"
    assert server.url in shown
    assert not any(secret in shown for secret in ("me:", "se/cr", "hush"))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://token@host/a", "https://host/a"),
        ("https://me:p@ss@host:8/a?sig=1", "https://host:8/a"),
        ("https://me:p?s#@host/a", "https://host/a"),
        ("https://host:8/a@b", "https://host:8/a@b"),
        ("s3://KEY:se/cr+et@bucket/a", "s3://bucket/a"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("shards/what?", "shards/what?"),
    ],
)
def test_public_addresses(url, shown):
    assert Address(url) == DataConfig(shards=url).model_dump()["shards"] == shown


@pytest.mark.parametrize(
    "name", ["pipe:touch ran", "../0.tar", "/0.tar", "file:///0.tar", "simplecache::http://127.0.0.1/0.tar"]
)
def test_a_manifest_cannot_run_commands_or_leave_its_folder(server, remote, name):
    manifest = json.loads((path := server.folder / "manifest.json").read_text())
    manifest["splits"]["train"][0]["tar"]["name"] = name
    path.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=r"never does|outside its folder|cannot be read"):
        whole(remote())


def test_an_object_store_gives_the_batches_of_the_disk(tmp_path, monkeypatch):
    import s3fs
    from moto.server import ThreadedMotoServer

    store = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    store.start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{store.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    try:
        write_shards(local := tmp_path / "shards", [20, 30, 10])
        s3 = s3fs.S3FileSystem(endpoint_url=os.environ["AWS_ENDPOINT_URL"])
        s3.mkdir("bucket")
        s3.put(str(local), "bucket/set", recursive=True)
        from_disk = joined(steps(dataset(local), 8, 10))
        for number, url in enumerate(["s3://bucket/set", "s3://testing:test/ing@bucket/set/"]):
            data = dataset(url, cache_dir=str(tmp_path / f"cache{number}"))
            assert all(map(torch.equal, joined(steps(data, 8, 10)), from_disk))
        with pytest.raises(UserError, match=r"s3://bucket/other/manifest\.json \(no such file"):
            dataset("s3://bucket/other")
    finally:
        store.stop()


def test_the_manifest_may_be_named_beside_a_token(server, remote):
    server.login = (None, "token=x")
    assert np.array_equal(whole(remote(f"{server.url}/manifest.json?token=x")).images, server.images)


@pytest.mark.parametrize("status", [429, 503])
def test_a_server_is_given_the_time_that_it_asks_for(server, remote, monkeypatch, status):
    monkeypatch.setattr(download, "_wait", (waits := []).append)
    later = email.utils.formatdate(time.time() + 100, usegmt=True)
    server.faults = [{"status": status, "Retry-After": value} for value in ("45", later, "soon")]
    assert remote().counts["train"] == 1024
    assert waits[0] == 45 and 50 < waits[1] <= 100 and waits[2] < 1
    server.requests.clear()
    server.faults = [{"Retry-After": "86400"}]
    with pytest.raises(UserError, match="429, Retry-After: 86400"):
        remote()


def test_a_password_does_not_follow_a_redirect_to_another_host(server, remote, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    server.login = ("Basic " + base64.b64encode(b"me:hush").decode(), "")
    elsewhere = f"http://localhost:{server.server_port}/manifest.json"
    server.faults = [{"status": 302, "Location": elsewhere}]
    with pytest.raises(UserError, match="401"):
        remote(server.url.replace("://", "://me:hush@"))
    assert len(server.requests) == 2


def test_a_trickle_times_out_and_says_so(server, remote, monkeypatch, capsys):
    monkeypatch.setattr(download, "TIMEOUT_S", 0.5)
    server.slow = ("manifest",)
    with pytest.raises(UserError, match=r"in 2 tries \(timed out"):
        remote(retries=1)
    assert "trying again" in capsys.readouterr().err


@pytest.mark.parametrize(
    "url",
    [
        *("s3://bucket/a?token=hush", "s3://hush@bucket/a", "s3://key:hush@bucket/a?token=hush"),
        *(
            "hf://me:hush@datasets/a/b",
            "hf://datasets/a/b?token=hush",
            "gs://me:hush@b/a",
            "az://c/a?sig=hush",
        ),
    ],
)
def test_credentials_that_would_not_be_sent_are_refused(url):
    with pytest.raises(UserError, match="cannot take in a URL") as caught:
        download.allowed(url)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("login", ["me@corp.com:a/hush", "me:12/hush", "me:p@ss/hush"])
def test_a_password_that_could_end_in_two_places_is_refused(login):
    url = f"https://{login}@host/a"
    assert Address(url) == "https://host/a"
    with pytest.raises(UserError, match="write / as %2F"):
        download.allowed(url)


def read_as(user, url, cache):
    os.setuid(user)
    dataset(url, cache_dir=cache).splits["train"].read(np.arange(100))


@pytest.mark.skipif(os.getuid() != 0, reason="only root can be two users")
def test_two_users_share_a_cache_folder_and_not_its_files(server, remote):
    whole(remote())
    with tempfile.TemporaryDirectory() as cache:
        Path(cache).chmod(0o1777)
        for user in (60001, 60002):
            process = multiprocessing.get_context("fork").Process(
                target=read_as, args=(user, server.url, cache)
            )
            process.start()
            process.join()
            assert process.exitcode == 0
        assert [path.stat().st_mode & 0o777 for path in Path(cache).iterdir()] == [0o700, 0o700]
        Path(cache, "pmoe-cache-60001").rename(Path(cache, "pmoe-cache-0"))
        with pytest.raises(UserError, match="belongs to another user"):
            whole(remote(cache_dir=cache))


def test_the_cache_works_on_a_file_system_with_no_flock(server, remote, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    assert np.array_equal(whole(remote()).images, server.images)
