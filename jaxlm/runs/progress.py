"""How far a run has come: everything besides arrays that a resume needs."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Progress:
    step: int = 0
    """Steps done, skipped ones included."""
    tokens: int = 0
    """Tokens trained on."""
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
    """The two speed settings that depend on the free memory. A resume reuses them, to give the same bits."""
    precision: str | None = None
    """Of the last step: fp32 or bf16. None before the first, and in checkpoints of jaxlm 0.1."""
    callbacks_waiting: bool = False
    """Whether the run was interrupted before its user's callbacks for this step had returned."""

    @property
    def untouched(self) -> bool:
        """Whether jaxlm has yet to take a step."""
        return not self.positions

    @property
    def samples(self) -> int:
        return sum(self.positions.values())
