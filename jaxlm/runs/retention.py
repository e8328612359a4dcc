"""Which checkpoints are best, which are kept, and which one a reference means."""

import collections
import fnmatch
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from jaxlm.config import CheckpointConfig
from jaxlm.errors import UserError
from jaxlm.files import read_lines
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.progress import Progress

log = logging.getLogger(__name__)

Step = int | Literal["best"] | None
Survey = Mapping[int, Progress | None]
"""Checkpoints by step. None stands for one that cannot be read or is another run's, and is never deleted."""


class Ranking(NamedTuple):
    metric: str
    values: dict[int, float]
    """By step, the best first. Steps at which the metric was not logged, or on other rows, are left out."""


class _Scale(NamedTuple):
    """Values can be compared if this is equal."""

    metric: str
    """Without the name of the validation set, where the rows are known."""
    rows: str | None
    mode: str


class _Score(NamedTuple):
    step: int
    metric: str
    value: float
    scale: _Scale


def survey(run: RunFolder) -> Survey:
    def read(step: int) -> Progress | None:
        try:
            return run.progress(step) if run.is_own(step) else None
        except UserError:
            return None

    return {step: read(step) for step in run.steps()}


def rank(run: RunFolder, config: CheckpointConfig, saved: Survey) -> Ranking:
    """Those that can be compared with the latest that has the metric. Format version 1 kept no record of the rows."""
    scores = _score(run, config, saved)
    wanted = [score for score in scores if config.best_metric in (None, score.metric)]
    if not wanted:
        return Ranking(config.best_metric or "the validation loss", {})
    latest = max(wanted)
    unknown = latest.scale._replace(metric=latest.metric, rows=None)
    comparable = _best_first(score for score in scores if score.scale in (latest.scale, unknown))
    return Ranking(latest.metric, {score.step: score.value for score in comparable})


def find_best(run: RunFolder, config: CheckpointConfig, saved: Survey) -> set[int]:
    """The best on each scale, so that none gives way to a value that it cannot be compared with."""
    by_scale = collections.defaultdict(list)
    for score in _best_first(_score(run, config, saved)) if config.keep_best else ():
        by_scale[score.scale].append(score.step)
    return {step for steps in by_scale.values() for step in steps[: config.keep_best]}


def find_expired(run: RunFolder, config: CheckpointConfig, saved: Survey) -> list[int]:
    """The checkpoints that are not among the last or the best, and do not end a stage."""
    known = {step: progress for step, progress in sorted(saved.items()) if progress}
    if not known or known[max(known)].skipped_in_a_row:  # then an older one may be the only way back
        return []
    spared = find_best(run, config, saved)
    return [step for step in list(known)[: -config.keep] if step not in spared and not known[step].ends_stage]


def _score(run: RunFolder, config: CheckpointConfig, saved: Survey) -> list[_Score]:
    """Each checkpoint by the config's metric or, if it lacks that, by the one under which it was made.

    If none has the config's, the validation loss stands in, so a misspelt name costs nothing.
    """
    known = {step: progress for step, progress in sorted(saved.items()) if progress}
    logged = _read_metrics(run, config, known)
    wanted = config.best_metric or next(filter(None, map(_first_loss, reversed(logged.values()))), None)
    is_logged = any(wanted in values for values in logged.values())
    scores = []
    for step, progress in known.items():
        values = logged[step]
        candidates = [(wanted, config.best_mode), (progress.best_metric or _first_loss(values), progress.best_mode)]
        candidates += [] if is_logged else [(_first_loss(values), "min")]
        for metric, mode in candidates:
            if metric and metric in values:
                rows = progress.measured_on.get(metric.rpartition("/")[0])
                name = f"val/{metric.rpartition('/')[2]}" if rows and metric.startswith("val/") else metric
                scores.append(_Score(step, metric, values[metric], _Scale(name, rows, mode)))
                break
    return scores


def _read_metrics(
    run: RunFolder, config: CheckpointConfig, known: Mapping[int, Progress]
) -> dict[int, dict[str, float]]:
    """A checkpoint has its own, but for a validation that was made up for after an interrupt."""
    logged = {step: dict(progress.metrics) for step, progress in known.items()}
    for record in read_lines(run.metrics, containing=(config.best_metric or "val/").partition("/")[0]):
        if record["step"] in logged:
            logged[record["step"]] |= {name: value for name, value in record.items() if value is not None}
    return logged


def _first_loss(names: Iterable[str]) -> str | None:
    return next((name for name in names if fnmatch.fnmatchcase(name, "val/*/loss")), None)


def _best_first(scores: Iterable[_Score]) -> list[_Score]:
    return sorted(scores, key=lambda score: -score.value if score.scale.mode == "max" else score.value)


def choose(
    ref: object,
    run: RunFolder,
    steps: list[int],
    asked: Step,
    find_corruption: Callable[[int], str | None],
    look: Callable[[], Survey],
) -> int:
    """The step that was asked for, or else the newest that is whole."""
    if not steps:
        raise UserError(f"{ref} has no checkpoint yet. Train it further first.")
    listing = ", ".join(map(str, steps))
    if asked == "best":
        ranking = rank(run, run.config().checkpoint, look())
        if not ranking.values:
            raise UserError(f"{ref} logged {ranking.metric} at none of its steps. Give --step one of {listing}.")
        asked = next(iter(ranking.values))
    if asked is not None:
        if asked not in steps:
            raise UserError(f"{ref} has no step {asked}. Its steps: {listing}.")
        if fault := find_corruption(asked):
            raise UserError(f"Step {asked} of {ref} is damaged ({fault}). Give --step another of {listing}.")
        return asked
    for step in reversed(steps):
        if not (fault := find_corruption(step)):
            return step
        log.warning("The checkpoint of step %d in %s is damaged (%s), so it is passed over.", step, ref, fault)
    raise UserError(f"Every checkpoint of {ref} is damaged. Restore one from a copy, or start again with --fresh.")
