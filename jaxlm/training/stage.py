"""What the trainer is given for each stage of a run."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxlm.config import Config, KernelConfig
from jaxlm.data.batch import Batch
from jaxlm.data.corpus import AnyCorpus, Places, ValidationSet
from jaxlm.models.base import LanguageModel
from jaxlm.models.execution import Execution, choose_execution, inference_workloads
from jaxlm.optimizers.schedule import Schedule
from jaxlm.parallel.devices import DTYPES, peak_flops
from jaxlm.parallel.hosts import is_multihost
from jaxlm.parallel.mesh import from_local_rows, local_rows
from jaxlm.runs.progress import Progress


@dataclass(frozen=True, eq=False)
class DevicePlan:
    """How a config runs on this machine."""

    model: LanguageModel
    """Shapes alone."""
    mesh: Mesh
    micro_batch_size: int
    flops_per_token: int = 0
    step_bytes: int = 0
    """An estimate, for each device."""
    free_bytes: float = math.inf
    """What each device had free when the plan was made."""
    smaller: Callable[[], "DevicePlan | None"] = lambda: None
    """Gives the plan to try next if the compiled step does not fit."""
    kernels: KernelConfig = dataclasses.field(default_factory=KernelConfig)
    """Those that were asked for."""

    @property
    def precision(self) -> str:
        return next(name for name, dtype in DTYPES.items() if dtype == self.model.execution.dtype)

    @property
    def stamp(self) -> dict[str, Any]:
        """What `Progress` records of it."""
        remat = self.model.execution.remat
        return {"micro_batch_size": self.micro_batch_size, "remat": remat, "precision": self.precision}

    @functools.cached_property
    def inference_execution(self) -> Execution:
        """For samples and callbacks, whose rows are not training's. A CPU decodes ten times slower in 16 bits."""
        training, device = self.model.execution, self.mesh.local_devices[0]
        dtype = "float32" if training.on_cpu else training.dtype
        configs = [member.config for member in (self.model, *self.model.ensemble)]
        return choose_execution(configs, inference_workloads(self.model.config), self.kernels, dtype, device)

    @property
    def peak_flops(self) -> float:
        return peak_flops(list(self.mesh.devices.flat), jnp.dtype(self.model.execution.dtype))


@dataclass(frozen=True)
class ActiveStage:
    """A stage, with its settings final, its data open and its place in the run known."""

    index: int
    config: Config
    start: int
    stop: int
    """The steps done before it, and at its end."""
    data: str
    """The fingerprint under which `Progress` keeps the position."""
    end: int
    """The position at which the data ends, if the stage is given in epochs."""
    step_tokens: int
    """What a step takes of a budget."""
    corpus: AnyCorpus
    validation: dict[str, ValidationSet]
    plan: DevicePlan
    schedule: Schedule
    optimizer: str
    """Its kind, or the name of the user's own."""
    reset_optimizer: bool
    stamp: dict[str, Any]
    """The fields of `Progress` that are the same after each of its steps, besides the plan's."""
    description: str = ""
    """For the log, as the stage begins."""

    @property
    def last_step(self) -> int:
        """Where this invocation leaves it."""
        return min(self.stop, self.config.train.last_step)

    @property
    def local_rows(self) -> range:
        return local_rows(self.plan.mesh, self.config.train.batch_size)

    def position(self, progress: Progress) -> int:
        return progress.positions.get(self.data, 0)

    def read_on(self, progress: Progress) -> None:
        """Has the data go on from where the run stands in it."""
        self.corpus.read_on(Places(progress.bookmarks, progress.restarts), self.position(progress))

    def note_places(self, progress: Progress) -> Progress:
        """For a checkpoint, or for the next stage."""
        places = self.corpus.places_at(self.position(progress))
        return dataclasses.replace(progress, bookmarks=places.bookmarks, restarts=places.restarts)

    def open_batches(self, progress: Progress) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        """This host's rows of each step that is left."""
        position, batch_size = self.position(progress), self.config.train.batch_size
        end = min(self.end, position + (self.last_step - progress.step) * batch_size)
        return self.corpus.batches(position, end, batch_size, self.local_rows)

    def place(self, rows: Batch, step: int) -> Batch:
        """This host's rows as its part of the step's batch."""
        first = self.local_rows.start * len(rows.tokens) // len(self.local_rows)
        rows = rows.with_seeds(self.config.train.seed, step, first)
        return from_local_rows(rows, self.plan.mesh) if is_multihost() else rows

    def advance(self, progress: Progress) -> Progress:
        rows = min(self.config.train.batch_size, self.end - self.position(progress))
        return dataclasses.replace(
            progress,
            step=progress.step + 1,
            spent_tokens=progress.spent_tokens + self.step_tokens,
            positions=progress.positions | {self.data: self.position(progress) + rows},
            stage=self.index,
            stage_rows=rows + (progress.stage_rows if progress.stage == self.index else 0),
            ends_stage=progress.step + 1 == self.stop,
            **self.stamp,
            **self.plan.stamp,
        )
