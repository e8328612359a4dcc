"""The interface of a callback, and the `Run` object that it receives."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, SupportsFloat

from flax import nnx

from jaxlm.errors import UserError, reason
from jaxlm.files import read_lines
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import FROZEN_MODELS, with_execution
from jaxlm.models.weights import with_weights
from jaxlm.parallel.mesh import copy_to_one_device
from jaxlm.reporting.records import Records
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.progress import Progress
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.training.interrupts import Interrupts
from jaxlm.training.monitor import Monitor
from jaxlm.training.stage import ActiveStage
from jaxlm.training.step import TrainState


class Callback(Protocol):
    """Code that runs between two training steps. `jaxlm.every` makes one from a function."""

    def due(self, run: "Run") -> bool:
        """Returns whether to call the callback now. All hosts must give the same answer.

        The loop asks after every step, while the device may still be computing that step.
        """

    def __call__(self, run: "Run") -> object: ...


@dataclass
class Run:
    """A run between two steps. `step`, `model`, `tokenizer`, `log`, `history` and `stop` are public."""

    folder: RunFolder
    stage: ActiveStage
    state: TrainState
    progress: Progress
    records: Records
    interrupts: Interrupts
    monitor: Monitor = field(init=False, repr=False)
    """The trainer sets a new monitor at the start of each stage."""
    pending_callbacks: list[Callback] = field(default_factory=list)
    """The user's callbacks that are due at this step and have not returned yet."""
    stopping: bool = False
    """Whether `stop` has been called."""
    logged_step: int = -1
    """The last step at which `log` was called."""
    _model: LanguageModel | None = None

    @property
    def step(self) -> int:
        """The number of steps that the run has taken."""
        return self.progress.step

    @property
    def model(self) -> LanguageModel:
        """A copy of the model with its current weights, unsharded, on this host's first device.

        With several hosts, all of them must read this property at the same step, because it gathers the weights.
        """
        if self._model is None:
            self._model = _copy_model(self.stage, self.state)
        return self._model

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that the run trains with."""
        return self.stage.corpus.tokenizer

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Logs numbers, such as `{"my/score": 0.5}`, for the current step to metrics.jsonl, TensorBoard and W&B."""
        for name in metrics:
            if not isinstance(name, str) or name in ("step", "time"):
                raise UserError(
                    f"run.log cannot record a metric named {name!r}. Use a string other than 'step' and 'time'."
                )
        try:
            values = {name: float(value) for name, value in metrics.items()}
        except (TypeError, ValueError) as error:
            raise UserError(f"run.log takes one number for each name: {reason(error)}.") from error
        self.records.metrics(self.step, values)
        self.logged_step = self.step

    def history(self, name: str) -> dict[int, float]:
        """Returns `{step: value}` for every finite value of a metric so far, including those from before a resume."""
        records = read_lines(self.folder.metrics, containing=json.dumps(name, ensure_ascii=False))
        return {record["step"]: record[name] for record in records if record.get(name) is not None}

    def stop(self) -> None:
        """Stops training after this step, with a validation and a checkpoint, as `train.stop_at` would."""
        self.stopping = True

    @property
    def is_over(self) -> bool:
        """Whether this invocation has taken its last step in the current stage."""
        return self.stopping or self.step >= self.stage.last_step

    def is_time(self, every: int) -> bool:
        """Returns whether periodic work is due: every `every` steps, and after the last. 0 means only the last."""
        if self.step <= self.stage.start_step:
            return False
        if self.is_over:
            return True
        return every > 0 and self.step % every == 0

    def forget_model(self) -> None:
        """Drops the copy that `model` has made, to free its memory. The next access makes a new copy."""
        self._model = None


def _copy_model(stage: ActiveStage, state: TrainState) -> LanguageModel:
    """Builds a model for inference. It needs copies of the weights, since the next step overwrites the state's."""
    model = with_execution(stage.plan.model, stage.plan.inference_execution)
    model.frozen_models = nnx.Dict()  # a teacher or a reference model is not copied
    model.provenance = stage.plan.model.provenance._replace(data=stage.config.data)
    arrays = {name: array for name, array in state.arrays.items() if not name.startswith(FROZEN_MODELS)}
    return with_weights(model, state.stacks.unstack(copy_to_one_device(arrays, stage.plan.mesh)))
