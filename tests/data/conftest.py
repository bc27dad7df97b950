import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from pmoe.data import storage


class Handler(BaseHTTPRequestHandler):
    """Serves `server.folder`. The nth request for a file meets the nth of `server.faults`."""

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
        body = (server.folder / name).read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if fault == "garble" and not name.endswith(".json"):
            body = body[::-1]
        return self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "FIRST_WAIT_S", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as http:
        http.request_queue_size = 64
        http.server_bind()
        http.server_activate()
        http.folder, http.faults, http.requests, http.login = tmp_path / "served", [], [], (None, "")
        http.url = f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http
        http.shutdown()
