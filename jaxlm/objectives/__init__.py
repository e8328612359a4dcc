"""What a run minimises. Each `objective.kind` is one class, which declares everything that the kind needs."""

from jaxlm.config import ObjectiveConfig
from jaxlm.objectives.base import CrossEntropy, Objective
from jaxlm.objectives.distillation import Distillation
from jaxlm.objectives.grpo import GRPO
from jaxlm.objectives.preference import Preference

OBJECTIVES: dict[str, type[Objective]] = {
    "cross_entropy": CrossEntropy,
    "dpo": Preference,
    "distill": Distillation,
    "grpo": GRPO,
}


def builtin_objective(config: ObjectiveConfig) -> Objective:
    return OBJECTIVES[config.kind](config)
