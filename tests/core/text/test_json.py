"""core/json.h, against Python's `json`."""

import codecs
import json

import pytest

from tests.core.text.driver import Refused


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


@pytest.mark.parametrize(
    "text",
    [
        '{"z": 1, "a": {"y": [], "b": {}}, "m": [[1, -2], {"k": null}, 2.5, true]}',
        '{"a": 1, "b": 2, "a": [3]}',
        '"\\ud83d\\ude00 \\u0000 é"',
        "[" * 128 + "]" * 128,
    ],
)
def test_values_and_the_order_of_keys(driver, text):
    assert driver("parse_json", text=text) == compact(json.loads(text))


def test_an_object_with_many_keys(driver):
    """A search of all the keys for each one would take many minutes."""
    text = compact({f"key {i}": i for i in range(500_000)})
    assert driver("parse_json", text=text) == text


@pytest.mark.parametrize("text", ['{"a": 1,\n "é": x}', "[1,\n2,\n]", '{"a" 1}', "[1] 2", "[1, 2"])
def test_an_error_gives_its_place(driver, text):
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(text.replace(",\n]", ",\n}"))  # Pythons disagree on where a last comma fails.
    place = f"line {expected.value.lineno}, column {expected.value.colno}"
    with pytest.raises(Refused, match=f"^the text is not valid JSON at {place}: "):
        driver("parse_json", text=text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b" \n", "it is empty"),
        (b"[" * 100_000, "depth of 128 at most"),
        (b"1e999", "a number is too large"),
        (b'"' + b"x" * 10_000 + b'\xff"', "a byte is not UTF-8; save it as UTF-8"),
        (b"{}\0junk", "byte 2 is zero"),
        (b'{"a": 1, // why\n}', "no comments"),
        (b"```json\n{}\n```", "remove the Markdown fence"),
        (b"[NaN]", "no NaN or Infinity.*"),
        (b"[-Infinity]", "no NaN or Infinity.*"),
        (b"[None]", "writes true, false and null"),
        (b"{'a': 1}", "straight double quotes"),
        ("[“a”]".encode(), "straight double quotes"),
        (b'{"a": 1,\r\n}', "comma after the last item"),
        (b'["\\\'"]', "forbidden character after backslash"),
    ],
    ids=range(14),
)
def test_bad_json_gets_a_short_cause(driver, text, cause):
    with pytest.raises(Refused, match=f"^.{{0,99}}{cause}$"):
        driver("parse_json", text=list(text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_byte_order_marks(driver, tmp_path, encoding):
    text = compact({"text": "aé한🧪"})
    (tmp_path / "file").write_bytes(("\ufeff" + text).encode(encoding))
    assert driver("read_json", path=tmp_path / "file") == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (codecs.BOM_UTF16_LE + b"1\x002", "not valid UTF-16"),
        (codecs.BOM_UTF16_LE + b"\x00\xd81\x00", "not valid UTF-16"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
    ],
)
def test_damaged_files(driver, tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(Refused, match=f"file is {cause}"):
        driver("read_json", path=tmp_path / "file")


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "No such file"), ("", "not a regular file")]
)
def test_files_that_cannot_be_read(driver, tmp_path, name, cause):
    with pytest.raises(Refused, match=cause):
        driver("read_json", path=tmp_path / name)
