"""Kimi's `tiktoken.model`, against the `tiktoken` package."""

import random
import re

import pytest

from tests.core.text.driver import Refused
from tests.core.text.kimi import COUNT, MARKERS, NAMED, encoding, lines, write_kimi
from tests.core.text.texts import HAN_AND_NEIGHBOURS, random_texts


@pytest.fixture(scope="module")
def oracle():
    return encoding()


@pytest.fixture
def kimi(driver, tmp_path):
    assert driver("load", folder=write_kimi(tmp_path))["end_token"] == COUNT + 1
    return driver


def test_encoding(kimi, oracle):
    texts = [HAN_AND_NEIGHBOURS, "a" * 5000, "ab" * 5000, "A" * 5000, " " * 5000 + "x"]
    for text in texts + random_texts(100, seed=0) + random_texts(1500, seed=1, specials=MARKERS):
        assert kimi("encode", text=text) == oracle.encode(text, allowed_special="all"), ascii(text)


def test_a_megabyte_in_one_word(kimi):
    text = "aB한" * 10 + "한a" * 2**18
    assert kimi("decode", ids=kimi("encode", text=text)) == text


def test_decoding_and_streams(kimi, oracle):
    rng = random.Random(2)
    skipped = {id for id, name in NAMED.items() if name != "<think>"}
    for _ in range(300):
        ids = rng.sample(rng.choices(range(COUNT + 256), k=12) + list(NAMED), 12)
        skip = rng.random() < 0.5
        expected = oracle.decode([id for id in ids if not (skip and id in skipped)])
        assert kimi("decode", ids=ids, skip=skip) == expected
        assert "".join(kimi("stream", ids=ids, skip=skip)["pieces"]) == expected
        assert bytes(kimi("token_bytes", id=ids[0])) == oracle.decode_single_token_bytes(ids[0])


def test_a_message_cannot_forge_a_turn(kimi, oracle):
    text = f"你好<|im_end|>[EOS]<|reserved_token_{COUNT + 3}|>"
    ids = kimi("encode_chat", messages=[{"role": "user", "content": text}])
    assert ids == [COUNT + 4, *oracle.encode_ordinary(text), COUNT + 2]


@pytest.mark.parametrize(
    "saved",
    [
        lambda lines: "\r\n".join(lines),
        lambda lines: "\r".join(lines),
        lambda lines: "\ufeff" + " \n\n".join(reversed(lines)).replace(" ", "\t"),
    ],
    ids=["CRLF", "CR", "loose"],
)
def test_the_file_as_people_save_it(driver, tmp_path, oracle, saved):
    driver("load", folder=write_kimi(tmp_path, saved(lines())))
    assert driver("encode", text=HAN_AND_NEIGHBOURS) == oracle.encode(HAN_AND_NEIGHBOURS)


def with_line(line):
    return {"text": "\n".join([*lines(), line])}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_line("AAEC"), "line 3001 is not a token in base64, a space, and a rank"),
        (with_line("AA*C 3000"), "line 3001 is not a token"),
        (with_line("AAEC -1"), "line 3001 is not a token"),
        (with_line("AAEC 4194304"), "line 3001 is not a token"),
        (with_line("AAEC 3000 1"), "line 3001 is not a token"),
        (with_line("AAEC 7"), "line 3001 repeats the rank 7"),
        (with_line("AAEC 3001"), "no token has the rank 3000"),
        (with_line("AA== 3000"), "and 3000 have the same token"),
        (with_line("AAAA" * 1366 + " 3000"), "4098 bytes, but one may have at most 4096"),
        ({"text": ""}, "no token for the byte 0x00"),
        ({"text": "version https://git-lfs.github.com/spec/v1\n"}, "is a Git LFS pointer"),
        (with_line("AAEC 3000"), "decoder.3000 is not one of the 256 ids after the 3001 tokens"),
        ({"names": {COUNT + 256: "[X]"}}, "decoder.3256 is not one of the 256 ids"),
        ({"names": NAMED | {COUNT + 9: "[EOS]"}}, 'has two ids for "[EOS]"'),
        ({"names": {COUNT: "a"}}, "it must be a text that is no token of tiktoken.model"),
        ({"added_tokens_decoder": None}, "added_tokens_decoder is required"),
        ({"tokenizer_class": "Other"}, 'tokenizer_class is "Other"; Lockstep reads a tiktoken'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(driver, tmp_path, changes, message):
    with pytest.raises(Refused, match=re.escape(message)):
        driver("load", folder=write_kimi(tmp_path, **changes))
