import pytest

from tests.runtime.grammar.driver import Driver


@pytest.fixture(scope="module")
def tiny(tiny_model):
    with Driver(tiny_model) as driver:
        yield driver


@pytest.fixture(scope="module")
def real(real_model):
    """A published vocabulary, whose tokens span quotes, brackets and white space."""
    with Driver(real_model) as driver:
        yield driver
