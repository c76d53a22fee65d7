"""The files around tokenizer.json, against `transformers`, and folders that are damaged."""

import json
import random
import re

import pytest

from tests.core.text.driver import Refused
from tests.core.text.styles import MARKERS, SPECIALS, auto_tokenizer, trained, write_folder
from tests.core.text.texts import random_texts


def assert_same(driver, folder, texts):
    loaded, oracle = driver("load", folder=folder), auto_tokenizer(folder)
    assert loaded["end_token"] == oracle.eos_token_id
    assert loaded["has_chat_template"] == (oracle.chat_template is not None)
    assert oracle.special_tokens_map.items() <= loaded["info"].items()
    for text in texts:
        ids = oracle.encode(text)
        assert driver("encode", text=text) == ids, ascii(text)
        assert driver("decode", ids=ids, skip=True) == oracle.decode(ids, skip_special_tokens=True)


def test_published_folders(driver, published):
    texts = random_texts(500, seed=10, specials=["<|endoftext|>", "</s>", "<mask>", "<extra_id_1>"])
    # transformers 5 swaps in its own pre-tokenizer for these two, where we follow the file, as
    # test_tokenizer.py checks. Here they get the texts on which the two must agree.
    if "SmolLM2" in str(published):
        texts = ["".join(c for c in text if not c.isnumeric()) for text in texts]
    if "flan-t5" in str(published):
        texts = [" ".join(re.findall(r"[!-;=?-~¡-§À-ɏ一-鿿]+", text)) for text in texts]
    assert_same(driver, published, texts)


def test_decoding_with_published_folders(driver, published):
    """T5's folder asks for spaces before punctuation to be cleaned up, and that must stream."""
    driver("load", folder=published)
    oracle, rng = auto_tokenizer(published), random.Random(19)
    loose = [" ", " ", ".", "?", "!", ",", "'", "n", "t", "m", "s", "ve", "re", " n't", " ' "]
    pool = [id for text in loose for id in oracle.encode(f"a{text}", add_special_tokens=False)]
    for _ in range(500):
        ids = rng.choices(pool, k=12) + rng.choices(range(len(oracle)), k=3) + [0, 1]
        rng.shuffle(ids)
        skip = rng.random() < 0.5
        expected = oracle.decode(ids, skip_special_tokens=skip)
        assert driver("decode", ids=ids, skip=skip) == expected, ids
        assert "".join(driver("stream", ids=ids, skip=skip)["pieces"]) == expected, ids


@pytest.mark.parametrize(
    ("style", "settings"),
    [
        ("llama3", {"bos_token": "<s>", "eos_token": "</s>", "clean_up_tokenization_spaces": True}),
        (
            "gpt2",
            {"tokenizer_class": "GPT2Tokenizer"}
            | dict.fromkeys(["bos_token", "eos_token", "unk_token"], "</s>"),
        ),
        ("mistral", {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}),
        ("qwen", {"eos_token": {"__type": "AddedToken", "content": "<new>", "rstrip": True}}),
        ("qwen", {"pad_token": "dog", "eos_token": "<new>", "image_token": "<image>"}),
        ("qwen", {"additional_special_tokens": ["<new>", "<image>"], "bos_token": None}),
    ],
)
def test_settings(driver, tmp_path, style, settings):
    texts = random_texts(300, seed=11, specials=[*MARKERS, "<new>", "<image>"])
    assert_same(driver, write_folder(tmp_path, trained(style), **settings), texts)


def test_added_tokens_that_only_the_settings_have(driver, tmp_path):
    file = json.loads(trained("qwen"))
    listed = {token.pop("id"): token for token in json.loads(trained("qwen"))["added_tokens"]}
    listed[2]["lstrip"] = True
    del file["added_tokens"][len(SPECIALS) :]
    write_folder(tmp_path, file, added_tokens_decoder=dict(reversed(listed.items())))
    assert_same(driver, tmp_path, random_texts(300, seed=12, specials=MARKERS))


def test_the_old_map_of_special_tokens(driver, tmp_path):
    write_folder(tmp_path, trained("llama3"), eos_token="<s>")
    roles = {"eos_token": {"content": "</s>", "normalized": False}, "pad_token": "<new>"}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(roles))
    assert_same(driver, tmp_path, random_texts(100, seed=13, specials=[*SPECIALS, "<new>"]))


