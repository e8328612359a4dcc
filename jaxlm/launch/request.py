"""Decides which folder a command trains in, and keeps other trainers out of it."""

import contextlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlm.config import Config, updated
from jaxlm.config.values import dotted
from jaxlm.errors import UserError
from jaxlm.files import local
from jaxlm.runs import artifacts
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.locating import is_remote

log = logging.getLogger(__name__)


def sweep_trial() -> str | None:
    """The id that a W&B sweep's agent has given this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def place(config: Config | None, overrides: Mapping[str, Any]) -> tuple[RunFolder, dict[str, Any]]:
    """The run folder, and the overrides by dotted name, with those that a URL or a sweep implies."""
    overrides = dotted(overrides)
    asked = updated(config or Config(), overrides)
    folder, mirror = asked.run_dir, asked.checkpoint.mirror
    if folder is None and config is None and asked.branch_from:
        raise UserError("A branch needs a folder of its own. Name one with --run-dir.")
    if folder is None and config is None and mirror:
        folder = mirror
    if folder and is_remote(folder):
        if not folder.startswith(artifacts.SCHEME):
            mirror = overrides["checkpoint.mirror"] = folder
        folder = f"runs/{folder.rstrip('/').rpartition('/')[2].partition(':')[0]}"
    folder = folder or f"runs/{asked.name}"
    if trial := sweep_trial():
        suffix = f"-{os.environ['WANDB_SWEEP_ID']}/{trial}"
        folder = folder.rstrip("/") + suffix
        overrides["wandb.project"] = os.environ.get("WANDB_PROJECT") or asked.wandb.project
        overrides["checkpoint.mirror"] = mirror and mirror.rstrip("/") + suffix
    run = RunFolder(local(folder))
    run.require_run_or_vacant()
    return run, overrides


class Lock(contextlib.ExitStack):
    """Keeps other trainers out: of an existing run from the start, and of a new one once nothing can refuse it."""

    def __init__(self, run: RunFolder, fresh: bool) -> None:
        super().__init__()
        if fresh and run.is_run() and Path.cwd().is_relative_to(run.path.resolve()):
            raise UserError(f"--fresh would rename {run.path.resolve()}, which you are in. Run it from outside.")
        self._run, self._fresh, self._existed = run, fresh, False

    def take_if_run(self) -> None:
        self.close()
        self._existed = self._run.is_run()
        if self._existed:
            self.enter_context(self._run.locked())

    def claim(self) -> None:
        if self._fresh and self._existed:
            log.info("The earlier run is now in %s.", self._run.set_aside())
        if self._fresh or not self._existed:
            self.close()
            self.enter_context(self._run.locked())
            if self._run.is_run():
                raise UserError(f"Another process has trained in {self._run.path} in the meantime. Try again.")
