"""Applies what was typed to a config, and settles the paths and lengths that follow from it."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from jaxlm.config import Config, Stage, updated
from jaxlm.config.values import flag
from jaxlm.data.sources import make_absolute
from jaxlm.errors import UserError

log = logging.getLogger(__name__)

_SOURCES = ("data.train", "data.validation")


def apply_overrides(base: Config, overrides: Mapping[str, Any], counted: Config | None = None) -> Config:
    """`counted` is an earlier config of the same run, which knows how many steps its epochs came to."""
    if "train.steps" in overrides:
        if overrides.get("train.epochs") is not None:
            raise UserError("--train.epochs and --train.steps both set the length of the run. Give one of them.")
        overrides = {**overrides, "train.epochs": None}
    config = updated(base, overrides)
    paths = _anchored({"data.train": config.data.train, "data.validation": config.data.validation})
    stages = [dataclasses.replace(stage, settings=_anchored(stage.settings)) for stage in config.stages]
    config = updated(config, paths | {"stages": stages})

    lengths, known = config.lengths, counted.lengths if counted else []
    for index, (stage, steps) in enumerate(zip(config.all_stages, known, strict=False)):
        lengths[index] = steps if stage.epochs else lengths[index]
    if config.stages and "train.steps" in overrides:
        return _ending_at(config.with_lengths(lengths), config.train.steps)
    return config.with_lengths(lengths)


def require_effect(config: Config, overrides: Mapping[str, Any], first_stage: int) -> None:
    """Points out what was typed, and would change nothing."""
    for name in overrides:
        if name.startswith("adapter.") and name != "adapter.kind" and config.adapter.kind == "none":
            raise UserError(f"{flag(name)} is for an adapter, and there is none. Add --adapter.kind lora or prompt.")
        for index, stage in enumerate(config.stages):
            if index >= first_stage and name in stage.settings:
                log.warning("Stage %d sets its own %s, so %s does not apply there.", index + 1, name, flag(name))


def _anchored(settings: Mapping[str, Any]) -> dict[str, Any]:
    def anchor(specs: Any) -> list[str]:
        return [make_absolute(str(spec)) for spec in ([specs] if isinstance(specs, str) else specs or ())]

    return {name: anchor(value) if name in _SOURCES else value for name, value in settings.items()}


def _ending_at(config: Config, total: int) -> Config:
    """`--train.steps` is always the whole length. It stretches the last stage, or cuts the one in which it falls."""
    stages: list[Stage] = []
    left = total
    for stage in config.stages:
        if not stage.steps:
            raise UserError(f"Stage {len(stages) + 1} is not given in steps. Use --train.stop-at, or edit the config.")
        steps = left if len(stages) + 1 == len(config.stages) else min(left, stage.steps)
        stages.append(stage if steps == stage.steps else dataclasses.replace(stage, steps=steps, epochs=None))
        if not (left := left - steps):
            break
    if len(stages) < len(config.stages):
        log.info("--train.steps %d ends the run in stage %d of %d.", total, len(stages), len(config.stages))
    return updated(config, {"stages": stages, "train.steps": total})
