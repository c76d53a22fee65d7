"""A checkpoint's own draft head. A broken one would change no answer, so these look at drafts."""

import json
import os
import subprocess
from functools import cache

import numpy as np
import pytest

from tests.runtime.test_draft_models import ADMIN, as_admin, drafted_and_accepted
from tests.runtime.test_families import PROMPT, choices, request
from tests.support import mtp
from tests.support.checkpoints import save_safetensors
from tests.support.cuda import emulated, needs_emulator
from tests.support.families import write_family
from tests.support.program import BUILD, lockstep
from tests.support.server import Server

MTP = {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}
WITH_HEAD = ("--speculative-config", json.dumps(MTP))
# At this temperature the shared noise decides, so even a random head's drafts are often accepted.
HOT = {"temperature": 8, "max_tokens": 7}
WAVES = [
    [{"prompt": PROMPT[:48], "temperature": 0, "max_tokens": 0}],
    # A prefix hit, and a fork.
    [{"prompt": PROMPT[:44], **HOT, "n": 2}],
    # Together they outgrow the pool.
    [{"prompt": PROMPT[first : first + 8], **HOT, "max_tokens": 26} for first in (50, 60, 70)],
    [{"prompt": PROMPT[80:], "temperature": 0, "max_tokens": 5}],
]


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    return cache(lambda family: mtp.WithHead(tmp_path_factory.mktemp(family), family))


