"""Pipeline stages: the bits of one rank on any mesh, faults that name their rank, and `plan`."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import psutil
import pytest

from tests.parallel.test_faults import (
    TIMEOUT,
    assert_a_hung_thread_is_named,
    assert_ends,
    assert_fails,
    endless_stream,
)
from tests.runtime.test_same_bits import ONE_AT_A_TIME, choices, requests
from tests.support import deterministic
from tests.support.checkpoints import write_llama
from tests.support.cuda import checked, emulated, needs_emulator
from tests.support.families import CONFIGS, ENCODER_DECODERS, write_family
from tests.support.faults import TRANSPORTS, hang, shared_files
from tests.support.nodes import free_port
from tests.support.program import command, lockstep, started, unlike_ranks
from tests.support.server import PATIENCE, Server

LAYERS = 5
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 4, "maxItems": 6}
WINDOWS = ["sliding_attention", "full_attention"]
# Some of the usual tiny models cannot be cut at all.
DEEPER = {
    **{name: {"num_hidden_layers": 5} for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next")},
    "nemotron_h": {"num_hidden_layers": 6, "hybrid_override_pattern": "M*-M*M"},
    "nemotron_h-moe": {"num_hidden_layers": 6, "hybrid_override_pattern": "ME*M*E"},
    "gemma4-edge": {"num_hidden_layers": 6, "layer_types": 3 * WINDOWS},
    "gemma4-wrapped": {"num_hidden_layers": 6, "layer_types": 3 * WINDOWS},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=LAYERS)


def mixed_requests(longest=200):
    """With penalties, several choices, shared prefixes and a schema."""
    bodies = [{**body, "prompt": body["prompt"][:longest], "max_tokens": 12} for body in requests()]
    schema = {"type": "json_schema", "json_schema": {"name": "flags", "schema": SCHEMA}}
    return [*bodies, {"prompt": [5, 6], "seed": 4, "max_tokens": 24, "response_format": schema}]


@cache
def alone(model, *flags):
    return choices(model, mixed_requests(), *ONE_AT_A_TIME, *flags)


def plan(model, *flags):
    return json.loads(lockstep("plan", model, "--json", "--device", "cpu", *flags).stdout)


@pytest.mark.parametrize(
    ("processes", "flags", "transport"),
    [
        (0, "-pp 2", "shared memory"),
        (0, "-pp 5 --max-num-batched-tokens 9", "shared memory"),
        (0, "-pp 3 -tp 2 --max-num-seqs 2", "shared memory"),
        (3, "-pp 3 --max-num-batched-tokens 2048", "shared memory"),
        (4, "-pp 2", "shared memory"),
        (4, "-pp 2 -tp 2 --max-num-batched-tokens 50", "MPI"),
    ],
)
def test_any_mesh(llama, processes, flags, transport):
    options = {"processes": processes, "env": TRANSPORTS[transport]}
    assert choices(llama, mixed_requests(), *flags.split(), **options) == alone(llama)


@pytest.mark.parametrize("family", [name for name in CONFIGS if name not in ENCODER_DECODERS])
def test_every_decoder_family(tmp_path, family):
    model = write_family(tmp_path, family, **DEEPER.get(family, {}))
    bodies = mixed_requests(70)[2:]
    flags = ("-pp", 2, "-tp", 2, "--threads", 1, "--max-num-batched-tokens", 24)
    assert choices(model, bodies, *flags) == choices(model, bodies, "--threads", 1)


@pytest.mark.parametrize(
    ("family", "layers"),
    [("qwen3_next", {}), ("gemma3", {"sliding_window_pattern": 4, "max_position_embeddings": 256})],
)
def test_four_chunks_of_a_prompt_in_flight_over_states_and_windows(tmp_path, family, layers):
    model = write_family(tmp_path, family, num_hidden_layers=9, **layers)
    assert choices(model, mixed_requests(), "-pp", 4, "--max-num-batched-tokens", 16) == alone(
        model
    )


def test_tied_and_quantised_weights(tmp_path):
    sizes = {"num_hidden_layers": 6, "hidden_size": 128, "intermediate_size": 256}
    model = write_llama(tmp_path, tie_word_embeddings=True, **sizes)
    flags = ("--quantization", "int4")
    assert choices(model, mixed_requests(), "-pp", 3, *flags) == alone(model, *flags)


def test_after_preemption(llama):
    bodies = [{**body, "prompt": body["prompt"][:12], "max_tokens": 90} for body in requests()[:6]]
    expected = choices(llama, bodies, *ONE_AT_A_TIME)
    with Server(llama, "-pp", 3, "--num-blocks", 8, processes=0) as server:
        with ThreadPoolExecutor(6) as pool:
            got = list(pool.map(lambda body: server.complete(**body)["choices"], bodies))
        assert got == expected
        assert server.metric("num_preemptions_total") > 0
        assert all(server.metric("rank_compute_seconds_total", rank=str(r)) > 0 for r in range(3))


def test_the_experts_of_all_stages_are_counted(tmp_path):
    model = write_family(tmp_path, "mixtral")
    with Server(model, "-pp", 2, processes=0) as server:
        server.complete(prompt=[5], max_tokens=7, ignore_eos=True)
        counts = [server.metric("rank_expert_tokens_total", rank=str(rank)) for rank in (0, 1)]
    assert counts == 2 * [7 * CONFIGS["mixtral"]["num_experts_per_tok"]]


def test_bench_measures_all_ranks(llama):
    flags = ("--input-len", 8, "--output-len", 4, "--batch-size", 4, "--json", "--threads", 1)
    assert json.loads(lockstep("bench", llama, "-pp", 2, *flags).stdout)


@needs_emulator
@pytest.mark.parametrize(("stages", "processes"), [(3, 0), (2, 4)])
def test_on_gpus(tmp_path, stages, processes):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    model = write_llama(tmp_path, num_hidden_layers=3, **sizes)
    expected = deterministic.choices(model, 20, *deterministic.ALONE, "--deterministic")
    flags = (*deterministic.TOGETHER, "--deterministic", "-pp", stages)
    assert deterministic.choices(model, 20, *flags, processes=processes) == expected


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    return write_llama(tmp_path_factory.mktemp("narrow"), num_hidden_layers=3, **sizes)


def on_gpu_processes(stages):
    """With no MPI: a process for each GPU."""
    return ("-pp", stages, "--master-addr", "localhost", "--master-port", free_port())


@needs_emulator
def test_states_go_from_gpu_to_gpu(narrow, tmp_path):
    # Three sequences are padded to four in a graph.
    flags = ("--deterministic", "--max-num-seqs", 12, "--max-num-batched-tokens", 21)
    bodies = [{**deterministic.COMMON, "prompt": [5 + n], "seed": n} for n in range(9)]
    bodies.append({**deterministic.COMMON, "prompt": list(range(5, 26)), "seed": 9})
    flags += (*deterministic.CUDA, "--max-model-len", 32)
    expected = choices(narrow, bodies, *flags, "--enforce-eager", env=emulated())
    env = emulated(trace=tmp_path / "trace")
    assert choices(narrow, bodies, *flags, *on_gpu_processes(3), env=env) == expected
    work = [json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]
    # The first stage is rank 2's. It downloads nothing, and sends each token, and one to connect.
    first = [each for each in work if each["device"] == 2 and "kind" in each]
    first = first[[each["kind"] for each in first].index("collective") :]
    assert "download" not in {each["kind"] for each in first}
    tokens = sum(len(body["prompt"]) + 1 for body in bodies)
    sent = sum(each["bytes"] for each in first if each["kind"] == "collective")
    assert sent == (tokens + 1) * 16 * 6


@needs_emulator
def test_gpu_stages_wake_connected(narrow):
    flags = (*deterministic.CUDA, *deterministic.ALONE, "--max-model-len", 32, *on_gpu_processes(2))
    flags += ("--enable-sleep-mode", "--admin-key", "k")
    body = {**deterministic.COMMON, "prompt": [5, 6, 7], "seed": 1}
    with Server(narrow, *flags, processes=0, env=emulated()) as server:
        before = server.complete(**body)["choices"]
        for route in ("/sleep", "/wake_up"):
            assert server.request(route, {}, {"Authorization": "Bearer k"}).status == 200
        assert server.complete(**body)["choices"] == before


GPU_GENERATE = (*deterministic.CUDA, "--max-num-batched-tokens", 8, "--max-num-seqs", 3, "-p", "Hi")
GPU_GENERATE += ("--ignore-eos", "--max-tokens", 200, "--max-model-len", 256, "--enforce-eager")


@needs_emulator
def test_gpu_stages_end_with_steps_in_flight(narrow):
    flags = (*GPU_GENERATE, "-n", 3, *on_gpu_processes(3))
    with started("generate", narrow, *flags, env=emulated()) as job:
        assert job.stdout.read(1)
        job.stdout.close()
        assert job.wait(PATIENCE) == 0
        assert "error" not in job.stderr.read()


@needs_emulator
def test_a_transfer_between_gpus_that_never_ends(narrow):
    flags = (*GPU_GENERATE, "--step-timeout", 5, *on_gpu_processes(2))
    env = emulated(nccl_failure="1:12", nccl_silent=1)
    result = lockstep("generate", narrow, *flags, env=env, status=1)
    assert result.stdout, "it failed before the planted fault"
    assert "rank 0 cannot finish a step" in result.stderr


@needs_emulator
def test_each_gpu_checks_its_kernels_and_replays_its_stage(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    model = write_llama(tmp_path / "model", **sizes)
    flags = (*deterministic.ALONE, "--max-model-len", 32, "--deterministic")
    got = deterministic.choices(model, 20, *flags, "-pp", 2, env=checked(tmp_path / "cache"))
    assert got == deterministic.choices(model, 20, *flags, "--enforce-eager")


@needs_emulator
def test_gpus_of_one_process_have_stages_or_tensor_ranks(llama):
    flags = ("-p", "Hello", *deterministic.CUDA, "-pp", 2, "-tp", 2)
    done = lockstep("generate", llama, *flags, env=emulated(), status=2)
    assert "-pp with -tp needs a process for each GPU" in done.stderr


@pytest.mark.parametrize(
    ("transport", "victim", "fault"),
    [("shared memory", 2, hang), ("MPI", 3, hang), ("MPI", 2, psutil.Process.suspend)],
)
def test_a_fault_in_another_stage_is_named(llama, transport, victim, fault):
    with Server(llama, *TIMEOUT, "-pp", 2, processes=4, env=TRANSPORTS[transport]) as server:
        files = shared_files(*server.ranks)
        stream = endless_stream(server)
        fault(server.ranks[victim])
        assert assert_fails(stream, f"rank {victim} ") == "stalled"
        assert_ends(server, files, f"rank {victim} ")


def test_a_hung_stage_that_is_a_thread(llama):
    assert_a_hung_thread_is_named(llama, "-pp", 3)


@pytest.mark.parametrize(
    ("family", "flags", "processes", "words"),
    [
        ("t5", "-pp 2", 0, "encoder-decoder"),
        ("mistral", "-pp 3", 0, "2 layers make at most 2 stage(s)"),
        ("gemma4-edge", "-pp 2", 0, "at most 1 stage(s)"),
        ("qwen3_next", "-pp 2", 0, "at most 1 stage(s)"),
        ("mistral", "-pp 2", 3, "start a multiple of 2"),
        ("mistral", "-pp 2 -tp 2", 2, "is 4 ranks, but the job has 2"),
    ],
)
def test_refusals(tmp_path, family, flags, processes, words):
    line = ("generate", write_family(tmp_path, family), "-p", "Hello", *flags.split())
    assert words in lockstep(*line, processes=processes, status=2).stderr


def test_ranks_must_agree_on_the_stages(llama):
    rank = command("generate", llama, "-p", "Hello")
    assert "rank 1 has a different -pp" in unlike_ranks(rank, [*rank, "-pp", 2]).stderr


def test_plan_deals_out_every_layer_and_weight_once(llama):
    (whole,) = plan(llama)["ranks"]
    ranks = plan(llama, "-pp", 3)["ranks"][::-1]
    assert [rank["stage"] for rank in ranks] == [0, 1, 2]
    layers = [rank["first_layer"] + index for rank in ranks for index in range(rank["layers"])]
    assert layers == list(range(LAYERS))
    for key in ("weight_bytes", "cache_bytes_per_token"):
        assert sum(rank[key] for rank in ranks) == whole[key]
    assert [rank["vocab_rows"] for rank in ranks] == [419, 0, 419]


def test_plan_suggests_the_fewest_hosts_and_gpus(tmp_path):
    """Llama 3.1 405B has 756 GiB of weights, and 3.9 GiB of cache for this context."""
    config = {"model_type": "llama", "hidden_size": 16384, "intermediate_size": 53248}
    config |= {"num_hidden_layers": 126, "num_attention_heads": 128, "num_key_value_heads": 8}
    config |= {"vocab_size": 128256, "max_position_embeddings": 8192, "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    # Each GPU has 70 GiB for those, so it takes 11, and one host has 8.
    got = plan(tmp_path, "--gpu-size", "80G", "--hosts", 4)
    assert (got["pipeline_parallel_size"], got["tensor_parallel_size"]) == (2, 6)
    assert max(rank["weight_bytes"] + rank["cache_bytes"] for rank in got["ranks"]) <= 70 << 30
    assert "raise --hosts" in lockstep("plan", tmp_path, "--gpu-size", "80G", status=2).stderr
    size = ("--gpu-size", "80G", "--hosts", 4)
    assert plan(tmp_path, *size, "--max-model-len", "auto") == got
    assert "leave out" in lockstep("plan", tmp_path, *size, "--num-blocks", 9, status=2).stderr
