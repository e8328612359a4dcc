"""What the user asked for: a config, flags, their own code, and the run folder."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flax import nnx

from jaxlm.config import Config, load_config, updated
from jaxlm.config.run import DEFAULT_CONFIG
from jaxlm.config.values import flatten_changes, without_secrets
from jaxlm.data.readers.files import DataFile
from jaxlm.data.readers.items import OWN_DATA, Indexable, Items
from jaxlm.errors import UserError
from jaxlm.files import local
from jaxlm.inference.scorers import name_scorer
from jaxlm.losses.sums import LossFunction
from jaxlm.models.building import ModelBuilder
from jaxlm.objectives import builtin_objective
from jaxlm.objectives.base import Objective, UserObjective
from jaxlm.optimizers.update import Optimizer
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.locating import ARTIFACT_SCHEME, is_remote
from jaxlm.training.run import Callback

IN_PYTHON = "python:"
"""The prefix of a scorer's entry that stands for a function."""
_SCORER_SETTINGS = ("validation.score", "objective.reward")


@dataclass(frozen=True)
class UserCode:
    """The Python objects that a caller passes to `jaxlm.train`. A run folder records their names, not their code."""

    model: ModelBuilder | None = None
    objective: LossFunction | None = None
    optimizer: Optimizer | None = None
    data: Indexable | None = None
    callbacks: Sequence[Callback] = ()
    validation: Indexable | None = None
    scorers: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    """The functions among the scorers and rewards, by the entries that stand for them in the config."""

    def __post_init__(self) -> None:
        _require_function("model", self.model, "lambda config: MyModel(config)")
        _require_function("optimizer", self.optimizer, "lambda lr: optax.lion(lr)")
        _require_function("objective", self.objective, "lambda model, batch: jaxlm.LossSums(loss, count)")
        if not isinstance(self.callbacks, Sequence) or not all(hasattr(callback, "due") for callback in self.callbacks):
            raise UserError("callbacks= takes a list of callbacks, such as [jaxlm.every(100, my_function)].")

    @functools.cached_property
    def items(self) -> list[Items]:
        given = {"data": self.data, "validation": self.validation}
        return [Items(data, name) for name, data in given.items() if data is not None]

    @property
    def names(self) -> dict[str, str]:
        """The qualified name of each object that affects the weights, as in `{"objective": "my_script.my_loss"}`."""
        arguments = {"model": self.model, "objective": self.objective, "optimizer": self.optimizer, "data": self.data}
        return {argument: _qualified_name(value) for argument, value in arguments.items() if value is not None}

    def choose_objective(self, config: Config) -> Objective:
        if self.objective is None:
            return builtin_objective(config.objective)
        return UserObjective(self.objective)

    def optimizer_kind(self, config: Config) -> str:
        """The label under which a checkpoint stores the optimizer's state."""
        if self.optimizer is None:
            return config.optimizer.kind
        return f"own {without_module(self.names['optimizer'])}"


def _require_function(argument: str, value: object, example: str) -> None:
    if value is not None and (isinstance(value, nnx.Module) or not callable(value)):
        raise UserError(f"{argument}= takes a function, such as {example}, and not a {type(value).__name__}.")


def _qualified_name(value: Any) -> str:
    while isinstance(value, functools.partial):
        value = value.func
    if not hasattr(value, "__qualname__"):  # an instance is named by its class
        value = type(value)
    return f"{value.__module__}.{value.__qualname__}"


def without_module(qualified_name: str) -> str:
    return qualified_name.rpartition(".")[2]


@dataclass(frozen=True)
class Request:
    config: Config | None
    """From --config. None if the settings are to come from the run folder, or from the defaults."""
    overrides: dict[str, Any]
    """The flags by dotted name, with the settings that a URL, a W&B sweep or `data=` implies."""
    config_with_flags: Config
    """The config, or the defaults, with the flags. It says where to look for a run. The run's config may differ."""
    folder: RunFolder
    code: UserCode
    fresh: bool
    allow_changes: bool
    smoke: bool

    @property
    def is_fine_tune(self) -> bool:
        """Whether the command names pretrained weights, and data to train them on."""
        config = self.config_with_flags
        return bool(config.init_from and config.data.train) and not (config.from_scratch or config.branch_from)

    def with_flags(self, config: Config) -> Config:
        """Applies the flags to another config, such as a stored one."""
        if config is (self.config or DEFAULT_CONFIG):
            return self.config_with_flags
        return updated(config, self.overrides)


