"""What an objective declares: its loss, data, frozen models, rollout and metrics.

The launcher and the trainer ask the objective for these, and do not branch on `objective.kind`.
"""

import abc
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from jaxtyping import Array, Float

from jaxlm.config import Config, ObjectiveConfig
from jaxlm.convert.from_run import FrozenRef
from jaxlm.convert.stored import StoredModel
from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.inference.scoring import Scoring
from jaxlm.losses.language_model import language_model_loss
from jaxlm.losses.sums import LossFunction, LossSums
from jaxlm.models.adapters import without_adapter
from jaxlm.models.base import LanguageModel
from jaxlm.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from jaxlm.training.run import Run


class RolloutResult(NamedTuple):
    """What a built-in rollout may return in place of a batch. The rest is logged with the step that trains on it."""

    batch: Batch
    metrics: Mapping[str, float] = {}
    answers: Sequence[Mapping[str, Any]] = ()


Rollout = Callable[["Run", Batch], Batch | RolloutResult]
"""Runs on the host before each step. It gets the data's batch, and returns the batch to train on, which has as many
rows or a multiple of that."""

ReferenceFunction = Callable[..., Float[Array, "rows time"]]
"""Is called like a loss function, and scores each token of a batch of pairs. It may read only frozen weights."""

INITIAL_MODEL = FrozenRef("reference", "the model at its start")
"""Stands for a frozen copy of the trained model, as it is when the objective begins."""

# Checkpoints store a hash of these settings, so the list must not change.
_FINGERPRINTED = (
    "kind", "loss", "beta", "reference", "teacher", "mix", "temperature", "cross_entropy", "on_policy", "sample_tokens",
)  # fmt: skip


def choose_reference(config: ObjectiveConfig) -> FrozenRef:
    return FrozenRef("reference", config.reference) if config.reference else INITIAL_MODEL


def reference_of(model: LanguageModel, frozen_models: Mapping[str, LanguageModel]) -> LanguageModel:
    """A run with an adapter may hold no reference. The reference is then the model without its adapter."""
    return frozen_models.get("reference") or without_adapter(model)


class Objective(abc.ABC):
    settings: ClassVar[tuple[str, ...]] = ()
    """The fields of `ObjectiveConfig` that this kind reads."""
    tasks: ClassVar[tuple[str, ...]]
    """The values of `data.task` that it can train on."""
    rate_factor: ClassVar[float] = 1
    """The default learning rate of a fine-tune with this objective, as a multiple of the cross-entropy's."""
    replaces_validation_loss: ClassVar[bool] = False
    """Whether `val/SET/loss` is this objective's loss, and not the cross-entropy."""

    def __init__(self, config: ObjectiveConfig) -> None:
        self.config = config

    @abc.abstractmethod
    def __call__(self, model: LanguageModel, batch: Batch, **frozen_models: LanguageModel) -> LossSums:
        """Computes the loss of one device's micro-batch."""

    def check(self, config: Config) -> None:
        """Refuses a run that this objective cannot train."""
        for stage in config.in_each_stage():
            if stage.data.task not in self.tasks:
                raise UserError(
                    f"--objective.kind {self.config.kind} needs --data.task {' or '.join(self.tasks)}, "
                    f"not {stage.data.task}."
                )
        if self.frozen_models and len(config.init_from) > 1:
            raise UserError(f"--objective.kind {self.config.kind} trains one model, but --init-from names several.")

    @property
    def frozen_models(self) -> list[FrozenRef]:
        """The models that the loss gets as keyword arguments, such as a teacher. The run folder keeps a copy."""
        return []

    def check_frozen_model(self, key: FrozenRef, model: StoredModel, config: Config, tokenizer: Tokenizer) -> None:
        """Refuses a frozen model that cannot score the run's own rows of tokens."""
        name, ref = key
        if not model.config.causal:
            raise UserError(f"The {name}, {ref}, does not predict the next token. Name a causal model.")
        if key != INITIAL_MODEL and model.tokenizer and not model.tokenizer.extends(tokenizer):
            raise UserError(
                f"The {name}, {ref}, has a different tokenizer from this run, so the same ids mean different tokens. "
                f"Name a {name} with the same tokenizer. From scratch, you can also use --data.tokenizer {ref}."
            )
        seq_len = max(stage.row_length for stage in config.in_each_stage())
        context = model.config.max_position_embeddings
        if seq_len > context:
            raise UserError(f"Rows of {seq_len} tokens exceed the {name}'s context of {context}. Lower data.seq_len.")

    @property
    def rollout(self) -> Rollout | None:
        """None for an objective that trains on the data's batches as they are."""
        return None

    @property
    def has_known_shapes(self) -> bool:
        """Whether the config gives the shapes of a batch, so that the step can be compiled before the first rollout."""
        return self.rollout is None

    @property
    def rollout_metrics(self) -> list[str]:
        """The names of the metrics in the rollout's result."""
        return []

    @property
    def reference_function(self) -> ReferenceFunction | None:
        """If there is one, its sum over each answer is computed only once, and reaches the loss in `batch.extras`."""
        return None

    def step_kinds(self) -> list[tuple[float, Rollout | None]]:
        """Returns (fraction of all steps, rollout) for each kind of step that has a cost of its own."""
        return [(1, self.rollout)]

    def scoring(self, task: str) -> Scoring | None:
        """How validation scores rows of this `data.task`, and so which metrics it logs. None: they have no loss."""
        return Scoring(self, paired=task == "preference")

    @property
    def fingerprint(self) -> str:
        """A suffix for the data's fingerprint. Only losses with the same fingerprint are compared with each other."""
        settings = ", ".join(f"{name}={getattr(self.config, name)!r}" for name in _FINGERPRINTED)
        return f" by {zlib.crc32(f'ObjectiveConfig({settings})'.encode()):x}"

    def describe(self) -> str | None:
        """A phrase for the summary at the start of a run."""
        return None


