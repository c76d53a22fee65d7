"""A model hub on loopback, with a second server that stores its large files."""

import hashlib
import ssl
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

MODEL = "org/tiny"
PAGE = b"\r\n<!DOCTYPE HTML><html>Sign in to this network</html>"


@dataclass
class Seen:
    server: str
    method: str
    file: str
    authorization: str | None
    start: int


def is_large(file):
    return file.endswith((".safetensors", ".bin"))


def etag_of(file, data):
    if is_large(file):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def answer(self, status, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": 0, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        hub = self.server.hub
        model, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = map(unquote, rest.partition("/"))
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        token = self.headers.get("Authorization")
        hub.seen.append(Seen(self.server.name, self.command, file, token, start))

        commit = hub.refs.get(revision, revision)
        data = hub.commits.get(commit, {}).get(file)
        at_hub = self.server.name == "hub"
        if hub.silent:
            hub.go_on.wait()
        elif file in hub.replaced:
            self.send_other(hub.replaced[file], hub.replaced_headers)
        elif hub.statuses:
            self.answer(hub.statuses.pop(0), hub.status_headers)
        elif at_hub and hub.moved_to:
            self.answer(307, {"Location": hub.moved_to + self.path})
        elif model == "org/old-name":
            self.answer(307, {"Location": self.path.replace(model, MODEL)})
        elif model != MODEL:
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif at_hub and hub.token and token != f"Bearer {hub.token}":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        elif commit not in hub.commits:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif data is None:
            self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        elif at_hub and is_large(file):
            etag = hub.large_etag or f'"{etag_of(file, data)}"'
            described = {"X-Linked-Etag": etag, "X-Linked-Size": len(data)}
            location = hub.storage_url + self.path
            self.answer(302, {**described, "X-Repo-Commit": commit, "Location": location})
        else:
            self.send_file(file, data, start if hub.ranges else 0, commit)

    do_HEAD = do_GET

    def send_other(self, text, headers):
        self.answer(200, {"Content-Length": len(text), "ETag": '"5f3-abc"', **headers})
        if self.command == "GET":
            self.wfile.write(text)

    def send_chunked(self, text):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(text), text))

    def send_file(self, file, data, start, commit):
        hub = self.server.hub
        fault = None
        if hub.faults and is_large(file) and self.command == "GET":
            fault = hub.faults.pop(0)
        if isinstance(fault, int):
            self.answer(fault, hub.status_headers)
            return
        if isinstance(fault, bytes):
            self.send_chunked(fault)
            return
        if fault == "page":
            data, start = PAGE, 0
        start += {"early": -100, "late": 100}.get(fault, 0)
        headers = {"Content-Length": len(data) - start, "X-Repo-Commit": commit}
        headers["ETag"] = hub.etag or f'"{etag_of(file, data)}"'
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.answer(206 if start else 200, headers)
        if self.command == "HEAD":
            return
        body = data[start:-1] + bytes([data[-1] ^ (fault == "corrupt")])
        self.wfile.write(body[: len(body) // 2])
        if fault == "pause":
            hub.go_on.wait()
        if fault == "drop":
            self.close_connection = True
        else:
            self.wfile.write(body[len(body) // 2 :])


class Server(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        """Clients are killed, and refuse certificates, on purpose."""


class MockHub:
    def __init__(self, cache):
        self.cache = cache
        self.commits, self.refs, self.seen = {}, {}, []
        self.token = None  # What a client must send, if anything.
        self.statuses = []  # The answers to the next requests.
        self.status_headers = {"Retry-After": 0}
        # For the next large transfers: "drop" or "pause" half way, "corrupt", a status, some other
        # "page", bytes to send with no length, or a range that starts "early" or "late".
        self.faults = []
        self.replaced = {}  # By file, what a proxy answers in its place.
        self.replaced_headers = {}
        self.moved_to = None  # Where the hub sends every request.
        self.ranges = True
        self.etag = None  # Replaces a small file's checksum.
        self.large_etag = None
        self.silent = False
        self.go_on = threading.Event()  # Ends a pause or a silence.
        self._servers = []
        self.url, self.storage_url = self.listen("hub"), self.listen("storage")

    def listen(self, name, certificate=None, host="127.0.0.1", port=0):
        server = Server((host, port), Handler)
        server.hub, server.name = self, name
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self._servers.append(server)
        return f"{'https' if certificate else 'http'}://{host}:{server.server_port}"

    def close(self):
        self.go_on.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def publish(self, files, ref="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.refs[ref] = files, commit
        return commit

    def env(self, **more):
        """Points a client here, and away from the settings of whoever runs the tests."""
        unset = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]
        unset += ["HF_TOKEN_PATH", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        unset += ["HF_HUB_DISABLE_IMPLICIT_TOKEN"]
        ours = {"HF_ENDPOINT": self.url, "HF_HOME": self.cache.parent}
        ours["HF_HUB_ETAG_TIMEOUT"] = 600  # So that a slow machine does not pass for no network.
        ours["no_proxy"] = "127.0.0.1,127.0.0.2"
        return {name: str(v) for name, v in {**dict.fromkeys(unset, ""), **ours, **more}.items()}

    def downloads(self, file=None):
        """The GET requests that were answered with a file's bytes, or could have been."""
        return [
            seen
            for seen in self.seen
            if seen.method == "GET"
            and (seen.server == "storage") == is_large(seen.file)
            and file in (None, seen.file)
        ]
