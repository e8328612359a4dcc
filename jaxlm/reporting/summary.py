"""Writes summary.txt and plot.png whenever a run stops."""

import logging
import math
import statistics
from collections.abc import Sequence

from jaxlm.config.sections import REWARD
from jaxlm.console import format_table, listing, printable
from jaxlm.files import read_lines, write_bytes
from jaxlm.notebook import show_image
from jaxlm.reporting.curves import MIN_STEPS_TO_SMOOTH
from jaxlm.reporting.plot import plot
from jaxlm.reporting.records import Record
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.progress import Progress
from jaxlm.runs.retention import list_main_results, rank, read_progress_by_step

log = logging.getLogger(__name__)

_SHOWN_CHARACTERS = 300


def write_summary(run: RunFolder, outcome: str) -> None:
    """Logs and saves a summary that starts with `outcome`, such as "Finished". It needs only the run's folder."""
    steps = run.steps()
    if not steps:
        return
    try:
        rows = _summarize(run)
        if read_lines(run.metrics):
            plot([run.path], run.path / "plot.png")
            rows["plot"] = str(run.path / "plot.png")
        text = f"{outcome} at step {steps[-1]} of {run.config().train.steps}.\n{listing(rows)}"
        text = "\n\n".join(filter(None, [text, _compare_metrics(run, steps[-1]), _compare_samples(run, steps[-1])]))
        log.info("%s", text)
        write_bytes(run.path / "summary.txt", (printable(text) + "\n").encode(errors="replace"))
        if "plot" in rows:
            show_image(run.path / "plot.png")
    except Exception as error:  # noqa: BLE001 - a failed summary must not change how the run has ended
        log.warning("The summary and the plot could not be written: %s", error)


def _summarize(run: RunFolder) -> dict[str, str]:
    """Returns the summary's rows by label. They describe the run as of its latest checkpoint."""
    steps = run.steps()
    progress = run.progress(steps[-1])
    records = [record for record in read_lines(run.metrics) if record["step"] <= progress.step]

    validation = _describe_last_validation(records)
    trained_on = f"{progress.tokens:,} tokens"
    if run.config().data.samples_answers:
        described = {"reward": _describe_reward(records), "validation": validation, "trained on": trained_on}
    else:
        described = {"trained on": trained_on, "loss": _describe_last_loss(records, progress), "validation": validation}
    rows = {label: text for label, text in described.items() if text}
    speeds = [record["perf/tokens_per_second"] for record in records if "perf/tokens_per_second" in record]
    if speeds:
        rows["speed"] = f"{statistics.median(speeds):,.0f} tokens/s"
    if progress.skipped:
        rows["skipped"] = f"{progress.skipped:,} step(s) whose loss or gradient was not finite"
    rows["checkpoints"] = ", ".join(map(str, steps))
    ranking = rank(run, run.config().checkpoint, read_progress_by_step(run))
    best = ranking.best_step
    if best is not None:
        rows["best"] = f"step {best}, with {ranking.metric} {ranking.values[best]:.5g}"
    return rows


def _compare_metrics(run: RunFolder, step: int) -> str | None:
    """Returns a table of the validation before and after training, if the run was validated at step 0."""
    records = [record for record in read_lines(run.metrics, containing='"val/') if record["step"] <= step]
    records = [record for record in records if list_main_results(record)]
    if len(records) < 2 or records[0]["step"] != 0:
        return None
    before, after = records[0], records[-1]
    shown = ["loss", "accuracy", *run.config().score_names]
    if run.config().data.task == "text":
        shown.append("bits_per_byte")
    rows = []
    for metric in after:
        if metric.rpartition("/")[2] in shown and metric in before:
            rows.append([f"  {metric}", _format_value(before, metric), _format_value(after, metric)])
    return format_table(["", "before", f"after {after['step']} steps"], rows) if rows else None


def _format_value(record: Record, metric: str) -> str:
    if record[metric] is None:
        return "not finite"
    stderr = record.get(f"{metric}_stderr")
    return f"{record[metric]:.4f}" + ("" if stderr is None else f" ± {stderr:.4f}")


def _compare_samples(run: RunFolder, step: int) -> str | None:
    """Returns the answers to one prompt before and after training, if there are both."""
    samples = [sample for sample in read_lines(run.samples) if sample["step"] <= step]
    if not samples or samples[0]["step"] != 0:
        return None
    first = samples[0]
    later = [sample for sample in samples if sample["step"] > 0 and sample["prompt"] == first["prompt"]]
    if not later:
        return None
    texts = {"prompt": first["prompt"], "before": first["text"], "after": later[-1]["text"]}
    return listing({label: _shorten(text) for label, text in texts.items()})


def _shorten(text: str) -> str:
    one_line = " ".join(text.split())
    return one_line if len(one_line) <= _SHOWN_CHARACTERS else f"{one_line[:_SHOWN_CHARACTERS]}..."


def _describe_last_loss(records: Sequence[Record], progress: Progress) -> str | None:
    """Returns a text such as "2.3100 at step 3000, and 2.3400 smoothed", or None if no logged loss was finite."""
    finite = [record for record in records if record.get("train/loss") is not None]
    if not finite:
        return None
    text = f"{finite[-1]['train/loss']:.4f} at step {finite[-1]['step']}"
    if progress.smoothed_loss is not None and progress.step >= MIN_STEPS_TO_SMOOTH:
        text += f", and {progress.smoothed_loss:.4f} smoothed"
    return text


def _describe_reward(records: Sequence[Record]) -> str | None:
    """One step's reward is noisy, so this averages over the first and the last tenth of the logged steps."""
    rewards = [record[f"train/{REWARD}"] for record in records if record.get(f"train/{REWARD}") is not None]
    if not rewards:
        return None
    count = math.ceil(len(rewards) / 10)
    first = statistics.fmean(rewards[:count])
    last = statistics.fmean(rewards[-count:])
    return f"{first:.4f} in the first tenth of the run, and {last:.4f} in the last tenth"


def _describe_last_validation(records: Sequence[Record]) -> str | None:
    """Returns a text such as "2.3100 on holdout, at step 100", or None if no validation had a finite result."""
    for record in reversed(records):
        losses = [metric for metric in list_main_results(record) if record[metric] is not None]
        if losses:
            results = ", ".join(_describe_validation_set(record, metric) for metric in losses)
            return f"{results}, at step {record['step']}"
    return None


def _describe_validation_set(record: Record, metric: str) -> str:
    name = metric.removeprefix("val/").rpartition("/")[0]
    text = f"{_format_value(record, metric)} on {name}"
    accuracy = record.get(f"val/{name}/accuracy")
    if accuracy is not None:
        text += f" (accuracy {accuracy:.1%})"
    return text
