"""Turns a budget of tokens or minutes into a number of steps, and lays a total number of steps over the stages."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence

from jaxlm.config import Config, Stage, updated
from jaxlm.config.run import LENGTHS
from jaxlm.config.values import flag
from jaxlm.errors import UserError
from jaxlm.runs.progress import Progress

log = logging.getLogger(__name__)


def keep_one_length(flags: Mapping[str, object]) -> dict[str, object]:
    """A flag that sets the length, such as --train.tokens, resets any other kind of length that the config has."""
    given = [name for name in LENGTHS if flags.get(name) is not None]
    if len(given) > 1:
        raise UserError(f"{flag(given[1])} and {flag(given[0])} both set the length of the run. Give one of them.")
    if not given:
        return dict(flags)
    return {**flags, **{name: None for name in LENGTHS[1:] if name not in given}}


def with_total_steps(config: Config, total: int) -> tuple[Config, tuple[Stage, ...]]:
    """Makes the whole run `total` steps long, by stretching its last stage or by ending it in an earlier one.

    Returns the new config, and all the original stages if some were cut off.
    """
    stages: list[Stage] = []
    remaining = total
    for number, stage in enumerate(config.stages, start=1):
        if not stage.steps:
            raise UserError(f"Stage {number} is not given in steps. Use --train.stop-at, or edit the config.")
        steps = remaining if number == len(config.stages) else min(remaining, stage.steps)
        if steps != stage.steps:
            stage = dataclasses.replace(stage, steps=steps, epochs=None)
        stages.append(stage)
        remaining -= steps
        if not remaining:
            break
    is_cut = len(stages) < len(config.stages)
    if is_cut:
        log.info("The run ends at step %d, in stage %d of %d.", total, len(stages), len(config.stages))
    return updated(config, {"stages": stages, "train.steps": total}), config.stages if is_cut else ()


def steps_for_budget(config: Config, stored: Config | None, progress: Progress) -> int | None:
    """The total steps for `train.tokens` or `train.minutes`. None if there is no budget, or it has to be timed first.

    `stored` is the config of the checkpoint that the run continues from.
    """
    tokens = config.train.tokens
    minutes = config.train.minutes
    if stored and _has_same_step_sizes(config, stored):
        if minutes and stored.train.minutes and not progress.before_first_step:
            if minutes == stored.train.minutes:
                return stored.train.steps
            if not config.stages:
                return max(round(stored.train.steps * minutes / stored.train.minutes), 1)
        if tokens and tokens == stored.train.tokens and len(config.all_stages) == len(stored.all_stages):
            return stored.train.steps
    if not tokens:
        return None
    if stored and not progress.before_first_step:
        remaining = tokens - tokens_spent(stored, progress)
        return last_step_of_budget(config, remaining, _step_sizes(config), progress.step)
    return last_step_of_budget(config, tokens, _step_sizes(config))


def last_step_of_budget(config: Config, budget: float, step_costs: Sequence[float], first_step: int = 0) -> int:
    """The step that uses up a budget, which is spent from `first_step` on. `step_costs` has a step's cost by stage."""
    step = first_step
    stage_end = 0
    for length, cost in zip(config.lengths[:-1], step_costs, strict=False):
        stage_end += length
        steps_in_stage = max(stage_end - step, 0)
        if math.ceil(budget / cost) <= steps_in_stage:
            break
        budget -= steps_in_stage * cost
        step += steps_in_stage
    else:  # the last stage takes whatever is left
        cost = step_costs[-1]
    return max(step + max(math.ceil(budget / cost), 0), 1)


def tokens_spent(config: Config, progress: Progress) -> int:
    """The tokens, including padding, that a run has used of its budget. Old checkpoints do not record them."""
    return progress.spent_tokens or _tokens_in_first_steps(config, progress.step)


def estimate_seconds_spent(stored: Config, progress: Progress) -> float:
    """The part of `train.minutes` that a run has used, judging by the share of its tokens that it has trained on."""
    spent = tokens_spent(stored, progress)
    remaining = _tokens_in_first_steps(stored, stored.train.steps) - _tokens_in_first_steps(stored, progress.step)
    return 60 * (stored.train.minutes or 0) * spent / (spent + max(remaining, 0))


def _tokens_in_first_steps(config: Config, steps: int) -> int:
    sizes = _step_sizes(config)
    tokens = 0
    for length, size in zip(config.lengths[:-1], sizes, strict=False):
        steps_in_stage = min(length, steps)
        tokens += steps_in_stage * size
        steps -= steps_in_stage
    return tokens + steps * sizes[-1]


def _step_sizes(config: Config) -> list[int]:
    return [stage.step_tokens for stage in config.in_each_stage()]


def _has_same_step_sizes(config: Config, other: Config) -> bool:
    """Compares the stages that both configs have."""
    return all(size == other_size for size, other_size in zip(_step_sizes(config), _step_sizes(other), strict=False))
