"""What all commands share, and `plan` and `bench`."""

import json
import re

import pytest

from tests.support.checkpoints import TINY_LLAMA
from tests.support.program import ROOT, lockstep

COMMANDS = ["generate", "chat", "batch", "serve", "route", "bench", "plan", "doctor"]


@pytest.fixture(scope="module")
def config_only(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config only")
    (folder / "config.json").write_text(json.dumps({**TINY_LLAMA, "torch_dtype": "bfloat16"}))
    return folder


def plan(model, *flags, **options):
    return json.loads(lockstep("plan", model, "--json", *flags, **options).stdout)


def bench(model, *flags, **options):
    return lockstep("bench", model, "--load-format", "dummy", "--threads", 1, *flags, **options)


def test_version_and_help():
    assert re.fullmatch(r"lockstep \d+\.\d+\.\d+\n", lockstep("--version", processes=2).stdout)
    assert all(name in lockstep("--help").stdout for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_in_the_manual(name):
    def flags_in(text):
        return set(re.findall(r"--[a-z][a-z-]*", text))

    flags = flags_in(lockstep(name, "--help").stdout)
    assert ("--worker-urls" if name == "route" else "--tensor-parallel-size") in flags
    assert flags <= flags_in("".join(page.read_text() for page in ROOT.glob("docs/*.md")))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "no command"),
        ("generat", "no command 'generat'"),
        ("plan", "MODEL is required"),
        ("plan . --bogus", "--bogus"),
        ("plan . -tp", "--tensor-parallel-size"),
        ("plan . -tp 0", "at least 1"),
        ("plan . -tp -2", "at least 1"),
        ("plan . -tp 1.5", "whole number"),
        ("plan . --max-model-len 4G", "at most 2147483647"),
        ("plan . --kv-cache-memory-bytes 4X", "'4X'"),
        ("plan . --log-level loud", "'loud'"),
        ("generate .", "--prompt"),
        ("generate . -p a --temperature warm", "--temperature"),
        ("generate . -p a --logit-bias 7", "42=-1.5"),
        ("generate . -p a --system-prompt b", "--chat"),
        ("batch . -o out", "--input-file"),
        ("batch . -i in -o out --port 65536", "--port"),
    ],
)
def test_bad_usage(arguments, words):
    result = lockstep(*arguments.split(), status=2)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ")
    assert words in result.stderr


@pytest.mark.parametrize("flags", [["--bogus"], ["-p", "a", "--dtype", "int3"], ["-p", ""], []])
def test_only_rank_0_reports_a_mistake(config_only, flags):
    fixed = ["generate", config_only, "--load-format", "dummy", "--skip-tokenizer-init"]
    result = lockstep(*fixed, *flags, processes=3, status=2)
    assert result.stderr.count("error: ") == 1


@pytest.mark.parametrize("spelling", ["-tp 3", "-tp=3", "-tp3", "--tensor_parallel_size=3"])
def test_vllm_spellings(config_only, spelling):
    flags = "--trust-remote-code --enable_chunked_prefill --enable-auto-tool-choice --enforce-eager"
    flags += " --no_enable_prefix_caching --max_model_len 64 --max-model-len 1k"
    flags += " --num_gpu_blocks_override 99"
    result = plan(config_only, *spelling.split(), *flags.split())
    assert (len(result["ranks"]), result["max_model_len"], result["num_blocks"]) == (3, 1000, 99)


@pytest.mark.parametrize(
    ("size", "value"),
    [("4G", 4 << 30), ("4g", 4 * 10**9), ("1.5MiB", 3 << 19), ("8MB", 8 * 10**6), ("2e6", 2000000)],
)
def test_sizes(config_only, size, value):
    block_bytes = 16 * 2 * 2 * 2 * 16 * 2  # Tokens, layers, K and V, heads, head size, bytes.
    result = plan(config_only, "--kv-cache-memory-bytes", size, "--block-size", 16)
    assert result["num_blocks"] == value // block_bytes


def test_plan_shares_everything_out(config_only):
    pool = ["--kv-cache-memory-bytes", "1G"]  # The default follows the memory that is free.
    ranks = plan(config_only, *pool, processes=4)["ranks"]
    assert ranks == plan(config_only, *pool, "-tp", 4)["ranks"]
    assert sorted(rank["query_heads"] for rank in ranks) == [1, 1, 2, 2]
    assert sum(rank["mlp_width"] for rank in ranks) == TINY_LLAMA["intermediate_size"]
    assert sum(rank["vocab_rows"] for rank in ranks) == TINY_LLAMA["vocab_size"]
    table = lockstep("plan", config_only, "-tp", 2).stdout
    assert re.search(r"^ +1 +3 \(3-5\) +1 \(1\) ", table, re.MULTILINE)
    assert "6" in lockstep("plan", config_only, "-tp", 7, status=2).stderr


@pytest.mark.parametrize(("processes", "budget"), [(0, 512), (2, 24)])
def test_bench_times_the_whole_batch_in_both_phases(config_only, processes, budget):
    sizes = ["--input-len", 40, "--output-len", 6, "--batch-size", 5]
    flags = [*sizes, "--max-num-batched-tokens", budget, "--num-iters", 2, "--json"]
    result = json.loads(bench(config_only, *flags, processes=processes).stdout)
    assert result["ranks"] == max(processes, 1)
    for phase, tokens in (("prefill", 5 * 40), ("decode", 5 * (6 - 1))):
        assert result[f"{phase}_tokens"] == tokens
        rate = tokens / result[f"{phase}_seconds"]
        assert result[f"{phase}_tokens_per_s"] == pytest.approx(rate)

    # Two operations for each weight of the matmuls. Attention adds a little.
    layers, head = 2 * 72 * (96 + 32 + 32 + 96 + 3 * 300), 72 * 419
    flops = result["prefill_share_of_peak_flops"] * result["peak_flops_per_s"]
    assert 1 < flops * result["prefill_seconds"] / (2 * 5 * (40 * layers + head)) < 1.1
    read = result["decode_share_of_bandwidth"] * result["peak_bytes_per_s"]
    assert 1 < read * result["decode_seconds"] / (5 * 2 * (layers + head)) < 1.3


def test_bench_table(config_only):
    table = bench(config_only, "--input-len", 8, "--output-len", 1).stdout
    assert re.search(r"^prefill +[\d.]+ +[\d.]+% +[\d.]+%$", table, re.MULTILINE)
    assert "decode" not in table.replace(str(config_only), "")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max-model-len 100", "576 tokens, but --max-model-len is 100"),
        ("--batch-size 3 --max-num-seqs 2", "only 2"),
        ("--batch-size 3 --block-size 16 --num-blocks 100", "108 blocks"),
    ],
)
def test_bench_refuses_a_batch_that_cannot_run_at_once(config_only, flags, words):
    assert words in bench(config_only, *flags.split(), status=2).stderr
