"""The checks run in a process namespace of their own, so every process in sight is theirs."""

import psutil

from tests.support.server import alive


def running(name):
    return [
        each for each in psutil.process_iter(["name"]) if each.info["name"] == name and alive(each)
    ]


def ranks():
    return sorted(running("lockstep"), key=lambda rank: int(rank.environ()["PMIX_RANK"]))
