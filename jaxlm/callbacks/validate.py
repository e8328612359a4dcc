"""Scores the validation sets."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jaxlm.config import Config
from jaxlm.data.batch import Batch
from jaxlm.inference.scoring import Scoring, format_metrics, score
from jaxlm.models.weights import with_weights
from jaxlm.objectives.base import Objective
from jaxlm.objectives.distillation import Distillation
from jaxlm.training.run import Run

log = logging.getLogger(__name__)


def choose_scoring(objective: Objective | None, config: Config) -> Scoring:
    """A user's objective that needs a rollout cannot score the rows as they are, so the cross-entropy stands in."""
    can_score = isinstance(objective, Distillation) or not getattr(objective, "rollout", None)
    return Scoring(objective if can_score else None, config.data.task == "preference")


@dataclass
class Validate:
    objective: Objective | None
    """None if it is the cross-entropy."""
    name: str = "validate"

    def due(self, run: Run) -> bool:
        config = run.stage.config.validation
        wanted = run.is_time(config.every) or (run.progress.untouched and config.at_start)
        return wanted and run.step > run.records.validated

    def __call__(self, run: Run) -> None:
        stage = run.stage
        model = with_weights(stage.plan.model, run.state.weights)
        size = stage.plan.micro_batch_size * stage.plan.mesh.size

        def batches(rows: list[Any]) -> Iterator[Batch]:
            for first in range(0, len(rows), size):
                run.interrupts.check()
                yield stage.corpus.pack(rows[first : first + size], size)

        def score_sets() -> dict[str, dict[str, float]]:
            scoring = choose_scoring(self.objective, stage.config)
            return {
                name: score(model, batches(rows), stage.plan.mesh, text_bytes, scoring)
                for name, (rows, text_bytes) in stage.validation.items()
            }

        values: dict[str, float] = {}
        for name, metrics in run.interrupts.wait_for(score_sets).items():
            log.info("step %d  validation on %s: %s", run.step, name, format_metrics(metrics))
            values |= {f"val/{name}/{metric}": value for metric, value in metrics.items()}
        run.log(values)
        run.records.validated = run.step
