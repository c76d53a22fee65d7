"""vLLM's own message types decode the cache events. It installs vLLM, which is several GB."""

import json
import subprocess

from tests.support.cache_events import events_flag, replay
from tests.support.environments import from_pypi
from tests.support.server import Server

DECODE = """
import sys, msgspec
from vllm.distributed.kv_events import KVEventBatch
batches = [msgspec.msgpack.decode(bytes.fromhex(line), type=KVEventBatch) for line in sys.stdin]
print(msgspec.json.encode([event for batch in batches for event in batch.events]).decode())
"""


def test_vllms_types_read_every_event(tiny_model, tmp_path):
    pool = ["--block-size", 16, "--num-blocks", 4, "--max-model-len", 64]
    prompts = [list(range(first, first + 50)) for first in (10, 100)]
    with Server(tiny_model, *pool, *events_flag(tmp_path)) as server:
        for prompt in prompts:
            server.complete(prompt=prompt, max_tokens=1)
        lines = "\n".join(payload.hex() for _, _, payload in replay(f"ipc://{tmp_path}/replay"))
    python = from_pypi("vllm", "vllm==0.36.0") / "python"
    decoded = subprocess.check_output([python, "-c", DECODE], input=lines, text=True)
    first, removed, second = json.loads(decoded.splitlines()[-1])
    assert [first["token_ids"], second["token_ids"]] == [prompt[:48] for prompt in prompts]
    assert (first["type"], first["parent_block_hash"]) == ("BlockStored", None)
    assert removed["type"] == "BlockRemoved"
    assert set(removed["block_hashes"]) == set(first["block_hashes"])
