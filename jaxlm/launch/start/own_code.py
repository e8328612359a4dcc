"""What a caller passes to `train` in Python. A run folder records only its names, and is never imported from."""

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flax import nnx

from jaxlm.config import Config
from jaxlm.convert.bases import FrozenRef, read_frozen_models
from jaxlm.data.readers.items import OWN_DATA, Indexable, Items
from jaxlm.errors import UserError
from jaxlm.models.own import ModelBuilder
from jaxlm.objectives.base import Objective
from jaxlm.optimizers.update import Optimizer
from jaxlm.runs.description import Description
from jaxlm.runs.folder import RunFolder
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