def make_request(
    config: Config | str | Path | None,
    overrides: Mapping[str, object] | None,
    code: UserCode | None = None,
    *,
    fresh: bool = False,
    allow_changes: bool = False,
    smoke: bool = False,
) -> Request:
    if isinstance(config, str | Path):
        config = load_config(config)
    elif isinstance(config, Config):
        config = updated(config, {})  # checks the types and ranges of a config that was made in Python
    elif config is not None:
        raise UserError(
            f"config must be a Config, a file or a preset, not a {type(config).__name__}. "
            "Pass single settings as the second argument."
        )
    code = code or UserCode()
    flags = {name: without_secrets(name, value) for name, value in flatten_changes(overrides or {}).items()}
    functions: dict[str, Callable[..., Any]] = {}
    for setting in flags.keys() & _SCORER_SETTINGS:
        flags[setting] = _name_scorer_functions(flags[setting], functions)
    code = dataclasses.replace(code, scorers=functions)
    for items in code.items:
        setting = "data.train" if items.entry == OWN_DATA else "data.validation"
        if flags.get(setting):
            raise UserError(f"{items.name}= and {setting} both name the data. Give one of them.")
        flags[setting] = (items.entry,)

    settings = updated(config or DEFAULT_CONFIG, flags)
    if config is None and settings.init_from and not settings.from_scratch and "name" not in flags:
        flags |= _name_after_data(settings)
        settings = updated(settings, flags)
    folder, implied = _choose_folder(settings, has_config=config is not None)
    if implied:
        settings = updated(settings, implied)
    return Request(config, flags | implied, settings, RunFolder(local(folder)), code, fresh, allow_changes, smoke)


def _name_scorer_functions(scorers: object, functions: dict[str, Callable[..., Any]]) -> list[object]:
    """A config holds no code. So each function moves to `functions`, under an entry such as `python:is_polite`."""
    entries: list[object] = []
    for scorer in scorers if isinstance(scorers, list | tuple) else [scorers]:
        if callable(scorer):
            entry = IN_PYTHON + name_scorer(scorer)
            if functions.setdefault(entry, scorer) is not scorer:
                raise UserError(f"Two functions among the scorers are called {name_scorer(scorer)}. Rename one.")
            entries.append(entry)
        elif scorer is not None:
            entries.append(scorer)
    return entries


def _name_after_data(settings: Config) -> dict[str, str]:
    """A fine-tune on data/tickets.jsonl is called `tickets`. A name has only letters, digits, `.`, `_` and `-`."""
    if not settings.data.train or settings.run_dir:
        return {}
    entry = settings.data.train[0]
    location = entry.split(":")[1] if entry.startswith("hf:") and "://" not in entry else entry
    stem = DataFile(re.sub(r"[*?].*|@[\d.]+$", "", location).rstrip("/"), "").name.stem
    name = re.sub(r"[^\w.-]+", "-", stem).strip(".-")
    return {"name": name} if name else {}


def sweep_trial() -> str | None:
    """The run id that the agent of a W&B sweep has given this process, if there is one."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def _choose_folder(settings: Config, has_config: bool) -> tuple[str, dict[str, str | None]]:
    """Returns the local run folder, and any settings that follow from it.

    For example, `--run-dir s3://bucket/smol` trains in `runs/smol`, and sets `checkpoint.mirror` to the URL.
    """
    folder = settings.run_dir
    mirror = settings.checkpoint.mirror
    implied: dict[str, str | None] = {}
    if folder is None and not has_config:
        if settings.branch_from:
            raise UserError("A branch needs a folder of its own. Name one with --run-dir.")
        folder = mirror
    if folder and is_remote(folder):
        if not folder.startswith(ARTIFACT_SCHEME):
            mirror = folder
            implied["checkpoint.mirror"] = mirror
        last_part = folder.rstrip("/").rpartition("/")[2]
        folder = f"runs/{last_part.partition(':')[0]}"  # an artifact's name ends in :VERSION
    if not folder:
        folder = f"runs/{settings.name}"

    trial = sweep_trial()
    if trial:  # each trial gets a folder and a mirror of its own
        suffix = f"-{os.environ['WANDB_SWEEP_ID']}/{trial}"
        folder = folder.rstrip("/") + suffix
        implied["wandb.project"] = os.environ.get("WANDB_PROJECT") or settings.wandb.project
        implied["checkpoint.mirror"] = mirror.rstrip("/") + suffix if mirror else None
    return folder, implied
