"""Encoding and decoding, against the `tokenizers` library."""

import json
import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from tests.core.text.driver import Refused
from tests.core.text.styles import ENDING, KIMI_WORDS, MARKERS, STYLES, cased_words, load, trained
from tests.core.text.texts import HAN_AND_NEIGHBOURS, random_texts


def assert_same(driver, oracle, texts):
    for index, text in enumerate(texts):
        special, skip = index % 2 == 0, index % 3 == 0
        ids = oracle.encode(text, add_special_tokens=special).ids
        assert driver("encode", text=text, special=special) == ids, ascii(text)
        assert driver("decode", ids=ids, skip=skip) == oracle.decode(ids, skip), ascii(text)


def with_part(style, **parts):
    tokenizer = Tokenizer.from_str(trained(style))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer.to_str()


@pytest.mark.parametrize("style", STYLES)
def test_each_style(driver, tmp_path, style):
    oracle = load(driver, tmp_path, trained(style))
    assert_same(driver, oracle, random_texts(2000, seed=style, specials=MARKERS))


def test_published_tokenizers(driver, published):
    driver("load", folder=published)
    oracle = Tokenizer.from_file(str(published / "tokenizer.json"))
    markers = [token.content for token in oracle.get_added_tokens_decoder().values()]
    for text in random_texts(3000, seed=1, specials=markers):
        assert driver("encode", text=text) == oracle.encode(text).ids, ascii(text)


def test_ties_in_published_tokenizers(driver, published):
    """A run of one character has many spellings, and in Unigram their scores nearly tie."""
    driver("load", folder=published)
    oracle = Tokenizer.from_file(str(published / "tokenizer.json"))
    text = " ".join(chr(code) * count for code in range(33, 127) for count in range(1, 50))
    assert driver("encode", text=text) == oracle.encode(text).ids


@pytest.mark.parametrize("missing", [None, "<0x9F>"])
def test_unigram_with_byte_fallback(driver, tmp_path, missing):
    file = json.loads(trained("t5"))
    tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    file["model"]["vocab"] += [[token, -20.0] for token in tokens if token != missing]
    file["model"]["vocab"].append(["a", -1.0])  # A repeat still takes up an id.
    file["model"]["byte_fallback"] = True
    assert_same(driver, load(driver, tmp_path, file), random_texts(500, seed=18, specials=MARKERS))


NORMALIZERS = [
    *(norm.NFC(), norm.NFD(), norm.NFKC(), norm.NFKD(), norm.Lowercase(), norm.ByteLevel()),
    norm.Sequence([norm.NFD(), norm.StripAccents()]),
    norm.Strip(),
    norm.Strip(left=False),
    norm.Replace(Regex(r" {2,}|\t$|^a"), "_"),
    norm.Replace("the", ""),
]
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
PRE_TOKENIZERS = [
    *(pre.Whitespace(), pre.WhitespaceSplit(), pre.Digits(), pre.CharDelimiterSplit("a")),
    *(pre.Punctuation(), pre.Punctuation("contiguous")),
    *(pre.Split(Regex(r"[\sa-e]"), how, invert) for how in BEHAVIORS for invert in (False, True)),
    pre.Split(Regex(r"\d*"), "isolated"),
    pre.Split(Regex(r"(?=[A-Z])|[\u4e00-\u9fa5]+|[[:punct:]]{2}"), "isolated"),
    *(pre.Metaspace(prepend_scheme=scheme) for scheme in ("always", "first", "never")),
    pre.Sequence([pre.Digits(), pre.Metaspace(prepend_scheme="first")]),
]
DECODERS = [
    None,
    decoders.Metaspace(prepend_scheme="never"),
    decoders.Sequence([decoders.Fuse(), decoders.Replace("▁▁t", "T"), decoders.Replace("aa", "")]),
    decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()]),
    decoders.Sequence([decoders.Strip("▁", left=2), decoders.Replace(Regex("a+"), "A")]),
    decoders.Sequence([decoders.Fuse(), decoders.Replace("▁", " "), decoders.Strip(" ", left=3)]),
]
PARTS = [
    *({"normalizer": part} for part in NORMALIZERS),
    *({"pre_tokenizer": part} for part in PRE_TOKENIZERS),
    *({"decoder": part} for part in DECODERS),
]


