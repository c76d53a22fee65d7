"""Subscribes to a server's cache events."""

import contextlib
import json

import zmq

from tests.support.server import PATIENCE


def events_flag(folder, **more):
    config = {"endpoint": f"ipc://{folder}/pub", "replay_endpoint": f"ipc://{folder}/replay"}
    return ["--kv-events-config", json.dumps({"enable_kv_cache_events": True} | config | more)]


@contextlib.contextmanager
def zmq_socket(kind):
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.rcvtimeo, socket.linger = PATIENCE * 1000, 0
        yield socket


def replay(endpoint, first=0, noise=()):
    """The messages from that number on, each as its three frames. `noise` is sent before."""
    with zmq_socket(zmq.DEALER) as socket:
        socket.connect(endpoint)
        for frames in (*noise, [b"", first.to_bytes(8, "big")]):
            socket.send_multipart(frames)
        end = [b"", b"", (-1).to_bytes(8, "big", signed=True), b""]
        return [frames[1:] for frames in iter(socket.recv_multipart, end)]
