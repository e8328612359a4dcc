"""Puts a run's model together, and says which of its weights are trained."""

import difflib
import fnmatch
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxlm.config import AdapterConfig, ModelConfig
from jaxlm.errors import UserError
from jaxlm.models.adapters import add_adapter
from jaxlm.models.base import LanguageModel
from jaxlm.models.decoder import Decoder
from jaxlm.models.execution import Execution
from jaxlm.models.families.bert import Bert
from jaxlm.models.own import ModelBuilder, PlainModel, build_own_model
from jaxlm.models.weights import (
    MULTIPLIED,
    Adapting,
    Weights,
    role_of,
    roles_of,
    variables_of,
    weights_of,
    with_weights,
)

FROZEN_MODELS = "frozen_models."


class Partition(NamedTuple):
    params: Weights
    buffers: Weights
    """A checkpoint holds these two."""
    base: Weights
    """What lies in `base/`: the models under an adapter or beside an objective."""
    frozen: set[str]
    """The names that `train.freeze` matches."""

    @property
    def trained(self) -> Weights:
        return {name: param for name, param in self.params.items() if name not in self.frozen}


def build_model(
    config: ModelConfig, adapter: AdapterConfig | None = None, own: ModelBuilder | None = None
) -> LanguageModel:
    """A model of shapes alone."""
    if own is None:
        model: LanguageModel = Decoder(config) if config.causal else Bert(config)
    else:
        model = _without_values(build_own_model(own, config, seed=0))
    if adapter and adapter.kind != "none":
        if isinstance(model, PlainModel):
            raise UserError("An adapter needs a model made from jaxlm.nn.Decoder. For any other, use train.freeze.")
        add_adapter(model, adapter)
    return model


def with_execution(model: LanguageModel, execution: Execution) -> LanguageModel:
    model = nnx.clone(model)
    for member in (model, *model.ensemble, *model.frozen_models.values()):
        member.execution = execution
    for variable in variables_of(model.frozen_models).values():
        if role_of(variable) in MULTIPLIED:
            variable.set_value(jax.ShapeDtypeStruct(variable.get_value().shape, execution.dtype))
    return model


def cast_for_inference(model: LanguageModel) -> LanguageModel:
    """With its matrices in the dtype of the compute, so that no token or batch has to cast them again."""
    dtype = model.execution.dtype
    if dtype == "float32":
        return model
    weights, roles = weights_of(model), roles_of(model)
    wide = {name: weight for name, weight in weights.items() if roles[name] in MULTIPLIED and weight.dtype != dtype}
    return with_weights(model, weights | _cast(wide, dtype)) if wide else model


def freeze(model: LanguageModel, patterns: Sequence[str]) -> None:
    """Marks the weights whose names match. They are saved with the others, and never change."""
    variables = {name: x for name, x in variables_of(model).items() if not name.startswith(FROZEN_MODELS)}
    for pattern in patterns:
        matches = [name for name in variables if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            similar = ", ".join(difflib.get_close_matches(pattern, variables, cutoff=0))
            raise UserError(f"train.freeze has {pattern}, which matches no weight. The closest names are {similar}.")
        for name in matches:
            variables[name].set_metadata(frozen=True)
    if not partition(model).trained:
        raise UserError(f"With train.freeze {' '.join(patterns)}, there is nothing left to train.")


def partition(model: LanguageModel) -> Partition:
    variables = variables_of(model)
    adapted = any(isinstance(variable, Adapting) for variable in variables.values())
    parts = Partition({}, {}, {}, set())
    for name, variable in variables.items():
        if name.startswith(FROZEN_MODELS) or (adapted and not isinstance(variable, Adapting)):
            parts.base[name] = variable.get_value()
        else:
            (parts.params if isinstance(variable, nnx.Param) else parts.buffers)[name] = variable.get_value()
        if variable.get_metadata("frozen", False):
            parts.frozen.add(name)
    return parts


def _without_values(model: LanguageModel) -> LanguageModel:
    """Parameters are kept in fp32, whatever their maker chose."""
    params = weights_of(model, nnx.Param)
    shapes = {
        name: jax.ShapeDtypeStruct(np.shape(x), jnp.float32 if name in params else jnp.result_type(x))
        for name, x in weights_of(model).items()
    }
    return with_weights(model, shapes)


@functools.partial(jax.jit, static_argnames="dtype")
def _cast(weights: Weights, dtype: str) -> Weights:
    return {name: weight.astype(dtype) for name, weight in weights.items()}
