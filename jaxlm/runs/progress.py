"""How far a run has come: everything that a resume needs besides the arrays and the settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxlm.data.policy import RULES
from jaxlm.errors import UserError
from jaxlm.runs.migration import migrate_progress


@dataclass(frozen=True)
class Progress:
    """A run's counters and its position in the data, like the `trainer_state.json` of transformers.

    Each checkpoint stores it as JSON, with the field names as keys. So renaming a field needs a migration, and a new
    field needs a default that is right for the checkpoints that lack it.
    """

    step: int = 0
    """The number of steps taken, including skipped ones."""
    tokens: int = 0
    """The number of tokens trained on, without padding."""
    spent_tokens: int = 0
    """The number of tokens including padding, which is what `train.tokens` counts. 0 if it was not recorded."""
    positions: dict[str, int] = field(default_factory=dict)
    """The number of rows used of each training data set, by its fingerprint. Stages on the same data share one."""
    stage: int = 0
    """The index of the stage that took the last step."""
    stage_rows: int = 0
    """The number of rows which that stage has used."""
    ends_stage: bool = False
    """Whether the last step completed its stage. Such a checkpoint is never deleted."""
    optimizer: str | None = None
    """The kind of optimizer whose state the checkpoint holds, or None if it holds none."""
    smoothed_loss: float | None = None
    skipped: int = 0
    """The number of steps that were skipped because their loss or gradient was not finite."""
    skipped_in_a_row: int = 0
    micro_batch_size: int | None = None
    """This and `remat` are chosen to fit the free memory. A resume reuses them if it can, to get identical results."""
    remat: bool | None = None
    scans_layers: bool | None = None
    """Whether the layers were compiled as a loop, which a resume keeps too. If it was not recorded, they were not."""
    precision: str | None = None
    """The precision of the last step: fp32, bf16 or fp16. None before the first step, or if it was not recorded."""
    loss_scale: tuple[float, int] | None = None
    """In fp16, the loss scale and the number of steps since it changed. It is set only in a checkpoint."""
    callbacks_waiting: bool = False
    """Whether the run was interrupted before the user's callbacks for this step had returned."""
    mixtures: dict[str, list[Any]] = field(default_factory=dict)
    """For each training data set, by its fingerprint, the `SourceOrder` of each of its sources."""
    data_rules: int = RULES
    """The format version by whose rules this run reads, holds out and orders its data."""
    bookmarks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """This and `restarts` tell how far each file has been read. They are updated only to save, and between stages."""
    restarts: dict[str, Any] = field(default_factory=dict)
    rewarm: tuple[int, float] | None = None
    """If the run was made longer, the step at which the learning rate warms up again, and the rate it starts from."""
    history: list[tuple[int, str]] = field(default_factory=list)
    """Pairs of a step and a hash of the data and settings that determine the weights from that step on."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The metrics that were logged at this step. They are set only in a checkpoint."""
    measured_on: dict[str, str] = field(default_factory=dict)
    """For `train` and each `val/NAME`, a fingerprint of the data on which those metrics were measured."""
    best_metric: str | None = None
    """This and `best_mode` are the `checkpoint` settings by which checkpoints were ranked at this step."""
    best_mode: str = "min"

    @property
    def before_first_step(self) -> bool:
        """Whether jaxlm has not taken a step in this run yet. For an imported run, `step` may be above 0."""
        return not self.positions

    @property
    def samples(self) -> int:
        """The number of rows trained on."""
        return sum(self.positions.values())

    def forks_from(self, other: "Progress") -> bool:
        """Returns whether two copies of a run took any of their common steps with different data or settings."""
        common_steps = min(self.step, other.step)
        for step, _ in (*self.history, *other.history):
            if step >= common_steps:
                continue
            ours = self._hash_at(step)
            theirs = other._hash_at(step)
            if ours is not None and theirs is not None and ours != theirs:
                return True
        return False

    def _hash_at(self, step: int) -> str | None:
        for first_step, settings_hash in reversed(self.history):
            if first_step <= step:
                return settings_hash
        return None


def parse_progress(values: Mapping[str, Any], checkpoint: object) -> Progress:
    """Builds a `Progress` from the content of a progress.json, in any format version."""
    try:
        return Progress(**migrate_progress(values))
    except TypeError as error:
        raise UserError(f"The progress in {checkpoint} cannot be read: {error}.") from error
