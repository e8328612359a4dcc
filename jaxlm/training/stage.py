"""What the trainer needs for one stage of a run: its settings, its data, its schedule and its plan for the devices."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxlm.config import Config, KernelConfig
from jaxlm.data.batch import Batch, map_arrays
from jaxlm.data.corpus import Corpus, ReadState, ValidationSet
from jaxlm.data.packing import Packer
from jaxlm.data.prompts import Prompt
from jaxlm.data.tasks.prompts import PromptRecords
from jaxlm.inference.rewards import Rewards
from jaxlm.models.base import LanguageModel
from jaxlm.models.execution import Execution, choose_execution, inference_workloads
from jaxlm.optimizers.schedule import Schedule
from jaxlm.parallel.devices import DTYPES, peak_flops
from jaxlm.parallel.hosts import is_multihost
from jaxlm.parallel.mesh import by_rows, from_host, from_local_rows, local_rows
from jaxlm.runs.progress import Progress

_PACKED_VALIDATION_RECORDS = 64  # validation packs at least so many together, since a small batch leaves more padding


@dataclass(frozen=True, eq=False)
class DevicePlan:
    """How a config runs on this machine: the mesh, the micro-batch size, the precision and the kernels."""

    model: LanguageModel
    """The model with shapes in place of weights, as on PyTorch's meta device. Its `execution` names the kernels."""
    mesh: Mesh
    micro_batch_size: int
    flops_per_token: int = 0
    step_bytes: int = 0
    """An estimate of the memory that a step needs on each device."""
    free_bytes: float = math.inf
    """The memory that was free on each device when the plan was made."""
    smaller: Callable[[], "DevicePlan | None"] = lambda: None
    """Returns the plan to try next if the compiled step does not fit, or None if this plan is the smallest."""
    kernels: KernelConfig = dataclasses.field(default_factory=KernelConfig)
    """The kernel settings as the user gave them, where `auto` is not yet resolved."""
    packer: Packer | None = None
    """Packs each batch of pairs, labelled texts or answers. It knows no data yet, so it has only the largest layout."""

    @property
    def precision(self) -> str:
        """The compute precision, as `train.precision` spells it: fp32, bf16 or fp16."""
        return next(name for name, dtype in DTYPES.items() if dtype == self.model.execution.dtype)

    @property
    def progress_fields(self) -> dict[str, Any]:
        """The fields of `Progress` that record this plan."""
        return {
            "micro_batch_size": self.micro_batch_size,
            "remat": self.model.execution.remat,
            "scans_layers": self.model.execution.scan_layers,
            "precision": self.precision,
        }

    @functools.cached_property
    def inference_execution(self) -> Execution:
        """The dtype and the kernels for sampling and for callbacks, whose inputs have other shapes than training's."""
        training = self.model.execution
        is_emulated = training.on_cpu and training.dtype == "float16"
        dtype = "float32" if is_emulated else training.dtype
        configs = [member.config for member in (self.model, *self.model.ensemble)]
        workloads = inference_workloads(self.model.config)
        execution = choose_execution(configs, workloads, self.kernels, dtype, self.mesh.local_devices[0])
        return dataclasses.replace(execution, deterministic=training.deterministic)

    @property
    def peak_flops(self) -> float:
        """The peak FLOP/s of the whole mesh, which is the denominator of the MFU."""
        return peak_flops(list(self.mesh.devices.flat), jnp.dtype(self.model.execution.dtype))


