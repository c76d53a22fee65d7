"""Adapters come and go under running requests, step by step."""

import pytest

from tests.support.c_api import NULL, CError, call, linked, new, owned, text, tokens_of
from tests.support.checkpoints import write_llama
from tests.support.loras import write_lora

PROMPT = list(range(5, 25))


@pytest.fixture(scope="module")
def versions(tiny_model, tmp_path_factory):
    return [write_lora(tmp_path_factory.mktemp("lora"), tiny_model, seed) for seed in range(2)]


def request(**lora):
    sampling = new("sampling", max_tokens=12, logprobs=True, ignore_eos=True)
    return new("request", tokens=PROMPT, sampling=sampling, lora=new("lora", **lora))


def scored(outputs):
    return [
        (token, output.logprobs[index].chosen.logprob)
        for output in linked(outputs)
        for index, token in enumerate(tokens_of(output))
    ]


def generate(engine, given):
    return scored(owned("engine_generate", engine, given))


def submit(engine, given):
    return call("engine_submit", engine, given, 1)


def taken(engine, request_id):
    return scored(owned("engine_poll", engine, request_id, 0))


def step(engine, count):
    for _ in range(count):
        call("engine_step", engine)


def listed(engine):
    return {text(each.name): each for each in linked(owned("engine_loras", engine))}


@pytest.fixture
def expected(load, versions):
    modules = [new("lora", name=f"v{index}", path=path) for index, path in enumerate(versions)]
    engine = load(lora_modules=modules)
    answers = [generate(engine, request(name=name)) for name in listed(engine)]
    assert answers[0] != answers[1]
    return answers


@pytest.mark.parametrize(("width", "stages"), [(1, 1), (2, 2)])
def test_running_requests_keep_their_version(load, versions, expected, width, stages):
    ranks = {"tensor_parallel_size": width, "pipeline_parallel_size": stages}
    engine = load(enable_lora=True, max_loras=2, host_steps=True, **ranks)
    call("engine_load_lora", engine, new("lora", name="a", path=versions[0]))
    old = submit(engine, request(name="a"))
    step(engine, 2)
    call("engine_load_lora", engine, new("lora", name="a", path=versions[1], load_inplace=True))
    replaced = submit(engine, request(name="a"))
    step(engine, 2)
    queued = submit(engine, request(name="a"))
    call("engine_unload_lora", engine, "a")
    assert listed(engine) == {}
    with pytest.raises(CError, match="no adapter named a"):
        submit(engine, request(name="a"))
    call("engine_load_lora", engine, new("lora", name="b", path=versions[0]))
    third = submit(engine, request(name="b"))
    call("engine_drain", engine)
    answers = [taken(engine, each) for each in (old, replaced, queued, third)]
    assert answers == [expected[0], expected[1], expected[1], expected[0]]


def test_a_new_version_at_the_same_path_shares_no_prefix(load, tiny_model, tmp_path, expected):
    engine = load(enable_lora=True)
    answers, cached = [], []
    for seed in (0, 0, 1):
        path = write_lora(tmp_path, tiny_model, seed)
        output = owned("engine_generate", engine, request(name="a", path=path, load_inplace=True))
        answers.append(scored(output))
        cached.append(output.cached_tokens)
    assert answers == [expected[0], expected[0], expected[1]]
    assert cached == [0, 16, 0]


def test_a_request_moves_with_its_version(load, versions, expected):
    first = load(enable_lora=True, host_steps=True)
    moving = submit(first, request(name="a", path=versions[0]))
    step(first, 2)
    start = taken(first, moving)
    rest = owned("engine_extract", first, moving)
    assert 0 < len(start) < 12
    second = load(lora_modules=[new("lora", name="a", path=versions[1])], tensor_parallel_size=2)
    assert start + generate(second, rest) == expected[0]
    assert generate(second, request(name="a")) == expected[1]

    fingerprint = text(rest.lora.fingerprint)
    assert fingerprint == text(listed(first)["a"].fingerprint)
    with pytest.raises(CError, match="restore that version"):
        submit(second, request(name="b", path=versions[1], fingerprint=fingerprint))


def test_a_refusal_changes_nothing(load, tiny_model, tmp_path, versions, expected):
    engine = load(lora_modules=[new("lora", name="a", path=versions[0])], tensor_parallel_size=2)
    dora = write_lora(tmp_path, tiny_model, use_dora=True)
    for field, function, *arguments in [
        ("lora_name", "load_lora", engine, new("lora", name="a", path=versions[1])),
        ("lora_path", "load_lora", engine, new("lora", name="a", path=dora, load_inplace=True)),
        ("lora_path", "load_lora", engine, new("lora", name="b")),
        ("lora_name", "unload_lora", engine, "b"),
        ("enable_lora", "load_lora", load(), new("lora", name="a", path=versions[0])),
        ("enable_lora", "generate", load(), request(name="a")),
    ]:
        with pytest.raises(CError) as error:
            call(f"engine_{function}", *arguments)
        assert error.value.field == field
    assert [(name, each.rank) for name, each in listed(engine).items()] == [("a", 8)]
    assert generate(engine, request(name="a")) == expected[0]
    with pytest.raises(CError, match="a Runner applies no LoRA"):
        load("runner", enable_lora=True)
    assert owned("engine_loras", load()) == NULL


def test_a_callback_may_use_an_adapter_but_not_load_one(load, versions):
    engine = load(enable_lora=True, host_steps=True)
    results = []

    def on_output(output, _user):
        for lora in [{"name": "a"}, {"name": "b", "path": versions[1]}] if output.last else []:
            try:
                results.append(submit(engine, request(**lora)) > 0)
            except CError as error:
                results.append("a callback cannot" in str(error))

    given = request(name="a", path=versions[0])
    submit(
        engine,
        new(
            "request", tokens=PROMPT, sampling=given.sampling, lora=given.lora, on_output=on_output
        ),
    )
    while call("engine_step", engine):
        pass
    assert results == [True, True]
    assert list(listed(engine)) == ["a"]


def test_they_outlast_a_sleep_and_new_weights(load, versions, expected, tmp_path):
    other = write_llama(tmp_path, seed=1)
    modules = [new("lora", name="a", path=versions[0])]
    engine = load(lora_modules=modules, tensor_parallel_size=2)
    assert generate(engine, request(name="a")) == expected[0]
    call("engine_sleep", engine, 1, 0)
    call("engine_load_lora", engine, new("lora", name="b", path=versions[1]))
    call("engine_wake_up", engine, None, 0)
    assert [generate(engine, request(name=name)) for name in "ab"] == expected
    call("engine_update_weights_from_disk", engine, other)
    fresh = generate(load(model=other, lora_modules=modules), request(name="a"))
    assert generate(engine, request(name="a")) == fresh != expected[0]
