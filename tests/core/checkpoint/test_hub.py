"""Hub names, through the program and against a mock hub."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.checkpoints import TINY_LLAMA, llama_tensors, save_safetensors
from tests.support.file_faults import fault
from tests.support.loras import write_lora
from tests.support.mock_hub import MODEL, PAGE, MockHub, etag_of
from tests.support.program import PROGRAM, batch, lockstep, started, unlike_ranks
from tests.support.server import wait_for

WEIGHTS = "model.safetensors"
FLAGS = ["--prompt", "Hello", "--temperature", 0, "--max-tokens", 8, "--threads", 1]


@pytest.fixture(scope="module")
def files(tiny_model):
    return {path.name: path.read_bytes() for path in tiny_model.iterdir()}


@pytest.fixture(scope="module")
def answer(tiny_model):
    return lockstep("generate", tiny_model, *FLAGS).stdout


@pytest.fixture
def hub(tmp_path, files):
    hub = MockHub(tmp_path / "hub")
    hub.publish({**files, "README.md": b"unneeded", "pytorch_model.bin": b"unneeded"})
    yield hub
    hub.close()


def generate(hub, *flags, model=MODEL, status=0, processes=0, **env):
    return lockstep(
        "generate", model, *FLAGS, *flags, env=hub.env(**env), status=status, processes=processes
    )


def partial_bytes(hub):
    return sum(path.stat().st_size for path in hub.cache.glob("*/blobs/*.incomplete"))


def cached(hub, file):
    return next(hub.cache.glob(f"*/snapshots/*/{file}")).read_bytes()


def their_download(hub, *names):
    from huggingface_hub import hf_hub_download

    for name in names:
        hf_hub_download(MODEL, name, cache_dir=hub.cache, endpoint=hub.url, token=False)
    hub.seen.clear()


def wait_for_pause(hub, files):
    wait_for(lambda: hub.downloads(WEIGHTS) and partial_bytes(hub) == len(files[WEIGHTS]) // 2)


def test_fetches_only_what_is_needed_and_only_once(hub, files, answer):
    lockstep("plan", MODEL, env=hub.env())
    assert [seen.file for seen in hub.downloads()] == ["config.json"]
    assert generate(hub).stdout == answer
    assert sorted(seen.file for seen in hub.downloads()) == sorted(files)
    hub.seen.clear()
    assert generate(hub).stdout == answer
    assert [seen.method for seen in hub.seen] == ["HEAD"]


def test_huggingface_hub_reads_our_cache(hub, files):
    from huggingface_hub import hf_hub_download, scan_cache_dir

    generate(hub)
    for name, data in files.items():
        path = hf_hub_download(MODEL, name, cache_dir=hub.cache, local_files_only=True)
        with open(path, "rb") as file:
            assert file.read() == data
    scan = scan_cache_dir(hub.cache)
    assert not scan.warnings
    assert scan.size_on_disk == sum(map(len, files.values()))


def test_we_read_the_cache_of_huggingface_hub(hub, files, answer):
    their_download(hub, *files)
    assert generate(hub, HF_HUB_OFFLINE=1).stdout == answer
    assert not hub.seen
    assert generate(hub).stdout == answer
    assert not hub.downloads()


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("HF_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_where_the_cache_is(hub, tmp_path, variable, below):
    place = tmp_path / "é x"
    lockstep("plan", MODEL, env=hub.env(**{"HF_HOME": "", "XDG_CACHE_HOME": "", variable: place}))
    assert (place / below / "models--org--tiny/refs/main").read_text() == hub.refs["main"]


def their_run(script, env, folder):
    """`huggingface_hub` reads its settings as it is imported. To it, an empty one is not unset."""
    env = {name: value for name, value in (os.environ | env).items() if value}
    command = [
        sys.executable,
        "-c",
        f"from huggingface_hub import constants, hf_hub_download; {script}",
    ]
    return subprocess.check_output(command, env=env, cwd=folder, text=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"HF_HOME": "$HOME/hf"},
        {"HF_HOME": "~"},
        {"HF_HOME": "", "XDG_CACHE_HOME": "${HOME}x/$PART$PART-$NOT_SET/${NOT_SET}/$/${PART"},
        {"HF_HUB_CACHE": "~/$NESTED", "HF_TOKEN_PATH": "$HOME/${PART}.txt"},
        {"HUGGINGFACE_HUB_CACHE": "~nobody-at-all/$PART"},
    ],
    ids=str,
)
def test_paths_are_expanded_as_huggingface_hub_does(hub, tmp_path, monkeypatch, settings):
    env = hub.env(HOME=tmp_path / "home", PART="é", NESTED="$PART", **settings)
    script = "print(constants.HF_HUB_CACHE, constants.HF_TOKEN_PATH)"
    cache, token = (tmp_path / path for path in their_run(script, env, tmp_path).split())
    hub.token = "hf_made_up"
    token.parent.mkdir(parents=True, exist_ok=True)
    token.write_text(hub.token)
    monkeypatch.chdir(tmp_path)
    lockstep("plan", MODEL, env=env)
    assert (cache / "models--org--tiny/refs/main").read_text() == hub.refs["main"]


def test_shards(hub, files, answer, tmp_path):
    tensors = llama_tensors(TINY_LLAMA)
    places = {name: f"part {i % 2}.safetensors" for i, name in enumerate(tensors)}
    sharded = {name: data for name, data in files.items() if name != WEIGHTS}
    for shard in set(places.values()):
        part = {name: values for name, values in tensors.items() if places[name] == shard}
        save_safetensors(tmp_path / shard, part, "bfloat16")
        sharded[shard] = (tmp_path / shard).read_bytes()
    hub.publish({**sharded, f"{WEIGHTS}.index.json": json.dumps({"weight_map": places}).encode()})
    assert generate(hub).stdout == answer

    for ref, name in {"up": "../../escaped", "absolute": str(tmp_path / "escaped")}.items():
        index = json.dumps({"weight_map": {"a": name}}).encode()
        hub.publish({**sharded, f"{WEIGHTS}.index.json": index, name: b"x"}, ref)
        assert "not a file inside" in generate(hub, "--revision", ref, status=2).stderr
    assert not list(tmp_path.rglob("escaped"))


def test_revisions_and_updates(hub, files):
    def context(*flags):
        plan = lockstep("plan", MODEL, "--json", *flags, env=hub.env())
        return json.loads(plan.stdout)["max_model_len"]

    def publish(length, ref):
        config = json.dumps({**TINY_LLAMA, "max_position_embeddings": length}).encode()
        return hub.publish({**files, "config.json": config}, ref)

    first = hub.refs["main"]
    assert context() == 8192
    publish(256, "refs/pr/1")
    publish(512, "main")
    assert (context("--revision", "refs/pr/1"), context()) == (256, 512)
    hub.seen.clear()
    assert context("--revision", first) == 8192
    assert not hub.seen
    assert "no revision v9" in generate(hub, "--revision", "v9", status=2).stderr
    assert "--revision ../x" in generate(hub, "--revision", "../x", status=2).stderr


def test_a_renamed_model_and_a_mirror_with_its_own_etags(hub):
    hub.etag = 'W/"5f3-abc"'
    lockstep("plan", "org/old-name", env=hub.env())
    hub.etag = '"../../escaped"'
    assert "ETag" in lockstep("plan", MODEL, env=hub.env(), status=1).stderr


@pytest.mark.parametrize("saved", [False, True])
def test_the_token_goes_to_the_hub_alone(hub, answer, saved):
    hub.token = "hf_made_up"
    assert "HF_TOKEN" in generate(hub, status=2).stderr
    if saved:
        (hub.cache.parent / "token").write_text(hub.token + "\n")
    assert generate(hub, HF_TOKEN="" if saved else hub.token).stdout == answer
    assert {seen.authorization for seen in hub.seen if seen.server == "storage"} == {None}


@pytest.mark.parametrize(
    ("disable", "variable", "sent"),
    [("1", "", None), ("True", "hf_set", None), ("0", "", "Bearer hf_saved")],
)
def test_the_token_is_withheld_when_huggingface_hub_withholds_it(
    hub, tmp_path, disable, variable, sent
):
    (tmp_path / "token").write_text("hf_saved")
    env = hub.env(HF_HUB_DISABLE_IMPLICIT_TOKEN=disable, HF_TOKEN=variable)
    their_run(f"hf_hub_download('{MODEL}', 'README.md')", env, tmp_path)
    assert {seen.authorization for seen in hub.seen if seen.file == "README.md"} == {sent}
    hub.seen.clear()
    lockstep("plan", MODEL, env=env)
    assert {seen.authorization for seen in hub.seen} == {sent}
    hub.token = "hf_other"
    refusal = generate(hub, status=2, HF_HUB_DISABLE_IMPLICIT_TOKEN=disable).stderr
    assert ("unset HF_HUB_DISABLE_IMPLICIT_TOKEN" in refusal) == (sent is None)


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_certificates_are_checked_against_the_named_bundle(hub, tmp_path, variable):
    pem = tmp_path / "both.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=hub -keyout - -out -"
    request += " -addext subjectAltName=IP:127.0.0.1"
    pem.write_bytes(subprocess.run(request.split(), check=True, capture_output=True).stdout)
    env = hub.env(HF_ENDPOINT=hub.listen("hub", pem))
    env.update(REQUESTS_CA_BUNDLE="", CURL_CA_BUNDLE="", SSL_CERT_FILE="")
    assert "certificate" in lockstep("plan", MODEL, env=env, status=1).stderr
    lockstep("plan", MODEL, env={**env, variable: str(pem)})


@pytest.mark.parametrize("ranges", [True, False])
def test_retries_and_resumes(hub, files, answer, ranges):
    hub.statuses, hub.faults, hub.ranges = [429, 503], ["drop"], ranges
    assert generate(hub).stdout == answer
    assert [seen.start for seen in hub.downloads(WEIGHTS)] == [0, len(files[WEIGHTS]) // 2]


@pytest.mark.parametrize(
    "faults",
    [
        *([other] for other in ("page", PAGE, b"Access denied")),
        *(["drop", other] for other in ("page", PAGE, b"Access denied", "early", "late")),
        [429, 503],
    ],
    ids=str,
)
def test_a_wrong_reply_never_enters_a_file_that_has_no_checksum(hub, files, answer, faults):
    hub.large_etag, hub.faults = '"a-mirrors-own"', list(faults)
    assert generate(hub).stdout == answer
    assert cached(hub, WEIGHTS) == files[WEIGHTS]


@pytest.mark.parametrize("names_commit", [False, True])
def test_a_proxys_page_is_never_cached(hub, answer, names_commit):
    """The model has no such file, and any text is a template, so nothing else would notice."""
    hub.replaced = {"chat_template.jinja": PAGE}
    hub.replaced_headers = {"X-Repo-Commit": hub.refs["main"]} if names_commit else {}
    stderr = generate(hub, status=1).stderr
    assert "chat_template.jinja" in stderr
    assert "proxy" in stderr
    assert not any(path.read_bytes() == PAGE for path in hub.cache.glob("*/blobs/*"))
    hub.replaced = {}
    assert generate(hub).stdout == answer
    assert generate(hub, HF_HUB_OFFLINE=1).stdout == answer


def test_files_to_which_a_mirror_gives_the_same_etag(hub, files, answer):
    hub.etag = hub.large_etag = '"5f3-abc"'
    assert generate(hub).stdout == answer
    assert {name: cached(hub, name) for name in files} == files


@pytest.fixture
def half_fetched(hub, files):
    """Another program has fetched every file that is required, but not yet the template."""
    commit = hub.publish({**files, "chat_template.jinja": b"ours"})
    their_download(hub, *files)
    return commit


def test_a_commit_that_another_program_half_fetched_is_completed(hub, half_fetched):
    generate(hub, "--revision", half_fetched)
    assert cached(hub, "chat_template.jinja") == b"ours"
    hub.seen.clear()
    generate(hub, "--revision", half_fetched)
    assert not hub.seen


def test_a_snapshot_that_is_known_to_lack_a_file_is_refused(hub, half_fetched, answer):
    hub.etag = "0" * 40
    assert "chat_template.jinja arrived corrupt" in generate(hub, status=1).stderr
    refusal = generate(hub, status=2, HF_HUB_OFFLINE=1).stderr
    assert "no chat_template.jinja" in refusal
    assert generate(hub, model=refusal.split("give the folder ")[1].strip()).stdout == answer


def test_the_listing_of_huggingface_hub_shows_what_is_missing(hub, half_fetched):
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    listing = {
        name: TreeCacheEntry(len(data), etag_of(name, data))
        for name, data in hub.commits[half_fetched].items()
    }
    write_tree_cache(str(hub.cache / "models--org--tiny"), half_fetched, listing)
    assert "no chat_template.jinja" in generate(hub, status=2, HF_HUB_OFFLINE=1).stderr
    generate(hub)
    assert {seen.file for seen in hub.seen} == {"config.json", "chat_template.jinja"}


def test_an_update_of_a_part_leaves_the_whole_model_in_use(hub, files, answer):
    generate(hub)
    newer = hub.publish(files)
    lockstep("plan", MODEL, env=hub.env())
    assert generate(hub, HF_HUB_OFFLINE=1).stdout == answer
    generate(hub)
    assert (hub.cache / "models--org--tiny/refs/main").read_text() == newer


def test_new_weights_take_over_even_if_no_tokenizer_was_asked_for(hub, files, answer):
    generate(hub)
    newer = hub.publish(files)
    batch(MODEL, [{"prompt": [5], "max_tokens": 1}], "--skip-tokenizer-init", env=hub.env())
    assert (hub.cache / "models--org--tiny/refs/main").read_text() == newer
    assert generate(hub, HF_HUB_OFFLINE=1).stdout == answer


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_is_not_tried_again_or_remembered(hub, answer, status):
    hub.statuses = [status]
    assert f"HTTP status {status} for config.json" in generate(hub, status=2).stderr
    assert len(hub.seen) == 1
    hub.faults = ["drop", status]
    assert f"HTTP status {status}; run again" in generate(hub, status=1).stderr
    generate(hub, status=2, HF_HUB_OFFLINE=1)
    assert generate(hub).stdout == answer
    assert hub.downloads(WEIGHTS)[-1].start > 0


@pytest.mark.parametrize("header", [{"Retry-After": 1}, {"RateLimit": '"resolvers";r=0;t=1'}])
def test_a_rate_limit_is_waited_out(hub, header):
    hub.statuses, hub.status_headers = [429], header
    assert "429; trying again in 1 s" in lockstep("plan", MODEL, env=hub.env()).stderr


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (401, {"X-Error-Code": "GatedRepo"}),
        (403, {}),
        (404, {"X-Error-Code": "RevisionNotFound"}),
        (429, {}),
        (429, {"RateLimit": '"resolvers";r=2999;t=50'}),
        (429, {"RateLimit": '"resolvers";r=0;t=280'}),
        (429, {"Retry-After": 3600}),
        (503, {"Retry-After": 3600}),
    ],
    ids=str,
)
def test_a_refusal_gives_the_hubs_reason_at_once(hub, status, headers):
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    hub.statuses = [status] * 2
    hub.status_headers = {"X-Error-Message": "Your {monthly} allowance is spent.", **headers}
    with pytest.raises(HfHubHTTPError) as theirs:
        get_hf_file_metadata(hf_hub_url(MODEL, "config.json", endpoint=hub.url), token=False)
    hub.seen.clear()
    assert theirs.value.server_message in generate(hub, status=2 if status < 429 else 1).stderr
    assert len(hub.seen) == 1


def test_a_refusal_in_the_middle_of_a_download_gives_the_reason_too(hub):
    hub.faults, hub.status_headers = ["drop", 429], {"X-Error-Message": "Spent\x1b[2J"}
    assert '"Spent?[2J"' in generate(hub, status=1).stderr
    assert len(hub.downloads(WEIGHTS)) == 2


def test_a_rate_limit_that_lasts(hub):
    hub.statuses = [429] * 100
    assert "too many requests" in generate(hub, status=1).stderr
    assert len(hub.seen) == 6


def test_the_token_does_not_follow_a_redirect_to_another_host(hub, answer):
    hub.moved_to = hub.listen("other", host="127.0.0.2", port=int(hub.url.rpartition(":")[2]))
    assert generate(hub, HF_TOKEN="hf_made_up").stdout == answer
    sent = {(seen.server, seen.authorization) for seen in hub.seen}
    assert sent == {("hub", "Bearer hf_made_up"), ("other", None)}


def test_redirects_that_lead_nowhere(hub, tmp_path):
    hub.moved_to = hub.url
    assert "too many redirects" in generate(hub, status=1).stderr
    hub.moved_to = tmp_path.as_uri()
    assert "other than HTTP" in generate(hub, status=1).stderr


@pytest.mark.parametrize(("kind", "status"), [("kill", -signal.SIGKILL), ("full", 1)])
def test_a_fault_at_each_change_to_the_cache(hub, files, tmp_path, kind, status):
    for at in itertools.count(1):
        env = hub.env(HF_HUB_CACHE=tmp_path / str(at))
        run = lockstep("plan", MODEL, env=env | fault(kind, tmp_path, at), status=None)
        if run.returncode == 0:
            break
        assert run.returncode == status
        assert kind == "kill" or "No space left on device" in run.stderr
        lockstep("plan", MODEL, env=env)
        [config] = tmp_path.glob(f"{at}/*/snapshots/*/config.json")
        assert config.read_bytes() == files["config.json"]
    assert at > 5


def test_jobs_that_start_together(hub, files, answer):
    with contextlib.ExitStack() as stack:
        start = [started("generate", MODEL, *FLAGS, env=hub.env()) for _ in range(4)]
        for job in list(map(stack.enter_context, start)):
            assert job.communicate()[0] == answer
    assert {path.read_bytes() for path in hub.cache.glob("*/blobs/*")} == set(files.values())


def test_the_template_for_tools_is_fetched(hub, files):
    name = "additional_chat_templates/tool_use.jinja"
    hub.publish({**files, name: b"tools"})
    generate(hub)
    assert cached(hub, name) == b"tools"


def test_a_corrupt_download_never_enters_the_cache(hub, answer):
    hub.faults = ["corrupt"] * 3
    assert f"{WEIGHTS} arrived corrupt" in generate(hub, status=1).stderr
    assert "no whole copy" in generate(hub, status=2, HF_HUB_OFFLINE=1).stderr
    assert generate(hub).stdout == answer
    assert len(hub.downloads(WEIGHTS)) == 4


def test_a_killed_download_resumes(hub, files, answer):
    hub.faults = ["pause"]
    with started("generate", MODEL, *FLAGS, env=hub.env()) as process:
        wait_for_pause(hub, files)
        process.kill()
    generate(hub, status=2, HF_HUB_OFFLINE=1)
    assert generate(hub).stdout == answer
    assert [seen.start for seen in hub.downloads(WEIGHTS)] == [0, len(files[WEIGHTS]) // 2]
    assert partial_bytes(hub) == 0


def test_a_second_job_shares_a_download(hub, files, answer):
    hub.faults = ["pause"]
    with started("generate", MODEL, *FLAGS, env=hub.env()) as first:
        wait_for_pause(hub, files)
        hub.seen.clear()
        with started("generate", MODEL, *FLAGS, env=hub.env()) as second:
            wait_for(lambda: any(seen.file == WEIGHTS for seen in hub.seen))
            hub.go_on.set()
            assert first.communicate()[0] == second.communicate()[0] == answer
    assert all(seen.start > 0 for seen in hub.downloads(WEIGHTS))
    assert partial_bytes(hub) == 0


def test_a_blob_that_another_program_finishes_first_is_not_replaced(hub, files, answer):
    """Over NFS, a job on another host would lose the file that it has mapped."""
    hub.faults = ["pause"]
    with started("generate", MODEL, *FLAGS, env=hub.env()) as slow:
        wait_for_pause(hub, files)
        their_download(hub, WEIGHTS)
        with next(hub.cache.glob(f"*/snapshots/*/{WEIGHTS}")).open("rb") as in_use:
            hub.go_on.set()
            assert slow.communicate()[0] == answer
            assert os.fstat(in_use.fileno()).st_nlink > 0
    assert not list(hub.cache.glob("*/blobs/*.incomplete"))


def test_dead_jobs_partial_files_are_cleared_and_other_programs_are_left(hub, files, answer):
    data = files[WEIGHTS]
    blob = hub.cache / "models--org--tiny/blobs" / etag_of(WEIGHTS, data)
    blob.parent.mkdir(parents=True)
    sizes = {"lockstep.a@1.0": 100, "lockstep.b@1.0": 300, "lockstep": 200, "0badf00d": 400}
    for owner, size in sizes.items():
        partial = blob.with_suffix(f".{owner}.incomplete")
        partial.write_bytes(data[:size])
        os.utime(partial, (0, 0))
    assert generate(hub).stdout == answer
    assert [seen.start for seen in hub.downloads(WEIGHTS)] == [300]
    assert partial_bytes(hub) == sizes["0badf00d"]


def test_a_stalled_download_is_taken_over(hub, files, answer):
    hub.faults = ["pause"]
    with started("generate", MODEL, *FLAGS, env=hub.env()) as stalled:
        wait_for_pause(hub, files)
        os.utime(next(hub.cache.glob("*/blobs/*.incomplete")), (0, 0))
        assert generate(hub).stdout == answer
        hub.go_on.set()
        assert stalled.communicate()[0] == answer
    assert [seen.start for seen in hub.downloads(WEIGHTS)] == [0, len(files[WEIGHTS]) // 2]


@pytest.mark.parametrize("processes", [0, 3])
def test_ranks_download_together(hub, answer, processes):
    assert generate(hub, "-tp", 3, processes=processes).stdout == answer


def test_a_host_with_part_of_the_model_at_the_same_path_fetches_the_rest(hub, answer, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    lockstep("plan", MODEL, env=hub.env(HF_HOME=second))
    rank = [PROGRAM, "generate", MODEL, *FLAGS]
    ranks = (["-wdir", folder, *rank] for folder in (first, second))
    result = unlike_ranks(*ranks, env=hub.env(HF_HOME="/proc/self/cwd"))
    assert (result.returncode, result.stdout) == (0, answer)
    assert list(second.glob(f"hub/*/snapshots/*/{WEIGHTS}"))


def test_a_complete_cache_needs_no_hub(hub, answer):
    generate(hub)
    hub.statuses = [503]
    assert generate(hub).stdout == answer
    hub.silent = True
    result = generate(hub, HF_HUB_ETAG_TIMEOUT="")
    assert result.stdout == answer
    assert "using the cached" in result.stderr


def test_a_failed_update_leaves_the_old_model_in_use(hub, files, answer):
    generate(hub)
    hub.publish({**files, WEIGHTS: files[WEIGHTS][:-2] + b"\0\0"})
    hub.faults = ["corrupt"] * 2
    assert "using the cached" in generate(hub).stderr
    assert generate(hub, HF_HUB_OFFLINE=1).stdout == answer


@pytest.mark.parametrize(
    ("missing", "words"),
    [
        (WEIGHTS, "python -c"),
        ("tokenizer.json", "--skip-tokenizer-init"),
        ("config.json", "has no"),
    ],
)
def test_a_model_that_lacks_a_file(hub, missing, words):
    del hub.commits[hub.refs["main"]][missing]
    assert words in generate(hub, status=2).stderr
    assert not hub.downloads("pytorch_model.bin")


@pytest.mark.parametrize(
    ("change", "words", "processes"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM", 0),
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM", 2),
        ({"quantization_config": {"quant_method": "unheard-of"}}, "unheard-of", 0),
    ],
)
def test_a_model_that_cannot_run_is_refused_after_its_config(hub, files, change, words, processes):
    hub.publish({**files, "config.json": json.dumps(TINY_LLAMA | change).encode()})
    for _ in ("fetched", "cached"):
        assert words in generate(hub, status=2, processes=processes).stderr
    assert {seen.file for seen in hub.seen} <= {
        "config.json",
        "generation_config.json",
        "hf_quant_config.json",
    }


def test_the_settings_of_modelopt_come_with_the_config(hub, files):
    hub.publish({**files, "hf_quant_config.json": b'{"quantization": {"quant_algo": "FP8"}}'})
    assert "modelopt fp8" in lockstep("plan", MODEL, env=hub.env()).stdout
    assert "already quantised" in generate(hub, "--quantization", "awq", status=2).stderr
    assert not hub.downloads(WEIGHTS)


def test_a_mistyped_folder(hub, tiny_model):
    for path in (f"{tiny_model}x", "./nowhere", "a/b/c", "nowhere/"):
        assert f"model folder {path}: No such" in generate(hub, model=path, status=2).stderr
    assert "give the folder" in generate(hub, model=tiny_model / WEIGHTS, status=2).stderr
    assert not hub.seen
    assert "no folder models/tiny" in generate(hub, model="models/tiny", status=2).stderr
    assert not hub.cache.exists()


def test_an_adapter_is_fetched_by_name(hub, tiny_model, tmp_path, answer):
    folder = write_lora(tmp_path / "adapter", tiny_model)
    hub.publish({path.name: path.read_bytes() for path in folder.iterdir()} | {"README.md": b"no"})
    expected = generate(hub, "--lora-modules", f"a={folder}", model=tiny_model).stdout
    assert expected != answer
    for env in ({}, {"HF_HUB_OFFLINE": "1"}):
        fetched = generate(hub, "--lora-modules", f"a={MODEL}", model=tiny_model, **env)
        assert fetched.stdout == expected
    assert {seen.file for seen in hub.seen} == {path.name for path in folder.iterdir()}