@dataclass(frozen=True)
class ActiveStage:
    """A stage that is ready to train: its settings are final and its data is open. Most runs have only one stage."""

    index: int
    config: Config
    start_step: int
    """The number of steps that the run has taken when the stage begins."""
    stop_step: int
    """The number of steps that the run has taken when the stage ends."""
    data_fingerprint: str
    """The fingerprint of the training data. It is the stage's key in `Progress.positions`."""
    end_row: int
    """The row at which the data ends, if the stage's length is given in epochs."""
    step_tokens: int
    """The tokens in one batch, padding included. A token budget is counted in these."""
    corpus: Corpus
    validation: dict[str, ValidationSet]
    prompts: dict[str, list[Prompt]]
    """The prompts of each validation set, if the stage scores answers to them or samples from them."""
    plan: DevicePlan
    packer: Packer | None
    """The plan's packer, with layouts that suit this stage's data."""
    schedule: Schedule
    optimizer: str
    """`optimizer.kind`, or the name of the user's own optimizer function."""
    reset_optimizer: bool
    progress_fields: dict[str, Any]
    """The fields of `Progress` that are constant during the stage. The plan's `progress_fields` has some more."""
    training_prompts: Sequence[PromptRecords] = ()
    """The records of each training source, if the model trains on its own answers to them."""
    rewards: Rewards | None = None
    description: str = ""
    """The text that is logged when the stage begins."""

    @property
    def last_step(self) -> int:
        """The step at which this invocation leaves the stage. `train.stop_at` can make it earlier than `stop`."""
        return min(self.stop_step, self.config.train.last_step)

    @property
    def local_rows(self) -> range:
        """The rows of each batch that this host works on."""
        return local_rows(self.plan.mesh, self.config.train.batch_size)

    @property
    def rows_to_read(self) -> range:
        """The rows of each batch that this host reads. Every host packs the whole batch, so all get the same layout."""
        return range(self.config.train.batch_size) if self.packer else self.local_rows

    @property
    def validation_batch_size(self) -> int:
        if self.packer:
            return max(_PACKED_VALIDATION_RECORDS, self.config.train.batch_size)
        return self.plan.micro_batch_size * self.plan.mesh.size

    def position(self, progress: Progress) -> int:
        """Returns how many rows of this stage's data the run has used."""
        return progress.positions.get(self.data_fingerprint, 0)

    def restore_bookmarks(self, progress: Progress) -> None:
        """Moves the corpus to where the run stopped reading each file."""
        self.corpus.restore_bookmarks(ReadState(progress.bookmarks, progress.restarts), self.position(progress))

    def record_bookmarks(self, progress: Progress) -> Progress:
        """Returns `progress` with how far each file has been read, for a checkpoint or for the next stage."""
        read_state = self.corpus.read_state_at(self.position(progress))
        return dataclasses.replace(progress, bookmarks=read_state.bookmarks, restarts=read_state.restarts)

    def open_batches(self, progress: Progress) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        """Opens an iterator over this host's rows of each remaining batch."""
        batch_size = self.config.train.batch_size
        first_row = self.position(progress)
        steps_left = self.last_step - progress.step
        end_row = min(self.end_row, first_row + steps_left * batch_size)
        return self.corpus.batches(first_row, end_row, batch_size, self.rows_to_read)

    def next_batch(self, progress: Progress) -> Batch:
        """Returns the first batch that `open_batches` would give, without starting to prefetch."""
        position = self.position(progress)
        return self.corpus.batch(position + self.rows_to_read.start, position + self.rows_to_read.stop, self.end_row)

    def next_prompts(self, progress: Progress) -> list[Prompt]:
        """Returns the prompts of the next step, for all hosts."""
        first = self.position(progress)
        prompts = []
        for position in range(first, min(first + self.config.train.batch_size, self.end_row)):
            source, _ = self.corpus.mixture.locate(position)
            (example,) = self.corpus.row(position)
            prompts.append(self.training_prompts[source][example.number])
        return prompts

    def place(self, rows: Batch, step: int) -> Batch:
        """Gives the rows that this host has read their random seeds, and makes the step's global batch of them."""
        if self.packer:
            packed = self.packer.pack(rows.with_seeds(self.config.train.seed, step))
            return jax.tree.map(lambda x: from_host(x, by_rows(self.plan.mesh)), packed) if is_multihost() else packed

        # One example can be several rows: two for a preference pair, and any number after a rollout.
        first_row = self.local_rows.start * len(rows.tokens) // len(self.local_rows)
        rows = rows.with_seeds(self.config.train.seed, step, first_row)
        return from_local_rows(rows, self.plan.mesh) if is_multihost() else rows

    def micro_batches(self, batch: Batch, one_layout: bool) -> Iterator[Batch]:
        """Splits a whole batch into parts with one micro-batch for each device, to be scored without gradients.

        With `one_layout`, a packer keeps to its widest layout, so that only one more program is compiled.
        """
        packer = self.packer
        if packer is None:
            size = self.plan.micro_batch_size * self.plan.mesh.size * self.config.data.sides
            parts = [slice(first, first + size) for first in range(0, len(batch.tokens), size)]
            return (map_arrays(operator.itemgetter(part), batch) for part in parts)
        if one_layout:
            packer = dataclasses.replace(packer, layouts=packer.layouts[-1:])
        return packer.micro_batches(packer.pack(batch))

    def advance(self, progress: Progress) -> Progress:
        """Returns the progress after one more step. `Monitor` adds the step's results when it has finished."""
        position = self.position(progress)
        rows = min(self.config.train.batch_size, self.end_row - position)  # the last batch of the data may be short
        earlier_stage_rows = progress.stage_rows if progress.stage == self.index else 0
        return dataclasses.replace(
            progress,
            step=progress.step + 1,
            spent_tokens=progress.spent_tokens + self.step_tokens,
            positions=progress.positions | {self.data_fingerprint: position + rows},
            stage=self.index,
            stage_rows=earlier_stage_rows + rows,
            ends_stage=progress.step + 1 == self.stop_step,
            **self.progress_fields,
            **self.plan.progress_fields,
        )
