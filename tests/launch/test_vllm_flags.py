"""vLLM's ways of giving flags, and what becomes of each of its flags."""

import json
import re

import pytest

from tests.launch.vllm_flags import PAGE, page, table
from tests.support.program import PROGRAM, lockstep, unlike_ranks

GREEDY = ["--temperature", 0, "--max-tokens", 8, "--threads", 1]


def plan(*words, status=0):
    result = lockstep("plan", "--json", *words, status=status)
    return result.stderr if status else json.loads(result.stdout)


def treated(treatment):
    return [flag for flag in table() if flag.treatment == treatment]


def words_of(flag):
    return [flag.name, "7"] if flag.takes_value else [flag.name]


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "flags.yaml").write_bytes(text.encode(encoding))
        return ["--config", tmp_path / "flags.yaml"]

    return write


def test_the_manual_has_the_table():
    assert PAGE.read_text() == page(), "run `python -m tests.launch.vllm_flags`"


def test_a_flag_works_exactly_if_serve_has_it():
    names = [name for flag in table() for name in (flag.name, flag.short_name) if name]
    assert len(names) == len(set(names))
    lines = re.findall(r"(?m)^ +(?:MODEL,? ?)?(-.*?)(?:  |$)", lockstep("serve", "--help").stdout)
    own = set(re.findall(r"--[a-z-]+", " ".join(lines)))
    assert own & set(names) == {flag.name for flag in treated("works")}


def test_what_only_tunes_vllm_takes_one_line_of_the_log(tiny_model):
    words = [word for flag in treated("ignored") for word in words_of(flag)]
    words += [word for flag in table() for value in flag.harmless for word in (flag.name, value)]
    words += ["--no-enable-tower-connector-lora", "--no-async-scheduling"]
    plain = lockstep("generate", tiny_model, "-p", "Hello", *GREEDY)
    tuned = lockstep("generate", tiny_model, "-p", "Hello", *GREEDY, *words, processes=2)
    assert tuned.stdout == plain.stdout
    assert "ignoring" not in plain.stderr
    (line,) = re.findall(r"ignoring what only tunes vLLM: (.*)", tuned.stderr)
    assert sorted(line.split(", ")) == sorted({word for word in words if word.startswith("--")})


def test_the_others_are_refused_by_name():
    for flag in treated("refused"):
        error = plan(".", *words_of(flag), status=2)
        assert error.startswith(f"error: {flag.name} ")
        assert error.endswith(f": {flag.note}\n")


@pytest.mark.parametrize(
    ("words", "ranks", "length"),
    [
        ("--tensor-parallel 2 --max_model 64", 2, 64),
        ("-O3 -O 2 -cc.pass_config.fuse=True -cc.mode 3 -ep -pp1 -dp 1 -tp 3", 3, 8192),
        ("--cudagraph-capture-sizes 1 2 4 --no-enforce-eager --log-level WARNING", 1, 8192),
        ("--hf_overrides.max_position_embeddings 96", 1, 96),
        ('--hf-overrides {"max_position_embeddings":96} --hf-overrides.a.b+=c,d', 1, 96),
        ("--structured-outputs-config.backend=xgrammar --block-size 24 --block-size 1", 1, 8192),
    ],
)
def test_spellings(tiny_model, words, ranks, length):
    result = plan(tiny_model, *words.split())
    assert (len(result["ranks"]), result["max_model_len"]) == (ranks, length)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-pcp 2", "--prefill-context-parallel-size 2 is not supported (only 1)"),
        ("--speculative_config.method eagle", 'method is "eagle"'),
        ("--max-num 3", "--max-num"),
        ("--swap-space", "--swap-space needs a value"),
        ("--enforce-eager.a 1", "no member a"),
        ("--enforce-eager=perhaps", "must be true or false"),
        ("--port 1", "--port is a flag of `lockstep serve`"),
        ("--hf-overrides [1]", "--hf-overrides is a list, but must be a JSON object"),
        ("--override-generation-config {", "--override-generation-config"),
        ("--hf-overrides" + ".a" * 33 + " 1", "32 levels"),
        ("--config a --config b", "twice"),
        ("--config absent.yaml", "absent.yaml"),
    ],
)
def test_mistakes(words, message):
    assert message in plan(".", *words.split(), status=2)


def test_a_value_stays_as_typed_and_the_model_may_come_last(tiny_model):
    text = "--enable_lora.x=1"
    expected = lockstep("generate", tiny_model, f"--prompt={text}", *GREEDY).stdout
    for words in (["-p", text, "--served-model-name", "a"], [f"-p{text}", "--"]):
        assert lockstep("generate", *GREEDY, *words, tiny_model).stdout == expected


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_gives_flags(tiny_model, config, encoding, newline):
    lines = [
        "# Café",
        f"model: {tiny_model}",
        "tensor_parallel_size: 3",
        "served-model-name: [a, b]",
        "no-enable-prefix-caching: yes",
        "enable-lora: false",
        "quantization:",
        """compilation-config: '{"mode": 3}'""",
        "hf-overrides:",
        "  max_position_embeddings: 96",
        "  tie_word_embeddings: False",
        "  hidden_act: 'silu'",
    ]
    result = plan(*config(newline.join(lines), encoding))
    assert result == plan(tiny_model, "-tp", 3, "--max-model-len", 96)


def test_the_command_line_wins(tiny_model, config):
    file = config("model: absent\ntensor-parallel-size: 3\nmax-model-len: 64\nenable-lora: true")
    result = plan("-tp", 2, "--no-enable-lora", *file, tiny_model)
    assert (len(result["ranks"]), result["max_model_len"]) == (2, 64)

    free = lockstep("generate", tiny_model, "-p", "Hello", *GREEDY).stdout
    file = config(f"prompt: Hello\nstop: [unsaid, {json.dumps(free[3:6])}]")
    assert lockstep("generate", tiny_model, *GREEDY, *file).stdout.rstrip() == free[:3].rstrip()
    assert lockstep("generate", tiny_model, *GREEDY, *file, "--stop", "unsaid").stdout == free


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dtype: auto\nblock-size: [", "flags.yaml, line 2"),
        ("hf-overrides:\n\ta: 1", "no tabs"),
        ("- dtype", "must map flags to values"),
        ("dtpye: auto", "flags.yaml sets dtpye"),
        ("config: other.yaml", "flags.yaml sets config"),
        ("dtype: [a, b]", "takes one value"),
        ("enable-tower-connector-lora: true", "--enable-tower-connector-lora is not supported"),
        ("hf-overrides: &a {b: *a}", "too large or too deep"),
        ("hf-overrides: " + "[" * 5000, "flags.yaml, line 1"),
        ("#" * (1 << 20) + "\n", "1048576 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file(config, text, message):
    assert message in plan(".", *config(text), status=2)


def test_a_rank_that_lacks_the_file_ends_the_job(tiny_model, config):
    start = [PROGRAM, "generate", tiny_model, "-p", "a", *GREEDY]
    result = unlike_ranks([*start, *config("")], [*start, "--config", "absent.yaml"])
    assert result.returncode == 2
    assert "absent.yaml" in result.stderr
