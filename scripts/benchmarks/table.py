"""Figures beside their peers and targets, as a Markdown table."""

import statistics
from typing import NamedTuple


class Row(NamedTuple):
    work: str
    unit: str
    """A rate ends in /s, and more of it is better. Of anything else, less is."""
    figures: dict[str, list[float]]
    """Each contender's samples. The first contender is the one that is judged."""
    targets: dict[str, float]
    """The least lead over the best of the contenders whose names start with the key."""


def table(rows: list[Row]) -> str:
    lines = [["Work", "Contender", "Median", "Range", "jaxlm's lead", "Target"], ["---"] * 6]
    for row in rows:
        ours, *others = row.figures
        medians = {name: statistics.median(samples) for name, samples in row.figures.items()}
        leads = {name: (medians[ours] / medians[name]) ** (1 if row.unit.endswith("/s") else -1) for name in others}
        verdicts = {}
        for prefix, target in row.targets.items():
            if best := min((name for name in others if name.startswith(prefix)), key=leads.__getitem__, default=None):
                verdicts[best] = f"{target:g}: {'met' if leads[best] >= target else '**missed**'}"
        for name, samples in row.figures.items():
            spread = f"{_number(min(samples))}-{_number(max(samples))}" if len(samples) > 1 else ""
            work, lead = (row.work, "") if name == ours else ("", f"{leads[name]:.2f}")
            lines.append([work, name, f"{_number(medians[name])} {row.unit}", spread, lead, verdicts.get(name, "")])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines[1] = ["-" * width for width in widths]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