@pytest.mark.parametrize("part", PARTS, ids=ascii)
def test_each_component(driver, tmp_path, part):
    oracle = load(driver, tmp_path, with_part("gemma", **{"pre_tokenizer": None} | part))
    assert_same(driver, oracle, random_texts(200, seed=2, specials=MARKERS))


PATTERNS = {
    "gpt-oss": [cased_words(ENDING, r"\p{N}{1,3}")],
    "tekken": [cased_words("", r"\p{N}")],
    "kimi": [KIMI_WORDS],
    "deepseek": [
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ゠-ヿ]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ],
    "scripts": [r"\p{Hiragana}+|[\p{Katakana}\p{Arabic}]+|\P{Han}{3}|[\p{L}\p{Nd}&&[^\da-e]]+"],
}


@pytest.mark.parametrize("name", PATTERNS)
def test_each_pattern(driver, tmp_path, name):
    """Each word gets a mark in front, so that every cut shows in the ids."""
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in PATTERNS[name]]
    marked = pre.Sequence([*splits, pre.Metaspace(split=False)])
    oracle = load(driver, tmp_path, with_part("gemma", normalizer=None, pre_tokenizer=marked))
    assert_same(driver, oracle, [HAN_AND_NEIGHBOURS, *random_texts(400, seed=name)])


@pytest.mark.parametrize("options", [{"fuse_unk": True}, {"unk_token": None}])
def test_characters_that_the_vocabulary_lacks(driver, tmp_path, options):
    file = json.loads(trained("unknowns"))
    file["model"] |= options
    assert_same(driver, load(driver, tmp_path, file), random_texts(200, seed=3))


def test_added_white_space(driver, tmp_path):
    tokenizer = Tokenizer.from_str(trained("gemma"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n", "\t\t")])
    oracle = load(driver, tmp_path, tokenizer.to_str())
    assert_same(driver, oracle, random_texts(500, seed=4, specials=MARKERS))


def test_a_normalized_special_token_is_still_skipped(driver, tmp_path):
    """`tokenizers` 0.23 stops seeing it as special once the normaliser has put a space in front."""
    file = json.loads(trained("llama2"))
    file["added_tokens"][2]["normalized"] = True
    oracle = load(driver, tmp_path, file)
    ids = oracle.encode("dog </s>").ids
    assert driver("encode", text="dog </s>") == ids
    assert driver("decode", ids=ids) == oracle.decode(ids, False)
    assert driver("decode", ids=ids, skip=True) == "dog"


def test_old_files(driver, tmp_path):
    """Merges are strings, the model has no type, and every character outside ASCII is escaped."""
    file = json.loads(trained("mistral"))
    model = file["model"]
    merges = ["#version: 0.2", *(" ".join(pair) for pair in model.pop("merges"))]
    del model["type"], model["ignore_merges"]
    file["model"] = {"merges": merges} | model
    file["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    assert_same(driver, load(driver, tmp_path, file), random_texts(300, seed=5, specials=MARKERS))


def test_merges_in_any_order(driver, tmp_path):
    """Converted vocabularies may rank a merge before those that make its halves."""
    file = json.loads(trained("llama2"))
    random.Random(6).shuffle(file["model"]["merges"])
    assert_same(driver, load(driver, tmp_path, file), random_texts(500, seed=6))


@pytest.mark.parametrize(
    ("style", "unit"),
    [
        ("qwen", " "),
        ("qwen", "\u0301\u0323"),
        ("llama2", "a"),
        ("llama2", "thefox"),
        ("t5", "thefox"),
    ],
    ids=ascii,
)
def test_a_megabyte_in_one_word(driver, tmp_path, style, unit):
    """Anything quadratic would take hours."""
    oracle = load(driver, tmp_path, trained(style))
    text = unit * (2**20 // len(unit.encode()))
    assert driver("encode", text=text) == oracle.encode_batch_fast([text])[0].ids


@pytest.mark.parametrize(
    "bad", [b"\xff", b"\x80", b"\xe2\x82", b"\xc0\xaf", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"]
)
def test_text_must_be_utf8(driver, tmp_path, bad):
    load(driver, tmp_path, trained("gpt2"))
    with pytest.raises(Refused, match=f"not valid UTF-8: byte 2 is 0x{bad[0]:02X}"):
        driver("encode", text=list(b"ok" + bad))
