"""Ranks a run's checkpoints by a metric, decides which ones to delete, and picks the one that `--step` means.

Two checkpoints are compared only if they have the same metric on the same data. If a run changes its validation set
halfway, the best checkpoint on the old set and the best on the new set are both kept.
"""

import collections
import fnmatch
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal, NamedTuple

from jaxlm.config import CheckpointConfig
from jaxlm.config.sections import REWARD
from jaxlm.errors import UserError
from jaxlm.files import read_lines
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.progress import Progress

log = logging.getLogger(__name__)

Step = int | Literal["best"] | None
"""A value of `--step`. None means the latest checkpoint that is not damaged."""
ProgressByStep = Mapping[int, Progress | None]
"""The progress of each checkpoint by step. It is None if unreadable or from another run, and that is never deleted."""


class Ranking(NamedTuple):
    metric: str
    values: dict[int, float]
    """The metric's value by step, best first. A step that lacks the metric, or had other data for it, is left out."""

    @property
    def best_step(self) -> int | None:
        return next(iter(self.values), None)


class _Group(NamedTuple):
    """Scores can be compared with each other if they are in the same group."""

    metric: str
    """If `data` is known, this omits the validation set's name, so that a renamed set stays in its group."""
    data: str | None
    """The fingerprint of the data on which the metric was measured, or None if the checkpoint does not record it."""
    mode: str


class _Score(NamedTuple):
    step: int
    metric: str
    value: float
    group: _Group


def read_progress_by_step(run: RunFolder) -> ProgressByStep:
    """Reads the progress of each of the run's checkpoints."""
    saved: dict[int, Progress | None] = {}
    for step in run.steps():
        try:
            saved[step] = run.progress(step) if run.is_own(step) else None
        except UserError:
            saved[step] = None
    return saved


def rank(run: RunFolder, config: CheckpointConfig, saved: ProgressByStep) -> Ranking:
    """Ranks the latest checkpoint that has `checkpoint.best_metric`, together with all that are comparable to it."""
    scores = _score_checkpoints(run, config, saved)
    with_metric = [score for score in scores if config.best_metric is None or score.metric == config.best_metric]
    if not with_metric:
        return Ranking(config.best_metric or "the validation loss", {})
    latest = max(with_metric, key=lambda score: score.step)
    # A checkpoint that does not record its data is assumed to be comparable if its metric has the same name.
    on_unknown_data = _Group(latest.metric, None, latest.group.mode)
    comparable = [score for score in scores if score.group in (latest.group, on_unknown_data)]
    return Ranking(latest.metric, {score.step: score.value for score in _best_first(comparable)})


def find_best(run: RunFolder, config: CheckpointConfig, saved: ProgressByStep) -> set[int]:
    """Returns the steps of the `checkpoint.keep_best` best checkpoints in each group of comparable ones."""
    if not config.keep_best:
        return set()
    steps_by_group = collections.defaultdict(list)
    for score in _best_first(_score_checkpoints(run, config, saved)):
        steps_by_group[score.group].append(score.step)
    best = set()
    for steps in steps_by_group.values():
        best.update(steps[: config.keep_best])
    return best


def find_expired(run: RunFolder, config: CheckpointConfig, saved: ProgressByStep) -> list[int]:
    """Returns the steps to delete: those that are not among the latest or the best, and do not end a stage."""
    readable = _readable(saved)
    steps = list(readable)
    if not steps:
        return []
    if readable[steps[-1]].skipped_in_a_row:  # the run may be diverging, so an older step may be the only way back
        return []
    best = find_best(run, config, saved)
    older = steps[: -config.keep]
    return [step for step in older if step not in best and not readable[step].ends_stage]


def choose_step(
    ref: object,
    run: RunFolder,
    steps: list[int],
    asked: Step,
    find_damage: Callable[[int], str | None],
    read_checkpoints: Callable[[], ProgressByStep],
) -> int:
    """Returns the one of `steps` that `asked` means, after checking that its checkpoint is not damaged.

    The two functions are arguments because, for a remote run, they download what they need. `ref` names the run.
    """
    if not steps:
        raise UserError(f"{ref} has no checkpoint yet. Train it further first.")
    if asked is None:
        return _latest_undamaged(ref, steps, find_damage)

    listing = ", ".join(map(str, steps))
    if asked == "best":
        ranking = rank(run, run.config().checkpoint, read_checkpoints())
        if ranking.best_step is None:
            raise UserError(f"{ref} logged {ranking.metric} at none of its steps. Give --step one of {listing}.")
        step = ranking.best_step
    else:
        step = asked
    if step not in steps:
        raise UserError(f"{ref} has no step {step}. Its steps: {listing}.")
    damage = find_damage(step)
    if damage:
        raise UserError(f"Step {step} of {ref} is damaged ({damage}). Give --step another of {listing}.")
    return step