def _require_targets(config: Config) -> None:
    for stage in config.in_each_stage():
        if stage.data.samples_answers:
            raise UserError(
                f"--data.task {stage.data.task} is for --objective.kind grpo. Add that, or change the task."
            )


class CrossEntropy(Objective):
    """Predicts each target token. This is the default."""

    tasks = ("text", "chat", "classification", "tokenized")

    def __call__(self, model: LanguageModel, batch: Batch, **frozen_models: LanguageModel) -> LossSums:
        return language_model_loss(model, batch)

    def check(self, config: Config) -> None:
        _require_targets(config)
        if any(stage.data.task not in self.tasks for stage in config.in_each_stage()):
            raise UserError("--data.task preference needs an objective for pairs. Add --objective.kind dpo.")

    def scoring(self, task: str) -> Scoring:
        return Scoring()

    @property
    def fingerprint(self) -> str:
        return ""


class UserObjective(Objective):
    """The function that a user passes as `jaxlm.train(objective=...)`. It may have two attributes.

    `frozen_models` maps argument names to paths or Hub ids, and `rollout` is a `Rollout`.
    """

    def __init__(self, function: LossFunction) -> None:
        super().__init__(ObjectiveConfig())
        self._function = function
        for name, ref in getattr(function, "frozen_models", {}).items():
            if not (name.isidentifier() and isinstance(ref, str | Path)):
                raise UserError(f"frozen_models must map argument names to paths or Hub ids, and {name!r} does not.")

    def __call__(self, model: LanguageModel, batch: Batch, **frozen_models: LanguageModel) -> LossSums:
        return self._function(model, batch, **frozen_models)

    def check(self, config: Config) -> None:
        if config.objective.kind != self.config.kind:
            raise UserError(f"objective.kind is {config.objective.kind}, and objective= is given too. Leave one out.")
        _require_targets(config)

    @property
    def frozen_models(self) -> list[FrozenRef]:
        return [FrozenRef(name, str(ref)) for name, ref in getattr(self._function, "frozen_models", {}).items()]

    def check_frozen_model(self, key: FrozenRef, model: StoredModel, config: Config, tokenizer: Tokenizer) -> None:
        """Accepts any model, since only the user's function knows what it gives to the model."""

    @property
    def rollout(self) -> Rollout | None:
        return getattr(self._function, "rollout", None)

    def scoring(self, task: str) -> Scoring:
        """A function that needs a rollout cannot score the validation rows, so they get the cross-entropy alone."""
        return Scoring(None if self.rollout else self._function, paired=task == "preference")

    @property
    def fingerprint(self) -> str:
        return ""
