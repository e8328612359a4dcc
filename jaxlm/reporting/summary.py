"""The picture and the short summary with which every run ends."""

import logging
import statistics

from jaxlm.console import listing, printable
from jaxlm.files import read_lines, write_bytes
from jaxlm.reporting.plot import plot
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.retention import rank, survey

log = logging.getLogger(__name__)


def write_summary(run: RunFolder, outcome: str) -> None:
    """Works from the folder alone. Nothing that fails here changes how the run has ended."""
    if not run.steps():
        return
    try:
        rows = _rows(run)
        if read_lines(run.metrics):
            plot([run.path], run.path / "plot.png")
            rows["plot"] = str(run.path / "plot.png")
        text = f"{outcome} at step {run.steps()[-1]} of {run.config().train.steps}.\n{listing(rows)}"
        log.info("%s", text)
        write_bytes(run.path / "summary.txt", (printable(text) + "\n").encode(errors="replace"))
    except Exception as error:  # noqa: BLE001
        log.warning("The summary and the plot could not be written: %s", error)


def _accuracy(record: dict[str, float], name: str) -> str:
    key = f"val/{name}/accuracy"
    return f" (accuracy {record[key]:.1%})" if key in record else ""


def _rows(run: RunFolder) -> dict[str, str]:
    steps = run.steps()
    progress = run.progress(steps[-1])
    records = [record for record in read_lines(run.metrics) if record["step"] <= progress.step]
    rows = {"trained on": f"{progress.tokens:,} tokens in {progress.samples:,} rows"}
    if progress.smoothed_loss is not None:
        rows["loss"] = f"{progress.smoothed_loss:.4f}, smoothed"
    for record in records:
        losses = {key[4:-5]: x for key, x in record.items() if key.startswith("val/") and key.endswith("/loss") and x}
        if losses:
            rows["validation"] = ", ".join(f"{x:.4f} on {name}{_accuracy(record, name)}" for name, x in losses.items())
            rows["validation"] += f", at step {record['step']}"
    if speeds := [record["perf/tokens_per_second"] for record in records if "perf/tokens_per_second" in record]:
        rows["speed"] = f"{statistics.median(speeds):,.0f} tokens/s"
    if progress.skipped:
        rows["skipped"] = f"{progress.skipped:,} step(s) whose loss or gradient was not finite"
    rows["checkpoints"] = ", ".join(map(str, steps))
    metric, values = rank(run, run.config().checkpoint, survey(run))
    for step, value in list(values.items())[:1]:
        rows["best"] = f"step {step}, with {metric} {value:.5g}"
    return rows
