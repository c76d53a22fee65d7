"""Progress bars, if tqdm is installed and standard error is a terminal."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def bars(wanted: bool, **style: object) -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of a title, how much is done, and of how much. Each title has its bar."""
    try:
        tqdm = importlib.import_module("tqdm").tqdm if wanted else None
    except ImportError:
        tqdm = None
    shown: dict[str, Any] = {}
    with ExitStack() as stack:

        def show(title: str, done: int, total: int) -> None:
            if tqdm is None:
                return
            if title not in shown:
                bar = tqdm(desc=title, total=total, disable=None, **style)
                shown[title] = stack.enter_context(bar)
            shown[title].update(done - shown[title].n)

        yield show
