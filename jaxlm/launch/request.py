"""What was asked for, and the folder that it is to happen in.

What a caller passes to `train` in Python. A run folder records only its names, and is never imported from.
"""

import collections
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flax import nnx

from jaxlm.config import Config, load_config, updated
from jaxlm.config.values import flatten_changes, without_secrets
from jaxlm.convert.from_run import FrozenRef, read_frozen_models
from jaxlm.data.readers.items import OWN_DATA, Indexable, Items
from jaxlm.errors import UserError
from jaxlm.files import local
from jaxlm.models.building import ModelBuilder
from jaxlm.objectives.base import Objective
from jaxlm.optimizers.update import Optimizer
from jaxlm.runs.folder import Description, RunFolder
from jaxlm.runs.locating import ARTIFACT_SCHEME, is_remote
from jaxlm.training.run import Callback


@dataclass(frozen=True)
class OwnCode:
    model: ModelBuilder | None = None
    objective: Objective | None = None
    optimizer: Optimizer | None = None
    data: Indexable | None = None
    callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        forms = {"model": "lambda config: MyModel(config)", "optimizer": "lambda lr: optax.lion(lr)"}
        for name, form in (forms | {"objective": "lambda model, batch: jaxlm.LossSums(loss, count)"}).items():
            value = getattr(self, name)
            if value is not None and (isinstance(value, nnx.Module) or not callable(value)):
                raise UserError(f"{name}= takes a function, such as {form}, and not a {type(value).__name__}.")
        for name, ref in getattr(self.objective, "frozen_models", {}).items():
            if not (name.isidentifier() and isinstance(ref, str | Path)):
                raise UserError(f"frozen_models maps argument names to paths or Hub ids, and its {name!r} does not.")
        if not isinstance(self.callbacks, Sequence) or not all(hasattr(one, "due") for one in self.callbacks):
            raise UserError("callbacks= takes a list of callbacks, such as [jaxlm.every(100, my_function)].")

    @functools.cached_property
    def items(self) -> Items | None:
        return None if self.data is None else Items(self.data)

    @property
    def names(self) -> dict[str, str]:
        """The qualified name of each object that decides the result, by its argument."""
        given = {"model": self.model, "objective": self.objective, "optimizer": self.optimizer, "data": self.data}
        return {argument: _name_of(value) for argument, value in given.items() if value is not None}

    @property
    def frozen_models(self) -> list[FrozenRef]:
        return [FrozenRef(name, str(ref)) for name, ref in getattr(self.objective, "frozen_models", {}).items()]

    def optimizer_kind(self, config: Config) -> str:
        """What a checkpoint says that its optimizer's state belongs to."""
        return config.optimizer.kind if self.optimizer is None else f"own {_short(self.names['optimizer'])}"

    def require_given(self, folder: RunFolder, stored: Description, config: Config) -> None:
        """Refuses to go on without what the run was trained with. A branch may take files in place of its data."""
        missing = {argument: name for argument, name in stored.code.items() if argument not in self.names}
        if OWN_DATA not in config.data.train:
            missing.pop("data", None)
        if missing:
            arguments = ", ".join(f"{argument}=<{name}>" for argument, name in missing.items())
            raise UserError(
                f"{folder.path} was trained with code of its own, which a run folder does not hold. "
                f"Go on from Python, and pass it again: jaxlm.train(..., {arguments})."
            )

    def changes_from(self, folder: RunFolder, stored: Description) -> dict[str, tuple[str, str]]:
        """A function may move to another module. Data is told by its content, and not by its type."""
        before = collections.defaultdict(lambda: "jaxlm's own", stored.code)
        changes = {
            f"{argument}=": (before[argument], name)
            for argument, name in self.names.items()
            if argument != "data" and _short(before[argument]) != _short(name)
        }
        frozen = list(read_frozen_models(folder))
        if stored.config.objective.kind == "cross_entropy" and set(frozen) != set(self.frozen_models):
            changes["frozen_models="] = (str(dict(frozen)), str(dict(self.frozen_models)))
        return changes


def _name_of(value: object) -> str:
    while isinstance(value, functools.partial):
        value = value.func
    named: Any = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def _short(name: str) -> str:
    return name.rpartition(".")[2]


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
        if not folder.startswith(ARTIFACT_SCHEME):
            mirror = implied["checkpoint.mirror"] = folder
        folder = f"runs/{folder.rstrip('/').rpartition('/')[2].partition(':')[0]}"
    folder = folder or f"runs/{asked.name}"
    if trial := sweep_trial():
        suffix = f"-{os.environ['WANDB_SWEEP_ID']}/{trial}"
        folder = folder.rstrip("/") + suffix
        implied["wandb.project"] = os.environ.get("WANDB_PROJECT") or asked.wandb.project
        implied["checkpoint.mirror"] = mirror and mirror.rstrip("/") + suffix
    return folder, implied