def drive(model, waves=WAVES, env=None, **options):
    options = {"model": str(model), "speculative_config": MTP, "num_blocks": 5} | options
    done = subprocess.run(
        [BUILD / "tests" / "draft_driver"],
        input=json.dumps({"options": options, "waves": waves}),
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def errors(head, report):
    assert {len(draft["earlier_drafts"]) for draft in report["drafts"]} == {0, 1}
    return [
        np.abs(head.logprobs(draft["tokens"], draft["earlier_drafts"]) - draft["logprobs"]).max()
        for draft in report["drafts"]
    ]


@pytest.mark.parametrize("family", mtp.DEEPSEEK_LIKE + mtp.QWEN_LIKE)
def test_its_logits_are_the_references(with_head, family):
    head = with_head(family)
    # A recurrent state takes blocks too, and Qwen's tiny models have one attention, for one stage.
    recurrent = family in mtp.QWEN_LIKE
    for ranks in ({}, {"tp": 3} if recurrent else {"tp": 3, "pp": 2}):
        report = drive(head.folder, num_blocks=40 if recurrent else 5, **ranks)
        assert max(errors(head, report)) < 1e-3
        assert report["accepted"] > 0
        assert report["prefix_hits"] > 0
        assert recurrent or report["preemptions"] > 0


@needs_emulator
@pytest.mark.parametrize(("family", "ranks"), [("deepseek_v3", 2), ("qwen3_5", 1)])
def test_its_logits_under_the_cuda_emulator(with_head, family, ranks):
    head = with_head(family)
    waves = [[{"prompt": PROMPT[:length], **HOT, "max_tokens": 5} for length in (6, 20)]]
    options = {"device": "cuda", "dtype": "bfloat16", "tp": ranks, "num_blocks": 40}
    report = drive(head.folder, waves, emulated(), **options)
    assert max(errors(head, report)) < 0.25  # bfloat16 keeps 8 bits.


@pytest.mark.parametrize(
    ("family", "flags"), [("deepseek_v32", ("-pp", 2)), ("qwen3_next", ("--quantization", "int8"))]
)
def test_it_changes_no_bit(with_head, family, flags):
    model = with_head(family).folder
    bodies = [request(family, PROMPT[:length], temperature=2, max_tokens=20) for length in (1, 50)]
    bodies.append(request(family, n=2, echo=False, max_tokens=20, presence_penalty=1))
    expected = choices(model, bodies, *flags, "--speculative-config", '{"method": "none"}')
    crowded = ("-tp", 2, "--num-blocks", 11, "--max-num-batched-tokens", 13)
    assert choices(model, bodies, *flags, *crowded, *WITH_HEAD) == expected


def test_it_changes_no_fingerprint_and_plan_counts_it(with_head):
    from safetensors.torch import load_file

    model = with_head("glm4_moe").folder
    plain, drafting = (
        json.loads(lockstep("plan", model, "--json", "--dtype", "float32", *flags).stdout)["ranks"][
            0
        ]
        for flags in ((), WITH_HEAD)
    )
    stored = load_file(model / "model.safetensors")
    size = 4 * sum(each.numel() for name, each in stored.items() if ".layers.2." in name)
    assert drafting["weight_bytes"] - plain["weight_bytes"] == pytest.approx(size, rel=0.01)
    assert 2 * drafting["cache_bytes_per_token"] == 3 * plain["cache_bytes_per_token"]

    plain, drafting = (drive(model, [], speculative_config=c) for c in ({"method": "none"}, MTP))
    assert plain["fingerprint"] == drafting["fingerprint"]


MODULUS = 5
FIRST_DIGIT = 3


def sums(rng, count, length):
    """Each digit is the sum of the two before it."""
    digits = rng.integers(0, MODULUS, (count, length))
    for index in range(2, length):
        digits[:, index] = (digits[:, index - 1] + digits[:, index - 2]) % MODULUS
    return digits + FIRST_DIGIT


def train_with_head(folder):
    """Gives the weights of a model and a head that have learnt `sums` together."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    config = AutoConfig.from_pretrained(folder, initializer_range=0.1)
    main, other = (AutoModelForCausalLM.from_config(config) for _ in range(2))
    width = config.hidden_size
    start = (torch.ones(width), torch.ones(width), 0.1 * torch.randn(width, 2 * width))
    joining = mtp.Joining(*map(torch.nn.Parameter, start))
    optimiser = torch.optim.Adam([*main.parameters(), *other.model.parameters(), *joining], 5e-3)
    for _ in range(200):
        tokens = torch.tensor(sums(rng, 16, 16))
        hidden = main.model(tokens[:, :-1], use_cache=False).last_hidden_state
        embeddings = main.model.embed_tokens(tokens[:, 1:-1])
        states = mtp.head_states(other.model, joining, embeddings, hidden[:, :-1])
        loss = sum(
            torch.nn.functional.cross_entropy(main.lm_head(rows).transpose(1, 2), tokens[:, 2:])
            for rows in (hidden[:, 1:], states)
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return main.state_dict(), other.state_dict(), mtp.Joining(*(each.detach() for each in joining))


def test_the_drafts_of_a_trained_head_are_accepted(tmp_path):
    sizes = {"hidden_size": 48, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 1}
    trained, spoilt = (write_family(tmp_path / n, "glm4_moe", **sizes, vocab_size=16) for n in "ab")
    main, layer, joining = train_with_head(trained)
    swapped = joining._replace(projection=joining.projection.roll(48, 1))
    for folder, weights in ((trained, joining), (spoilt, swapped)):
        head = mtp.published("glm4_moe", 1, layer, weights)
        save_safetensors(folder / "model.safetensors", main | head)

    def acceptance():
        before = drafted_and_accepted(server)
        prompts = sums(np.random.default_rng(1), 20, 3).tolist()
        server.complete(prompt=prompts, max_tokens=12, temperature=0, ignore_eos=True)
        drafted, accepted = np.subtract(drafted_and_accepted(server), before)
        return accepted / drafted

    flags = ("--speculative-config", '{"method": "deepseek_mtp", "adaptive": false}', *ADMIN)
    with Server(
        trained, *flags, "--skip-tokenizer-init", "--num-blocks", 32, processes=0
    ) as server:
        assert acceptance() > 0.95
        # An update reaches the head, and the task needs each half of its input in its place.
        as_admin(server, "/update_weights_from_disk", model_path=str(spoilt))
        assert acceptance() < 0.6


def test_a_model_without_one_is_refused(tmp_path, tiny_model):
    def complaint(model):
        return lockstep("generate", model, "--prompt", "Hello", *WITH_HEAD, status=2).stderr

    assert "draft heads only of deepseek_v3" in complaint(tiny_model)
    assert "it lacks model.layers.2.eh_proj" in complaint(write_family(tmp_path, "glm4_moe"))
