"""Wakes the coroutines that wait for the engine's outputs."""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from lockstep._core import Doorbell, Stream

_keys = itertools.count()
_listeners: dict[asyncio.AbstractEventLoop, "_Listener"] = {}


class _Listener:
    """All of a loop's streams share one file descriptor."""

    def __init__(self) -> None:
        self.doorbell = Doorbell.open()
        self.events: dict[int, asyncio.Event] = {}

    def wake(self) -> None:
        for key in self.doorbell.take():
            if key in self.events:
                self.events[key].set()


@contextmanager
def open_stream() -> Iterator[tuple[Stream, asyncio.Event]]:
    """A stream, and an event that is set when it has outputs."""
    loop = asyncio.get_running_loop()
    if loop not in _listeners:
        _listeners[loop] = listener = _Listener()
        loop.add_reader(listener.doorbell.fileno(), listener.wake)
    listener, key = _listeners[loop], next(_keys)
    listener.events[key] = asyncio.Event()
    try:
        yield Stream(listener.doorbell, key), listener.events[key]
    finally:
        del listener.events[key]
        if not listener.events:
            del _listeners[loop]
            loop.remove_reader(listener.doorbell.fileno())
