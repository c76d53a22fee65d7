import pytest

from tests.core.text.driver import Driver
from tests.support.checkpoints import download

PUBLISHED = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "facebook/bart-large-cnn",
]


@pytest.fixture
def driver():
    with Driver() as running:
        yield running


@pytest.fixture(scope="session", params=PUBLISHED)
def published(request):
    """A folder with a published model's tokenizer."""
    try:
        return download(request.param, weights=False)
    except Exception as error:  # The hub's client raises many kinds, with no common base.
        pytest.skip(f"cannot download {request.param}: {error}")
