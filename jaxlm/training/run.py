"""What a callback is, and the view of the run that it is given."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, SupportsFloat

from flax import nnx

from jaxlm.errors import UserError, reason
from jaxlm.files import read_lines
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import with_execution
from jaxlm.models.weights import weights_of, with_weights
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
    def due(self, run: "Run") -> bool:
        """Asked after every step, without waiting for the device. All hosts must give the same answer."""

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
    """The current stage's."""
    waiting: list[Callback] = field(default_factory=list)
    """The user's callbacks that are due at this step, and have yet to return."""
    stopping: bool = False
    logged_step: int = -1
    _model: LanguageModel | None = None

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self.progress.step

    @property
    def model(self) -> LanguageModel:
        """A copy of the model as it is now, whole on this host's first device. All hosts must ask for it together."""
        if self._model is None:
            self._model = _copy_model(self.stage, self.state)
        return self._model

    @property
    def tokenizer(self) -> Tokenizer:
        """The run's."""
        return self.stage.corpus.tokenizer

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Records numbers under this step, in metrics.jsonl, TensorBoard and W&B."""
        if wrong := [name for name in metrics if name in ("step", "time") or not isinstance(name, str)]:
            raise UserError(f"run.log cannot record a metric named {wrong[0]!r}. Give it another name.")
        try:
            values = {name: float(value) for name, value in metrics.items()}
        except (TypeError, ValueError) as error:
            raise UserError(f"run.log takes one number for each name: {reason(error)}.") from error
        self.records.metrics(self.step, values)
        self.logged_step = self.step

    def history(self, name: str) -> dict[int, float]:
        """A metric's finite values so far by step, those from before a resume included."""
        records = read_lines(self.folder.metrics, containing=json.dumps(name, ensure_ascii=False))
        return {record["step"]: record[name] for record in records if record.get(name) is not None}

    def stop(self) -> None:
        """Ends this invocation here, with a validation and a checkpoint, as `train.stop_at` would."""
        self.stopping = True

    @property
    def is_over(self) -> bool:
        """Whether this invocation takes no further step in this stage."""
        return self.stopping or self.step >= self.stage.last_step

    def is_time(self, every: int) -> bool:
        """For work that is done every so many steps, or never if 0, and after the last."""
        return self.step > self.stage.start and (self.is_over or (every > 0 and self.step % every == 0))

    def forget_model(self) -> None:
        self._model = None


def _copy_model(stage: ActiveStage, state: TrainState) -> LanguageModel:
    """The state's own arrays are donated to the next step."""
    shapes = stage.plan.model
    model = with_execution(shapes, stage.plan.inference_execution)
    model.frozen_models = nnx.Dict()
    model.provenance = shapes.provenance._replace(data=stage.config.data)
    weights = state.weights
    return with_weights(model, copy_to_one_device({name: weights[name] for name in weights_of(model)}, stage.plan.mesh))
