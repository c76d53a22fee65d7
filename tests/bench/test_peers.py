"""The benchmark beside the peers: its files, parsing and arithmetic. The peers are stand-ins."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest

from tests.bench.peers_files import pair_rotary_rows, random_gguf, read_config
from tests.bench.peers_report import Results, Run, against_peers, chart, is_contender, report
from tests.bench.peers_rows import (
    OURS,
    ROWS,
    SHAPES,
    Limits,
    Row,
    Setup,
    Speed,
    parse_batched_bench,
    parse_lockstep,
    peer_speeds,
)
from tests.support.program import ROOT, lockstep

TABLE = """main: n_kv_max = 768, n_batch = 2048

|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |
|-------|--------|------|--------|----------|----------|----------|----------|----------|----------|
|   512 |     64 |    1 |    576 |    1.064 |   481.20 |    0.821 |    77.95 |    1.885 |   305.57 |
"""
SMALL = read_config(SHAPES["135M"]) | {"num_hidden_layers": 1, "vocab_size": 64}


def run(side, prefill, decode, setup=""):
    return Run(side, setup, [Speed(prefill, prefill * 1e8, 0), Speed(decode, 0, decode * 1e8)])


def results(**runs):
    named = {"135m": runs.get("small", []), "1b": runs.get("large", [])}
    return Results(named, limits=Limits(200e9, 20e9))


def test_a_file_of_experts_has_what_llama_cpp_names_for_granite(tmp_path):
    config = read_config(SHAPES["1B-A400M"]) | {"num_hidden_layers": 1, "vocab_size": 64}
    config |= {"num_local_experts": 3}
    reader = gguf.GGUFReader(random_gguf(tmp_path / "model.gguf", config, "BF16"))
    kinds = gguf.MODEL_TENSORS[gguf.MODEL_ARCH.GRANITE_MOE]
    known = {gguf.TENSOR_NAMES[kind].format(bid=0) + ".weight" for kind in kinds}
    shapes = {tensor.name: tensor.shape.tolist() for tensor in reader.tensors}
    assert set(shapes) <= known
    assert shapes["blk.0.ffn_gate_inp.weight"] == [1024, 3]
    assert shapes["blk.0.ffn_down_exps.weight"] == [512, 1024, 3]
    assert reader.fields["granitemoe.expert_used_count"].contents() == 8


def test_a_peers_table_is_read_only_if_it_did_the_rows_work():
    assert parse_batched_bench(TABLE, ROWS["135m"]) == [481.2, 77.95]
    for output, row in ((TABLE, "long"), ("error: unable to load model", "135m")):
        with pytest.raises(ValueError, match="gave no result"):
            parse_batched_bench(output, ROWS[row])


# The published counts of parameters, less the norms.
@pytest.mark.parametrize(
    ("row", "file_type", "size"),
    [
        ("135m", "F16", (134_515_008 - 61 * 576) * 2),
        ("int4", "Q4_0", 1_235_746_816 * 4.5 / 8),
        # Less, in each of 24 layers, the 24 experts that are not chosen.
        ("experts", "BF16", (1_334_628_352 - 49 * 1024 - 24 * 24 * 3 * 512 * 1024) * 2),
    ],
)
def test_a_decode_step_reads_every_weight_and_the_cache(row, file_type, size):
    row = ROWS[row]
    config = read_config(SHAPES[row.shape])
    per_token = {"135M": 23_040, "1B": 32_768, "1B-A400M": 49_152}[row.shape]
    cache = per_token * (512 + (row.steps + 1) / 2)
    _, decode = peer_speeds([1, 10], row, config, Setup("peer", file_type, ""))
    assert decode.bytes_per_s == pytest.approx(10 * (size + cache))


def test_both_sides_are_counted_as_doing_the_same_work(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    row = Row("135M", "int8", 24, 2, 5, (1, 1))
    flags = ["--input-len", 24, "--batch-size", 2, "--output-len", 6, "--quantization", "int8"]
    done = lockstep(
        "bench", tmp_path, "--load-format", "dummy", "--json", "--device", "cpu", *flags
    )
    ours, _ = parse_lockstep(done.stdout)
    rates = [speed.tokens_per_s for speed in ours]
    for our, their in zip(ours, peer_speeds(rates, row, SMALL, Setup("", "Q8_0", "")), strict=True):
        assert their.flops_per_s == pytest.approx(our.flops_per_s, rel=1e-3)
        assert their.bytes_per_s == pytest.approx(our.bytes_per_s, rel=1e-3)


def test_each_phase_takes_the_best_run_of_the_better_peer():
    ours = [run(OURS, 600, 120), run(OURS, 700, 90)]
    theirs = [run("a", 500, 50, "F16"), run("a", 400, 60, "F16"), run("b", 300, 100, "BF16 -x")]
    text, met = report(results(small=ours + theirs))
    assert not met
    assert "| prefill | 700 (35% of peak) | 500 (25% of peak) | 1.40 | 1.3 | a `F16` |" in text
    assert "| 120 (60% of bandwidth) | 100 (50% of bandwidth) | 1.20 | 1.25, **missed** | b" in text


def test_only_untried_and_leading_setups_run_again():
    runs = [run(OURS, 900, 900), run("a", 5, 1, "F16"), run("b", 4, 3, "F16")]
    runs += [run("a", 4, 2, "F16 -x")]
    setups = [("a", ""), ("b", ""), ("a", "-x"), ("b", "-x")]
    again = [is_contender(Setup(peer, "F16", flags), runs) for peer, flags in setups]
    assert again == [True, True, False, True]


def test_start_up_has_a_target_of_its_own():
    measured = results(large=[run(OURS, 100, 20), run("a", 50, 10)])
    assert [comparison.ratio for comparison in against_peers(measured)] == [2, 2]
    measured.starts = {OURS: [0.5, 0.3], "a": [0.25, 0.2], "b": [0.4]}
    text, met = report(measured)
    assert met
    assert "1.50 times" in text
    measured.starts["b"] = [0.1]
    assert not report(measured)[1]


def test_the_charts_bars_are_as_long_as_their_ratios():
    measured = results(small=[run(OURS, 300, 120), run("a", 100, 100)])
    shapes = ElementTree.fromstring(chart(against_peers(measured)))
    met, missed = (shape for shape in shapes if shape.get("height") == "20")
    assert float(met.get("width")) / float(missed.get("width")) == pytest.approx(2.5, rel=1e-3)
    assert met.get("fill") != missed.get("fill")


@pytest.mark.parametrize("file_type", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_random_files_have_the_shape_and_a_tied_embedding(tmp_path, file_type):
    reader = gguf.GGUFReader(random_gguf(tmp_path / "model.gguf", SMALL, file_type))
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    assert "output.weight" not in tensors
    down = tensors["blk.0.ffn_down.weight"]
    assert down.tensor_type.name == tensors["token_embd.weight"].tensor_type.name == file_type
    values = gguf.dequantize(down.data, down.tensor_type)
    assert values.shape == (576, 1536)
    assert values.std() == pytest.approx(0.02, rel=0.02)


def test_rotary_pairs_become_neighbours():
    paired = pair_rotary_rows(np.arange(12).reshape(12, 1), 6)
    assert paired.ravel().tolist() == [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]


def test_the_command_runs_a_row_and_reports_it_again_from_its_file(tmp_path):
    peer = tmp_path / "peer" / "build" / "bin" / "llama-batched-bench"
    peer.parent.mkdir(parents=True)
    peer.write_text(f"#!/bin/sh\necho \"$@\" > {tmp_path}/words\ncat <<'END'\n{TABLE}END\n")
    peer.chmod(0o755)

    def bench(*flags):
        words = [sys.executable, "-m", "tests.bench.peers", "--threads", "1", *map(str, flags)]
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        return subprocess.run(words, cwd=ROOT, env=env, capture_output=True, text=True)

    quick = ["135m", "--layers", 1, "--rounds", 1, "--results", tmp_path / "runs.json"]
    first = bench(*quick, "--ik-llama-cpp", tmp_path / "peer")
    assert "| 481 (" in first.stdout, first.stderr
    assert first.returncode == ("missed" in first.stdout)
    assert "-npp 512 -ntg 64 -npl 1" in (tmp_path / "words").read_text()
    again = bench(*quick, "--rounds", 0, "--chart", tmp_path / "chart.svg")
    assert again.stdout == first.stdout
    assert "135M, 16-bit, 512 x 1" in (tmp_path / "chart.svg").read_text()
