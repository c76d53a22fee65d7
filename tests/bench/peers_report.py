"""Turns runs into ratios, a Markdown table and a chart."""

import json
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path

from tests.bench.peers_rows import (
    OURS,
    PHASES,
    ROWS,
    START_TARGET,
    Limits,
    Setup,
    Speed,
)


@dataclass(frozen=True)
class Run:
    side: str
    setup: str
    speeds: list[Speed]  # In each phase.


@dataclass
class Results:
    runs: dict[str, list[Run]] = field(default_factory=dict)  # By the row's name.
    starts: dict[str, list[float]] = field(default_factory=dict)  # Seconds, by the side.
    limits: Limits = Limits(0, 0)  # The highest that were seen.

    def see(self, limits: Limits) -> None:
        self.limits = Limits(
            max(self.limits.flops_per_s, limits.flops_per_s),
            max(self.limits.bytes_per_s, limits.bytes_per_s),
        )

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @staticmethod
    def load(path: Path) -> "Results":
        saved = json.loads(path.read_text())
        runs = {
            name: [Run(r["side"], r["setup"], [Speed(**s) for s in r["speeds"]]) for r in row]
            for name, row in saved["runs"].items()
        }
        return Results(runs, saved["starts"], Limits(**saved["limits"]))


@dataclass(frozen=True)
class Comparison:
    """The best runs of two sides, in one phase of one row."""

    title: str
    phase: int
    ours: Run
    theirs: Run
    target: float

    @property
    def ratio(self) -> float:
        return rate(self.ours, self.phase) / rate(self.theirs, self.phase)

    @property
    def met(self) -> bool:
        return self.ratio >= self.target


def rate(run: Run, phase: int) -> float:
    return float(run.speeds[phase].tokens_per_s)


def best(runs: list[Run], phase: int) -> Run:
    return max(runs, key=lambda run: rate(run, phase))


def of_peers(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.side != OURS]


def is_contender(setup: Setup, runs: list[Run]) -> bool:
    """Whether a peer's setup is untried in a row, or leads the peers in one of its phases."""
    theirs = of_peers(runs)
    own = [run for run in theirs if (run.side, run.setup) == (setup.peer, setup.title)]
    return not own or any(best(theirs, phase) in own for phase in range(len(PHASES)))


def compare(
    title: str, ours: list[Run], theirs: list[Run], targets: tuple[float, float]
) -> list[Comparison]:
    return [
        Comparison(title, phase, best(ours, phase), best(theirs, phase), target)
        for phase, target in enumerate(targets)
        if ours and theirs
    ]


def against_peers(results: Results) -> list[Comparison]:
    found = []
    for name, row in ROWS.items():
        runs = results.runs.get(name, [])
        ours = [run for run in runs if run.side == OURS]
        found += compare(row.title, ours, of_peers(runs), row.targets)
    return found


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *rows])


def table(comparisons: list[Comparison], limits: Limits) -> str:
    def figure(run: Run, phase: int) -> str:
        share, limit = limits.share(run.speeds[phase])
        digits = 1 if rate(run, phase) < 100 else 0
        return f"{rate(run, phase):.{digits}f} ({share:.0%} of {limit})"

    rows = [
        [
            c.title,
            PHASES[c.phase],
            figure(c.ours, c.phase),
            figure(c.theirs, c.phase),
            f"{c.ratio:.2f}",
            f"{c.target:g}" + ("" if c.met else ", **missed**"),
            f"{c.theirs.side} `{c.theirs.setup}`",
        ]
        for c in comparisons
    ]
    header = ["shape, weights, prompt x batch", "phase", "Lockstep, tokens/s", "the better peer"]
    return markdown([*header, "ratio", "target", "which peer"], rows)


def report(results: Results) -> tuple[str, bool]:
    """The text, and whether every target in it was met."""
    parts, met = [], True
    limits = results.limits
    if comparisons := against_peers(results):
        parts.append(table(comparisons, limits))
        met = all(comparison.met for comparison in comparisons)
        flops, size = limits.flops_per_s / 1e9, limits.bytes_per_s / 1e9
        parts.append(f"The peak is {flops:.0f} GFLOP/s, and the bandwidth {size:.1f} GB/s.\n")
    if len(results.starts) > 1:
        least = {side: min(times) for side, times in results.starts.items()}
        ratio = least[OURS] / min(time for side, time in least.items() if side != OURS)
        times = ", ".join(f"{side} {time * 1e3:.0f} ms" for side, time in least.items())
        verdict = "" if ratio <= START_TARGET else ", **missed**"
        parts.append(
            f"From process start to the first token: {times}. That is {ratio:.2f} times the "
            f"better peer's (at most {START_TARGET:g}{verdict}).\n"
        )
        met &= ratio <= START_TARGET
    return "\n".join(parts), met


def chart(comparisons: list[Comparison]) -> str:
    """An SVG with a bar for each ratio: a line for each row, and a column for each phase."""
    left, column, top, pitch, bar = 240, 320, 78, 32, 20
    titles = list(dict.fromkeys(c.title for c in comparisons))
    unit = (column - 70) / max(max(c.ratio, c.target, 1) for c in comparisons)
    bottom = top + pitch * len(titles)
    width, height = left + 2 * column, bottom + 52

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'

    def box(x: float, y: float, across: float, down: float, colour: str) -> str:
        size = f'width="{across:.1f}" height="{down:.0f}"'
        return f'<rect x="{x:.1f}" y="{y:.0f}" {size} fill="{colour}"/>'

    met, missed, ink, grey, bold = "#5b9bd5", "#e8a33d", "#222", "#888", 'font-weight="bold"'
    heading = "Lockstep's tokens a second, over those of the better of llama.cpp and ik_llama.cpp"
    shapes = [box(0, 0, width, height, "#fff"), text(16, 28, heading, f'font-size="15" {bold}')]
    for line, title in enumerate(titles):
        shapes.append(text(left - 12, top + line * pitch + 15, title, 'text-anchor="end"'))
    for c in comparisons:
        x, y = left + c.phase * column, top + titles.index(c.title) * pitch
        shapes += [
            box(x, y, c.ratio * unit, bar, met if c.met else missed),
            box(x + c.target * unit - 1, y - 3, 2, bar + 6, ink),
            text(x + max(c.ratio, c.target, 1) * unit + 8, y + 15, f"{c.ratio:.2f}x"),
        ]
    for phase, name in enumerate(PHASES):
        x = left + phase * column
        shapes += [
            text(x, top - 16, name.capitalize(), bold),
            box(x + unit - 0.5, top - 8, 1, bottom - top + 6, grey),
            text(x + unit, bottom + 12, "the peer", f'text-anchor="middle" fill="{grey}"'),
        ]
    key = [(2, ink, "target"), (12, met, "target met"), (12, missed, "target missed")]
    for place, (across, colour, words) in enumerate(key):
        x = left + place * 110
        shapes += [
            box(x, height - 24, across, 12, colour),
            text(x + across + 6, height - 14, words),
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="{ink}">',
            *shapes,
            "</svg>\n",
        ]
    )
