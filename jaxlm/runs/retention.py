"""Which checkpoints are best, which are kept, and which one a reference means."""

import fnmatch
import logging
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

from jaxlm.config import CheckpointConfig
from jaxlm.errors import UserError
from jaxlm.files import read_lines
from jaxlm.runs.folder import RunFolder

log = logging.getLogger(__name__)

Step = int | Literal["best"] | None


class Ranking(NamedTuple):
    metric: str
    values: dict[int, float]
    """By step, the best first. Steps at which the metric was not logged are left out."""


def rank(run: RunFolder, config: CheckpointConfig, steps: Collection[int]) -> Ranking:
    records = read_lines(run.metrics, containing=(config.best_metric or "val/").partition("/")[0])
    losses = (name for record in reversed(records) for name in record if fnmatch.fnmatchcase(name, "val/*/loss"))
    metric = config.best_metric or next(losses, "the validation loss")
    values = {r["step"]: r[metric] for r in records if r["step"] in steps and r.get(metric) is not None}
    order = sorted(values, key=lambda step: values[step], reverse=config.best_mode == "max")
    return Ranking(metric, {step: values[step] for step in order})


def best(run: RunFolder, config: CheckpointConfig, steps: Collection[int]) -> list[int]:
    return list(rank(run, config, steps).values)[: config.keep_best] if config.keep_best else []


def find_expired(run: RunFolder, config: CheckpointConfig) -> list[int]:
    """The checkpoints that are not among the last or the best, and do not end a stage."""

    def ends_stage(step: int) -> bool:
        try:
            return run.progress(step).ends_stage
        except UserError:
            return True  # what cannot be read is never deleted

    steps = run.steps()
    spared = best(run, config, steps)
    return [step for step in steps[: -config.keep] if step not in spared and not ends_stage(step)]


def choose(
    ref: object, run: RunFolder, steps: list[int], asked: Step, find_corruption: Callable[[int], str | None]
) -> int:
    """The step that was asked for, or else the newest that is whole."""
    if not steps:
        raise UserError(f"{ref} has no checkpoint yet. Train it further first.")
    listing = ", ".join(map(str, steps))
    if asked == "best":
        ranking = rank(run, run.config().checkpoint, steps)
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
