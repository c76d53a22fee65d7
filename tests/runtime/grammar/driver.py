"""Talks to the program in driver.cc."""

import json
import subprocess

from jsonschema import Draft202012Validator
from tokenizers import Tokenizer

from tests.support.program import BUILD


class Refused(Exception):
    pass


class Driver:
    def __init__(self, folder, padding=5):
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        size = self.tokenizer.get_vocab_size() + padding
        self.process = subprocess.Popen(
            [BUILD / "tests" / "grammar_driver", folder, str(size)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def __call__(self, schema=None, **job):
        if schema is not None:
            job["json"] = json.dumps(schema)
        self.process.stdin.write(json.dumps(job).encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, f"the driver ended with status {self.process.wait()} on {job}"
        reply = json.loads(line)
        if "error" in reply:
            assert reply["param"] == "structured_outputs"
            raise Refused(reply["error"])
        return reply

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def answers(self, schema=None, walks=30, **job):
        """The texts of the random walks that ended. None may get stuck."""
        done = self(schema, walks=walks, **job)["walks"]
        assert all(walk["ending"] != "stuck" for walk in done), (schema, job)
        ended = [walk["tokens"] for walk in done if walk["ending"] == "stop"]
        return [self.tokenizer.decode(tokens, skip_special_tokens=False) for tokens in ended]

    def offered(self, texts, schema=None, **job):
        """Those of the texts that the constraint allows."""
        accepted = self(schema, tokens=[self.encode(text) for text in texts], **job)["accepted"]
        return [text for text, ok in zip(texts, accepted, strict=True) if ok]


def is_valid(schema, text, validator=Draft202012Validator):
    return validator(schema, format_checker=validator.FORMAT_CHECKER).is_valid(json.loads(text))
