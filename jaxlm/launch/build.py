"""The state that an invocation starts with: restored, taken from a model, or fresh."""

from jaxlm.convert.loading import place_weights
from jaxlm.launch.adapters import first_adapter
from jaxlm.launch.plan import Phase
from jaxlm.launch.resolve import Start
from jaxlm.models.adapters import build_model
from jaxlm.models.base import Execution
from jaxlm.models.weights import Weights, fresh_weights, weights_of
from jaxlm.optimizers.builtin import Moments
from jaxlm.runs.store import read_item
from jaxlm.training.step import TrainState, initial_state, state_shapes


def shapes_of(phase: Phase) -> TrainState:
    return state_shapes(phase.plan.model, phase.plan.mesh, phase.config.optimizer.kind)


def first_state(start: Start, phase: Phase) -> TrainState:
    config, shapes, origin, step = start.config, shapes_of(phase), start.origin, start.progress.step
    changing, moments = shapes.params | shapes.buffers, None
    if origin:
        weights = read_item(origin, step, "params", shapes.params) | read_item(origin, step, "buffers", shapes.buffers)
        if start.progress.optimizer == phase.config.optimizer.kind:
            moments = Moments(**read_item(origin, step, "optimizer", shapes.optimizer._asdict()))
    elif shapes.frozen:
        weights = place_weights(first_adapter(config, changing, start.sources, phase.corpus.tokenizer), changing)
    elif start.sources and not config.from_scratch:
        weights = place_weights(start.sources[0].read(), changing)
    else:
        weights = fresh_weights(changing, config.model.initializer_range, config.train.seed)
    return initial_state(shapes, weights | _frozen(start, shapes.frozen), moments)


def _frozen(start: Start, shapes: Weights) -> Weights:
    weights: Weights = {}
    for index, model in enumerate(start.sources if shapes else ()):
        prefix = f"peers.{index - 1}." if index else ""
        own = {name: shapes[prefix + name] for name in weights_of(build_model(model.config, Execution()))}
        weights |= {prefix + name: array for name, array in place_weights(model.read(), own).items()}
    return weights
