from contextlib import ExitStack

import pytest

from tests.support.c_api import call, lib, new
from tests.support.tool_model import write_tool_model


def loader(stack, model):
    def load(kind="engine", **options):
        defaults = {"model": model, "dtype": "float32", "device": "cpu", "threads": 1}
        handle = call(f"{kind}_create", new("options", **{**defaults, **options}))
        stack.callback(getattr(lib, f"lockstep_{kind}_destroy"), handle)
        return handle

    return load


@pytest.fixture
def load(tiny_model):
    with ExitStack() as stack:
        yield loader(stack, tiny_model)


@pytest.fixture(scope="module")
def engine(tiny_model):
    with ExitStack() as stack:
        yield loader(stack, tiny_model)(tensor_parallel_size=2)


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    return write_tool_model(tmp_path_factory.mktemp("tools"))