@pytest.mark.parametrize(
    ("model_type", "named"),
    [("qwen3_5", "Qwen2Tokenizer"), ("qwen3_5_moe", None), ("qwen3_vl", None)],
)
def test_the_models_type_implies_a_class(driver, tmp_path, model_type, named):
    """The file has Qwen 2's pattern, and merges that only Qwen 3.5's can reach."""
    file = json.loads(trained("qwen"))
    vocabulary = file["model"]["vocab"]
    file["model"]["merges"].insert(0, ["x", "Ì"])
    vocabulary["xÌ"] = len(vocabulary)
    vocabulary["<|endoftext|>"] = vocabulary.pop("<unk>")
    file["added_tokens"] = [file["added_tokens"][0] | {"content": "<|endoftext|>"}]
    write_folder(tmp_path, file, tokenizer_class=named)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_same(driver, tmp_path, ["x\u0301", *random_texts(100, seed=20)])
    assert (vocabulary["xÌ"] in driver("encode", text="x\u0301")) == (model_type != "qwen3_vl")


def regex_split(source):
    return {"type": "Split", "pattern": {"Regex": source}, "behavior": "Isolated"}


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("normalizer", {"type": "Nmt"}, r'tokenizer\.json: normalizer\.type is "Nmt"'),
        ("pre_tokenizer", {"type": "UnicodeScripts"}, '"UnicodeScripts", which is not supported'),
        ("pre_tokenizer", regex_split("(a"), r"expression \(a is not valid"),
        ("pre_tokenizer", regex_split("[a-z&&[^b]]"), "uses && inside a character class"),
        ("post_processor", {"type": "Novel"}, '"Novel", which is not supported'),
        ("decoder", {"type": "Sequence", "decoders": [{"type": "CTC"}]}, r'decoders\[0\].*"CTC"'),
        ("decoder", {}, "decoder.type is missing; it must be a string"),
        ("model", {"type": "WordPiece", "vocab": {"a": 0}}, '"WordPiece", which is not supported'),
        ("model", {"vocab": [["a", -1.0]], "unk_id": 1}, "unk_id is beyond the vocabulary"),
        ("model", {"vocab": [["a", None]]}, "expected a score"),
        ("normalizer", {"type": "Precompiled", "precompiled_charsmap": "CAAAAAAA"}, "is cut short"),
        ("model.dropout", 0.1, "model.dropout is 0.1"),
        ("model.end_of_word_suffix", "</w>", 'end_of_word_suffix is "</w>"'),
        ("model.merges", [["a", "nowhere"]], 'the vocabulary has no "nowhere"'),
        ("model.merges", ["ab"], "expected a merge of two tokens"),
        ("model.vocab", {"a": -1}, "expected a token id"),
        ("model.vocab", {"a": 2**31}, "expected a token id"),
        ("model.vocab", [], "model.vocab must map tokens"),
        ("added_tokens", [{"content": 5}], r"added_tokens\[0\].content is 5; it must be a string"),
    ],
)
def test_what_is_not_supported_is_named(driver, tmp_path, place, value, message):
    file = json.loads(trained("gpt2"))
    parent, _, key = place.rpartition(".")
    (file[parent] if parent else file)[key] = value
    with pytest.raises(Refused, match=message):
        driver("load", folder=write_folder(tmp_path, file))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no tokenizer.json.*--skip-tokenizer-init"),
        ("", "tokenizer.json is not valid JSON: it is empty"),
        ("[]", "tokenizer.json must hold a JSON object"),
        ('{"model": {"vocab": {\n"a": 0,\n"b', "tokenizer.json is not valid JSON at line 3"),
        ('{"model": {"vocab": {\n"a": 0\n}}, "x": nul}', "is not valid JSON at line 3"),
        ("version https://git-lfs.github.com/spec/v1\n", "tokenizer.json is a Git LFS pointer"),
    ],
)
def test_damaged_files(driver, tmp_path, content, message):
    if content is not None:
        write_folder(tmp_path, content)
    with pytest.raises(Refused, match=message):
        driver("load", folder=tmp_path)


@pytest.mark.parametrize("style", ["llama2", "t5"])
def test_random_damage_loads_or_is_refused(driver, tmp_path, style):
    rng = random.Random(14)
    intact = json.dumps(json.loads(trained(style)))
    refusals = 0
    for _ in range(300):
        at = rng.randrange(rng.choice([3000, len(intact)]))
        junk = rng.choice(["", '"', "\\", "{", "]", ",", "7", "null", "\\ud800"])
        write_folder(tmp_path, intact[:at] + junk + intact[at + rng.choice([0, 1, 5, 10**6]) :])
        try:
            driver("load", folder=tmp_path)
            driver("decode", ids=driver("encode", text="the quick 🧪 <s>" * 5))
        except Refused:
            refusals += 1
    assert 0 < refusals < 300
