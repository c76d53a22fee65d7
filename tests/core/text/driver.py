"""Talks to the program in driver.cc."""

import json
import subprocess

from tests.support.program import BUILD


class Refused(Exception):
    """The library threw an invalid_argument error."""


class Driver:
    def __init__(self, prefix=()):
        command = [*prefix, BUILD / "tests" / "text_driver"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error:
            self.process.kill()
        self.process.communicate()  # At a normal end, a sanitizer looks for leaks.

    def __call__(self, call, **arguments):
        request = json.dumps({"call": call, **arguments}, default=str)
        self.process.stdin.write(request.encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, f"the driver ended with status {self.process.wait()}"
        reply = json.loads(line)
        if "refused" in reply:
            raise Refused(reply["refused"])
        assert "result" in reply, reply
        return reply["result"]
