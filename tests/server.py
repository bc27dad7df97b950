"""A web server on the loopback that fails on request."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from pmoe.data.shards import download


class Handler(BaseHTTPRequestHandler):
    """Serves `server.folder`. The nth request for a file meets the nth of `server.faults`.

    Files whose names start with one of `server.slow` come a byte at a time.
    """

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        name = unquote(url.path).lstrip("/")
        server.requests.append(name)
        fault = dict(enumerate(server.faults, 1)).get(server.requests.count(name))
        if (self.headers["Authorization"], url.query) != server.login:
            return self.send_error(401)
        if fault == "busy" or not (server.folder / name).is_file():
            return self.send_error(503 if fault == "busy" else 404)
        if fault == "hang up":
            return None
        if isinstance(fault, dict):
            self.send_response(fault.get("status", 429))
            for header in fault.keys() - {"status"}:
                self.send_header(header, fault[header])
            return self.end_headers()
        body = (server.folder / name).read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if name.startswith(server.slow):
            return self.trickle(body)
        if fault == "garble" and not name.endswith(".json"):
            body = body[::-1]
        return self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

    def trickle(self, body):
        with suppress(OSError):
            for at in range(min(len(body), 1200)):
                self.wfile.write(body[at : at + 1])
                time.sleep(0.1)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "FIRST_WAIT_S", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as http:
        http.request_queue_size = 64
        http.server_bind()
        http.server_activate()
        http.folder, http.faults, http.requests, http.login = tmp_path / "served", [], [], (None, "")
        http.slow = ()
        http.url = f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http
        http.shutdown()
