"""Runs a front, and makes its replies comparable with a server's."""

import re

import psutil

from tests.support.server import Server

CHANCE = re.compile(
    r"(?P<call_>call_[0-9a-f]{24})|(?P<id_>[0-9a-f]{32})"
    r'|(?<="created":)(?P<date_>\d+)|(?<="created_at":)(?P<start_>\d+)'
)


def plain(text):
    """Numbers a reply's ids and dates as they first appear, so one that changes midway shows."""
    names = {}

    def name(match):
        seen = names.setdefault(match.lastgroup, {})
        number = seen.setdefault(match[0], len(seen))
        return str(number) if match[0].isdigit() else f"<{match.lastgroup}{number}>"

    return CHANCE.sub(name, re.sub(r'"completed_at":\d+', '"completed_at":0', text))


def by_choice(text):
    """`plain`, with a stream's events sorted, since choices take turns as the scheduler likes."""
    index = re.compile(r'"choices":\[\{"index":(\d+)')
    events = sorted(text.split("\n\n"), key=lambda event: index.findall(event) or ["last"])
    return plain("\n\n".join(events))


class Front(Server):
    """`lockstep route` for a list of URLs, or else `lockstep serve` for a model."""

    def __init__(self, target, *flags, **options):
        options |= {"processes": 0}
        if isinstance(target, list):
            options |= {"threads": None, "words": ["route", "--worker-urls", *target]}
        super().__init__(target, *flags, **options)

    def replica(self, index):
        """The latest process of one that it has started."""
        return psutil.Process(int(re.findall(rf"replica {index} is process (\d+)", self.log)[-1]))
