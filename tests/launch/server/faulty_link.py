"""Stands between a front and one replica, and fails where a test tells it to."""

import contextlib
import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.server import PATIENCE

RELAY = "/relay/1"


def frames(reply):
    """Each frame of a replica's reply. Its length comes first, at 7 bits a byte."""
    while head := reply.read(1):
        while head[-1] >= 0x80:
            head += reply.read(1)
        yield head + reply.read(sum((byte & 0x7F) << 7 * i for i, byte in enumerate(head)))


class FaultyLink(ThreadingHTTPServer):
    def __init__(self, replica):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.mend(replica)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def mend(self, replica):
        self.port = replica.port
        self.frames = None  # A reply breaks off, half way through a frame, after so many.
        self.delays = []  # Seconds before each of the next breaks.
        self.gate = threading.Event()  # While it is clear, a reply stops where it would break.
        self.gate.set()
        self.stopped = threading.Event()  # One has got there.
        self.health = None  # A status and a body, in place of the replica's.
        self.refusal = None  # The same, for orders.
        self.orders = []

    def handle_error(self, request, client_address):
        """The front hangs up as it pleases."""

    def __exit__(self, *_):
        self.gate.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        link = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_order = self.path == RELAY and self.command == "POST"
        if is_order:
            link.orders.append(body)
        if self.path == RELAY and (canned := link.refusal if is_order else link.health):
            self.begin(canned[0])
            self.wfile.write(canned[1].encode())
            return
        replica = http.client.HTTPConnection("127.0.0.1", link.port, timeout=PATIENCE)
        with contextlib.closing(replica):
            replica.request(self.command, self.path, body, dict(self.headers))
            reply = replica.getresponse()
            self.begin(reply.status)
            if is_order and reply.status == 200:
                self.pass_frames(reply)
            else:
                self.wfile.write(reply.read())

    def do_POST(self):
        self.do_GET()

    def begin(self, status):
        self.send_response(status)
        self.end_headers()

    def pass_frames(self, reply):
        link = self.server
        most, gate = link.frames, link.gate
        for count, frame in enumerate(frames(reply)):
            if count == most:
                link.stopped.set()
                if gate.is_set():
                    self.wfile.write(frame[: len(frame) // 2])
                    time.sleep(link.delays.pop() if link.delays else 0)
                    return
                gate.wait(PATIENCE)
            self.wfile.write(frame)
