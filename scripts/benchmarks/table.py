"""Figures beside their peers and targets, as a Markdown table."""

import statistics
from typing import NamedTuple


class Row(NamedTuple):
    work: str
    unit: str
    """More is better if the unit ends in /s. Otherwise, less is better."""
    figures: dict[str, list[float]]
    """Each contender's samples. The first contender is jaxlm, which is compared with each of the others."""
    targets: dict[str, float]
    """For example, `{"TRL": 1.3}` asks jaxlm to be 1.3 times as good as the best contender whose name starts so."""


def table(rows: list[Row]) -> str:
    lines = [["Work", "Contender", "Median", "Range", "jaxlm's lead", "Target"]]
    for row in rows:
        lines += _make_lines(row)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _make_lines(row: Row) -> list[list[str]]:
    """Returns one line of cells for each contender."""
    ours, *others = row.figures
    leads = {}
    for name in others:
        ratio = statistics.median(row.figures[ours]) / statistics.median(row.figures[name])
        leads[name] = ratio if row.unit.endswith("/s") else 1 / ratio

    verdicts = {}
    for prefix, target in row.targets.items():
        peers = [name for name in others if name.startswith(prefix)]
        if peers:
            best = min(peers, key=lambda name: leads[name])
            verdict = "met" if leads[best] >= target else "**missed**"
            verdicts[best] = f"{target:g}: {verdict}"

    lines = [[row.work, ours, *_median_and_range(row.figures[ours], row.unit), "", ""]]
    for name in others:
        figures = _median_and_range(row.figures[name], row.unit)
        lines.append(["", name, *figures, f"{leads[name]:.2f}", verdicts.get(name, "")])
    return lines


def _median_and_range(samples: list[float], unit: str) -> tuple[str, str]:
    median = f"{_number(statistics.median(samples))} {unit}"
    if len(samples) == 1:
        return median, ""
    return median, f"{_number(min(samples))}-{_number(max(samples))}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
