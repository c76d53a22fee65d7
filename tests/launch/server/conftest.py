import pytest

from tests.launch.server.forecaster import KEYS, write_forecaster
from tests.support.server import Server


@pytest.fixture(scope="session")
def server(tiny_model):
    """One 2-rank job for the tests that neither stop it nor need flags of their own."""
    flags = ["--dtype", "float32", "--served-model-name", "tiny", "--block-size", 16]
    with Server(tiny_model, *flags, "--max-num-batched-tokens", 256) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with server.client() as official:
        yield official


@pytest.fixture(scope="session")
def tokenizer(tiny_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(scope="session")
def forecaster(tmp_path_factory):
    """A server of the model in forecaster.py, with two keys."""
    folder = write_forecaster(tmp_path_factory.mktemp("forecaster"))
    flags = ["--served-model-name", "tiny", "--reasoning-parser", "qwen3", "--block-size", 16]
    flags += ["--max-model-len", 2048, "--max-stored-response-bytes", "256K"]
    with Server(folder, *flags, "--api-key", *KEYS, processes=0) as running:
        running.folder = folder
        yield running
