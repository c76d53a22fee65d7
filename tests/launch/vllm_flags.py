"""The program's table of vLLM's flags. `python -m tests.launch.vllm_flags` updates its page."""

import functools
import itertools
import subprocess
from dataclasses import dataclass

from tests.support.program import BUILD, ROOT

PAGE = ROOT / "docs/from-vllm.md"
MARK = "<!-- The rest is written by `python -m tests.launch.vllm_flags`. -->\n"
SECTIONS = {
    "works": ("Flags that work", "note"),
    "ignored": ("Flags that are ignored", "why"),
    "refused": ("Flags that are refused", "the error says"),
}


@dataclass
class Flag:
    name: str
    short_name: str
    takes_value: bool
    treatment: str
    note: str
    harmless: list[str]

    def markdown(self) -> str:
        text = f"`{self.name}`" + (f" or `{self.short_name}`" if self.short_name else "")
        values = ", ".join(f"`{value}`" for value in self.harmless)
        return f"{text} (ignored if {values})" if values else text


@functools.cache
def table() -> list[Flag]:
    lines = subprocess.check_output([BUILD / "tests/print_vllm_flags"], text=True).splitlines()
    rows = (line.split("\t") for line in lines)
    return [Flag(row[0], row[1], row[2] == "1", row[3], row[4], row[5:]) for row in rows]


def page() -> str:
    text = PAGE.read_text().partition(MARK)[0] + MARK
    for treatment, (heading, column) in SECTIONS.items():
        text += f"\n## {heading}\n\n| flags | {column} |\n| --- | --- |\n"
        flags = (flag for flag in table() if flag.treatment == treatment)
        for note, group in itertools.groupby(flags, lambda flag: flag.note):
            text += f"| {', '.join(map(Flag.markdown, group))} | {note[0].upper()}{note[1:]}. |\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