def _latest_undamaged(ref: object, steps: list[int], find_damage: Callable[[int], str | None]) -> int:
    for step in reversed(steps):
        damage = find_damage(step)
        if not damage:
            return step
        log.warning("The checkpoint of step %d in %s is damaged (%s), so it is skipped.", step, ref, damage)
    raise UserError(f"Every checkpoint of {ref} is damaged. Restore one from a copy, or start again with --fresh.")


def _readable(saved: ProgressByStep) -> dict[int, Progress]:
    """Returns the checkpoints whose progress is known, from the earliest to the latest."""
    return {step: progress for step, progress in sorted(saved.items()) if progress is not None}


def _score_checkpoints(run: RunFolder, config: CheckpointConfig, saved: ProgressByStep) -> list[_Score]:
    """Scores each checkpoint by the first of these metrics that it has:

    1. `checkpoint.best_metric` as it is now. Its default is the loss on the first validation set, or its reward.
    2. `checkpoint.best_metric` as it was when the checkpoint was saved.
    3. That default, but only if no checkpoint has the first. So a misspelt name never deletes a good checkpoint.
    """
    readable = _readable(saved)
    metrics_by_step = _read_metrics(run, config, readable)
    current_metric = config.best_metric or _latest_main_result(metrics_by_step)
    current_mode = "max" if config.best_mode == "max" else "min"  # an imported run's is still auto
    if not config.best_metric:
        current_mode = _mode_of(current_metric, current_mode)
    current_is_logged = any(current_metric in metrics for metrics in metrics_by_step.values())

    scores = []
    for step, progress in readable.items():
        metrics = metrics_by_step[step]
        main_result = next(iter(list_main_results(metrics)), None)
        mode_then = progress.best_mode if progress.best_metric else _mode_of(main_result, progress.best_mode)
        candidates: list[tuple[str | None, str]] = [
            (current_metric, current_mode),
            (progress.best_metric or main_result, mode_then),
        ]
        if not current_is_logged:
            candidates.append((main_result, _mode_of(main_result, "min")))
        for metric, mode in candidates:
            if metric and metric in metrics:
                scores.append(_Score(step, metric, metrics[metric], _find_group(metric, mode, progress)))
                break
    return scores


def _find_group(metric: str, mode: str, progress: Progress) -> _Group:
    data_name, _, quantity = metric.rpartition("/")  # for example, "val/dev" and "loss"
    data = progress.measured_on.get(data_name)
    if data and metric.startswith("val/"):
        return _Group(f"val/{quantity}", data, mode)
    return _Group(metric, data, mode)


def _read_metrics(
    run: RunFolder, config: CheckpointConfig, checkpoints: Mapping[int, Progress]
) -> dict[int, dict[str, float]]:
    """Returns the metrics of each checkpoint's step.

    A checkpoint stores its own. But if an interrupt came before the validation, the resume validates that step later,
    and only metrics.jsonl has the result.
    """
    metrics_by_step = {step: dict(progress.metrics) for step, progress in checkpoints.items()}
    prefix = (config.best_metric or "val/").partition("/")[0]
    for record in read_lines(run.metrics, containing=prefix):
        if record["step"] in metrics_by_step:
            metrics_by_step[record["step"]] |= {name: value for name, value in record.items() if value is not None}
    return metrics_by_step


def list_main_results(names: Collection[str]) -> list[str]:
    """Returns the names of the form `val/SET/loss`. GRPO has no such loss, and `val/SET/reward` takes its place."""
    return fnmatch.filter(names, "val/*/loss") or fnmatch.filter(names, f"val/*/{REWARD}")


def _mode_of(main_result: str | None, mode_of_loss: str) -> str:
    return "max" if main_result and main_result.endswith(REWARD) else mode_of_loss


def _latest_main_result(metrics_by_step: dict[int, dict[str, float]]) -> str | None:
    """Returns the name of the first main result of the latest checkpoint that has any."""
    for metrics in reversed(metrics_by_step.values()):
        for name in list_main_results(metrics):
            return name
    return None


def _best_first(scores: Iterable[_Score]) -> list[_Score]:
    return sorted(scores, key=lambda score: -score.value if score.group.mode == "max" else score.value)
