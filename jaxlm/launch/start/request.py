"""What was asked for, and the folder that it is to happen in."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxlm.config import Config, load_config, updated
from jaxlm.config.values import flatten_changes, without_secrets
from jaxlm.data.readers.items import OWN_DATA
from jaxlm.errors import UserError
from jaxlm.files import local
from jaxlm.launch.start.own_code import OwnCode
from jaxlm.runs import artifacts
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.locating import is_remote


@dataclass(frozen=True)
class Request:
    config: Config | None
    overrides: dict[str, Any]
    """By dotted name, with those that a URL, a sweep or `data=` implies."""
    run: RunFolder
    code: OwnCode
    fresh: bool
    allow_changes: bool
    smoke: bool

    @functools.cached_property
    def asked(self) -> Config:
        return self.preview(self.config or Config())

    def preview(self, config: Config) -> Config:
        """With the overrides, to read where a run lies and where it starts. Only `resolve` makes a run's config."""
        return updated(config, self.overrides)


def make_request(
    config: Config | str | Path | None,
    overrides: Mapping[str, object] | None,
    code: OwnCode | None = None,
    *,
    fresh: bool = False,
    allow_changes: bool = False,
    smoke: bool = False,
) -> Request:
    if not isinstance(config, Config | str | Path | None):
        raise UserError(
            f"config is a Config, a file or a preset, and not a {type(config).__name__}. Settings go second."
        )
    config = load_config(config) if isinstance(config, str | Path) else config
    config, code = config and updated(config, {}), code or OwnCode()
    overrides = {name: without_secrets(name, value) for name, value in flatten_changes(overrides or {}).items()}
    if code.items is not None:
        if overrides.get("data.train"):
            raise UserError("data= and data.train both say what to train on. Give one of them.")
        overrides["data.train"] = (OWN_DATA,)
    folder, implied = _choose_folder(updated(config or Config(), overrides), has_config=config is not None)
    return Request(config, overrides | implied, RunFolder(local(folder)), code, fresh, allow_changes, smoke)


def sweep_trial() -> str | None:
    """The id that a W&B sweep's agent has given this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def _choose_folder(asked: Config, has_config: bool) -> tuple[str, dict[str, str | None]]:
    """The run folder, and the settings that a URL in its place or a sweep implies."""
    folder, mirror = asked.run_dir, asked.checkpoint.mirror
    implied: dict[str, str | None] = {}
    if folder is None and not has_config:
        if asked.branch_from:
            raise UserError("A branch needs a folder of its own. Name one with --run-dir.")
        folder = mirror
    if folder and is_remote(folder):
        if not folder.startswith(artifacts.SCHEME):
            mirror = implied["checkpoint.mirror"] = folder
        folder = f"runs/{folder.rstrip('/').rpartition('/')[2].partition(':')[0]}"
    folder = folder or f"runs/{asked.name}"
    if trial := sweep_trial():
        suffix = f"-{os.environ['WANDB_SWEEP_ID']}/{trial}"
        folder = folder.rstrip("/") + suffix
        implied["wandb.project"] = os.environ.get("WANDB_PROJECT") or asked.wandb.project
        implied["checkpoint.mirror"] = mirror and mirror.rstrip("/") + suffix
    return folder, implied
