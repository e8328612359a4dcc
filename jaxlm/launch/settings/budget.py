"""A run's length, from steps, tokens or minutes."""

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


def keep_one_length(overrides: Mapping[str, object]) -> dict[str, object]:
    """The one that is typed takes the place of any that the config has."""
    typed = [name for name in LENGTHS if overrides.get(name) is not None]
    if len(typed) > 1:
        raise UserError(f"{flag(typed[1])} and {flag(typed[0])} both set the length of the run. Give one of them.")
    return {**overrides, **{name: None for name in LENGTHS[1:] if typed and name not in typed}}


def count_steps(config: Config, stored: Config | None, progress: Progress) -> int | None:
    """Those of the config's budget. None if it has none, or if its minutes have yet to be timed."""
    tokens, minutes, sizes = config.train.tokens, config.train.minutes, _list_sizes(config)
    is_alike = stored is not None and all(x == y for x, y in zip(sizes, _list_sizes(stored), strict=False))
    if stored and minutes and stored.train.minutes and is_alike and not progress.untouched:
        if minutes == stored.train.minutes:
            return stored.train.steps
        if not config.stages:
            return max(round(stored.train.steps * minutes / stored.train.minutes), 1)
    if not tokens:
        return None
    if stored and tokens == stored.train.tokens and is_alike and len(sizes) == len(stored.all_stages):
        return stored.train.steps
    if stored and not progress.untouched:
        return spend(config, tokens - count_spent(stored, progress), sizes, progress.step)
    return spend(config, tokens, sizes)


def count_spent(config: Config, progress: Progress) -> int:
    """The tokens that a budget has paid for so far. `config` tells them where a checkpoint does not."""
    return progress.spent_tokens or _count_tokens(config, progress.step)


def estimate_seconds_spent(stored: Config, progress: Progress) -> float:
    """Of a run's minutes, by the share of its tokens that is done."""
    spent = count_spent(stored, progress)
    left = _count_tokens(stored, stored.train.steps) - _count_tokens(stored, progress.step)
    return 60 * (stored.train.minutes or 0) * spent / (spent + max(left, 0))


def spend(config: Config, budget: float, costs: Sequence[float], done: int = 0) -> int:
    """The step at which a budget is used up from step `done` on, if a step of each stage has that cost."""
    end = 0
    for index, (length, cost) in enumerate(zip(config.lengths, costs, strict=True)):
        end += length
        steps, left = max(math.ceil(budget / cost), 0), max(end - done, 0)
        if steps <= left or index + 1 == len(costs):
            break
        budget, done = budget - left * cost, done + left
    return max(done + steps, 1)


def _count_tokens(config: Config, steps: int) -> int:
    """Those of the first steps."""
    total = 0
    for length, size in zip([*config.lengths[:-1], steps], _list_sizes(config), strict=True):
        total += min(length, steps) * size
        steps -= min(length, steps)
    return total


def _list_sizes(config: Config) -> list[int]:
    return [stage.step_tokens for stage in config.in_each_stage()]


def end_at(config: Config, total: int) -> Config:
    """The total is always the whole length. It stretches the last stage, or cuts the one in which it falls."""
    if not config.stages:
        return config.with_lengths([total])
    stages: list[Stage] = []
    left = total
    for stage in config.stages:
        if not stage.steps:
            raise UserError(f"Stage {len(stages) + 1} is not given in steps. Use --train.stop-at, or edit the config.")
        steps = left if len(stages) + 1 == len(config.stages) else min(left, stage.steps)
        stages.append(stage if steps == stage.steps else dataclasses.replace(stage, steps=steps, epochs=None))
        left -= steps
        if not left:
            break
    if len(stages) < len(config.stages):
        log.info("The run ends at step %d, in stage %d of %d.", total, len(stages), len(config.stages))
    return updated(config, {"stages": stages, "train.steps": total})
