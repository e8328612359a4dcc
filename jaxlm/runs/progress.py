"""How far a run has come: everything besides arrays that a resume needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxlm.data.readers.files import RULES
from jaxlm.errors import UserError
from jaxlm.runs.migration import migrate_progress


@dataclass(frozen=True)
class Progress:
    step: int = 0
    """Steps done, skipped ones included."""
    tokens: int = 0
    """Tokens trained on."""
    spent_tokens: int = 0
    """The same with padding, as a budget counts them. 0 in checkpoints of jaxlm 0.1."""
    positions: dict[str, int] = field(default_factory=dict)
    """The rows used of each training data, by its fingerprint. Stages with the same data read on in it."""
    stage: int = 0
    stage_rows: int = 0
    """The index of the stage that took the last step, and the rows that it has used."""
    ends_stage: bool = False
    optimizer: str | None = None
    """The kind that the stored moments belong to. None if there are none."""
    smoothed_loss: float | None = None
    skipped: int = 0
    skipped_in_a_row: int = 0
    micro_batch_size: int | None = None
    remat: bool | None = None
    """The two speed settings that depend on the free memory. A resume reuses them if they fit, for the same bits."""
    precision: str | None = None
    """Of the last step: fp32, bf16 or fp16. None before the first, and in checkpoints of jaxlm 0.1."""
    loss_scale: tuple[float, int] | None = None
    """In a checkpoint of an fp16 step: the scale, and the steps since it changed."""
    callbacks_waiting: bool = False
    """Whether the run was interrupted before its user's callbacks for this step had returned."""
    mixtures: dict[str, list[Any]] = field(default_factory=dict)
    """The `SourceOrder`s of each training data, by its fingerprint."""
    data_rules: int = RULES
    """The format version by whose rules the run reads, holds out and orders its data."""
    bookmarks: dict[str, dict[str, Any]] = field(default_factory=dict)
    restarts: dict[str, Any] = field(default_factory=dict)
    """In a checkpoint or between stages, the two halves of `Places`: how much of each file has been read."""
    rewarm: tuple[int, float] | None = None
    """If the run was extended: the step at which, and the rate from which, it warms up again."""
    history: list[tuple[int, str]] = field(default_factory=list)
    """A hash of the data and the settings that decide the weights, with each step from which it was another."""
    metrics: dict[str, float] = field(default_factory=dict)
    """In a checkpoint, what had been logged at its step."""
    measured_on: dict[str, str] = field(default_factory=dict)
    """The fingerprint of the rows behind the metrics under `train` and each `val/NAME`."""
    best_metric: str | None = None
    best_mode: str = "min"
    """What checkpoints were ranked by at this step."""

    @property
    def untouched(self) -> bool:
        """Whether jaxlm has yet to take a step."""
        return not self.positions

    @property
    def samples(self) -> int:
        return sum(self.positions.values())

    def forks_from(self, other: "Progress") -> bool:
        """Whether two copies of a run took one of the steps that both have in different ways."""
        changes = (step for step, _ in (*self.history, *other.history) if step < min(self.step, other.step))
        return any(len({self._hash_at(step), other._hash_at(step)} - {None}) > 1 for step in changes)

    def _hash_at(self, step: int) -> str | None:
        return next((value for first, value in reversed(self.history) if first <= step), None)


def parse_progress(values: Mapping[str, Any], checkpoint: object) -> Progress:
    try:
        return Progress(**migrate_progress(values))
    except TypeError as error:
        raise UserError(f"The progress in {checkpoint} cannot be read: {error}.") from error
