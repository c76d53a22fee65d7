"""What text lookup gains and loses in decode speed, on a real model.

python -m tests.bench.speculation [--model MODEL] [--rounds N] [--tasks NAME ...] [-- FLAGS]
"""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tests.support.server import Server

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CODE = '''def summarize(orders):
    """Returns the total and the largest amount for each customer."""
    res = {}
    for order in orders:
        name = order["customer"]
        amount = order["price"] * order["quantity"]
        if name not in res:
            res[name] = {"total": 0, "largest": 0}
        res[name]["total"] += amount
        res[name]["largest"] = max(res[name]["largest"], amount)
    return res
'''
RENAME = "Rewrite this code so that the variable `res` is called `totals`."
LETTER = (
    "Thank you for you're letter of last week. The committee has now read the proposal for a new "
    "footbridge over the canal, and we agrees that the old one is no longer safe. Work could begin "
    "in the spring, provided that the council approve the budget and the owners of the mill give "
    "us access to there yard. We expect the towpath to be closed for about six weeks."
)
RULES = (
    "1. Members may borrow up to eight books at a time, for three weeks each.\n"
    "2. A book that is returned late costs twenty cents for each day, up to the price of a new "
    "copy, and a member who owes more than ten dollars may not borrow again until the whole sum "
    "has been paid at the front desk.\n"
    "3. Reference works and maps must stay in the reading room."
)
TOPICS = ["tides", "bread", "chess", "volcanoes", "bees", "glass", "sleep", "jazz"]
TOPICS += ["bridges", "tea", "comets", "maps", "violins", "deserts", "clocks", "whales"]
CHATS = [f"Tell me something interesting about {topic}, and why it matters." for topic in TOPICS]
FIELDS = ["full_name", "year_of_birth", "country_of_birth", "main_occupation", "best_known_work"]
PERSON = {
    "type": "object",
    "properties": {name: {"type": "integer" if "year" in name else "string"} for name in FIELDS},
    "required": FIELDS,
    "additionalProperties": False,
}


@dataclass
class Task:
    prompts: list[str]
    target: float  # The least ratio of speeds.
    together: bool = False
    fields: dict[str, Any] = field(default_factory=dict)


TASKS = {
    "edit-code": Task([f"```python\n{CODE}```\n\n{RENAME}"], 2),
    "edit-text": Task([f"Correct the grammar of this text:\n\n{LETTER}"], 2),
    "quote": Task([f"{RULES}\n\nQuote rule 2 word for word."], 2),
    "schema": Task(
        ["Describe Marie Curie in JSON."], 0.97, fields={"structured_outputs": {"json": PERSON}}
    ),
    "chat": Task(CHATS[:2], 0.97, fields={"temperature": 0.7, "max_tokens": 64}),
    "batch": Task(CHATS, 0.97, together=True, fields={"temperature": 0.7, "max_tokens": 40}),
}


def run(server: Server, task: Task) -> tuple[list[str], float]:
    """The answers, and one request's tokens a second after its first, by the engine's clock."""

    def totals() -> list[float]:
        return [server.metric(f"inter_token_latency_seconds_{part}") for part in ("count", "sum")]

    def answer(prompt: str) -> str:
        body = {"max_tokens": 128, "temperature": 0, "seed": 1} | task.fields
        reply = server.complete(messages=[{"role": "user", "content": prompt}], **body)
        return str(reply["choices"][0]["message"]["content"])

    before = totals()
    with ThreadPoolExecutor(len(task.prompts) if task.together else 1) as pool:
        answers = list(pool.map(answer, task.prompts))
    tokens, seconds = (after - start for after, start in zip(totals(), before, strict=True))
    return answers, tokens / seconds


def bench(name: str, plain: Server, drafting: Server, options: argparse.Namespace) -> bool:
    def counters() -> list[float]:
        kinds = ("draft", "accepted")
        return [drafting.metric(f"spec_decode_num_{kind}_tokens_total") for kind in kinds]

    task, before = TASKS[name], counters()
    speeds: dict[Server, list[float]] = {plain: [], drafting: []}
    answers = []
    for turn in range(options.rounds):
        for server in (plain, drafting)[:: -1 if turn % 2 else 1]:
            texts, speed = run(server, task)
            answers.append(texts)
            speeds[server].append(speed)
    assert all(texts == answers[0] for texts in answers), "drafts changed an answer"
    ratios = sorted(b / a for a, b in zip(speeds[plain], speeds[drafting], strict=True))
    ratio = statistics.median(ratios)
    drafted, accepted = (
        (after - start) / options.rounds for after, start in zip(counters(), before, strict=True)
    )
    print(
        f"{name}: {statistics.median(speeds[plain]):.1f} tokens/s without drafts, "
        f"{statistics.median(speeds[drafting]):.1f} with; {ratio:.2f} times (from {ratios[0]:.2f} "
        f"to {ratios[-1]:.2f}; target {task.target}); {accepted:.0f} of {drafted:.0f} accepted",
        flush=True,
    )
    if options.show:
        print(answers[0][0])
    return ratio >= task.target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--show", action="store_true", help="print each task's first answer")
    parser.add_argument("flags", nargs="*", help="more flags for both servers")
    options = parser.parse_args()
    flags = (options.model, "--max-model-len", 1024, "--num-blocks", 256, *options.flags)
    with (
        Server(*flags, "--spec-method", "none", processes=0, threads=None) as plain,
        Server(*flags, processes=0, threads=None) as drafting,
    ):
        for server in (plain, drafting):
            server.complete(prompt="Hello", max_tokens=4)
        met = [bench(name, plain, drafting, options) for name in options.tasks]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
