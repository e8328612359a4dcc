"""Puts a run's model together, and says which of its weights are trained.

A user's own model: jaxlm's decoder with other parts, or any NNX module from ids to logits.
"""

import difflib
import fnmatch
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from jaxlm.config import AdapterConfig, ModelConfig
from jaxlm.config.values import differences
from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.kernels.cross_entropy import PerToken, Targets, Wanted
from jaxlm.kernels.divergence import Head
from jaxlm.models.adapters import add_adapter
from jaxlm.models.base import Hidden, LanguageModel
from jaxlm.models.decoder import Decoder
from jaxlm.models.execution import Execution
from jaxlm.models.families.bert import Bert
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

ModelBuilder = Callable[..., nnx.Module]


class PlainModel(LanguageModel):
    """Holds a module of which only its call is known. So its states are its logits, and it has no cache."""

    def __init__(self, config: ModelConfig, module: nnx.Module) -> None:
        super().__init__(config)
        self.module = module
        for variable in variables_of(module, nnx.Param).values():
            shape = variable.get_value().shape
            if len(shape) == 2 and config.vocab_size in shape and not variable.get_metadata("role", None):
                variable.set_metadata(role="embedding")

    def head(self, states: Float[Array, "*batch vocab"]) -> Float[Array, "*batch vocab"]:
        return states

    def log_probs(self, states: Float[Array, "tokens vocab"], targets: Targets, wanted: Wanted = None) -> PerToken:
        return -optax.softmax_cross_entropy_with_integer_labels(states, targets)

    def sum_loss(self, states: Float[Array, "tokens vocab"], targets: Targets, weights: PerToken) -> Float[Array, ""]:
        return -(self.log_probs(states, targets) * weights).sum()

    @property
    def head_arrays(self) -> Head:
        return Head(None)

    @property
    def separates_documents(self) -> bool:
        return False

    def _forward(self, batch: Batch, dropout_keys: Key[Array, " batch"] | None) -> Hidden:
        # Flax's layers compute in the widest type that they are given.
        params = {name: x.astype(self.execution.dtype) for name, x in weights_of(self, nnx.Param).items()}
        module = with_weights(self, weights_of(self) | params).module
        run = jax.checkpoint(_call) if self.execution.remat else _call
        logits = run(module, batch.tokens)
        expected = [*batch.tokens.shape, self.config.vocab_size]
        if not isinstance(logits, jax.Array) or list(logits.shape) != expected:
            found = list(logits.shape) if isinstance(logits, jax.Array) else f"a {type(logits).__name__}"
            raise UserError(f"{type(module).__name__} must return logits of the shape {expected}, and not {found}.")
        return Hidden(logits.astype(jnp.float32), [None], {})


def build_own_model(build: ModelBuilder, config: ModelConfig, seed: int) -> LanguageModel:
    """Calls `build` with the config if it takes an argument, and with `rngs` if it has one of that name."""
    # The metaclass of an NNX module hides its signature.
    names = set(
        inspect.signature(inspect.getattr_static(build, "__init__") if inspect.isclass(build) else build).parameters
    )
    arguments = [config] if names - {"self", "rngs"} else []
    module = build(*arguments, **({"rngs": nnx.Rngs(seed)} if "rngs" in names else {}))
    if not isinstance(module, nnx.Module):
        raise UserError(f"The function given as model= must return an nnx.Module, and not a {type(module).__name__}.")
    if nnx.state(module, nnx.BatchStat):
        raise UserError("The model has batch statistics, which a step does not update. Use a layer norm.")
    module = nnx.clone(module)
    module.eval()
    if not isinstance(module, LanguageModel):
        return PlainModel(config, module)
    for name, (own, wanted) in differences(module.config, config).items():
        if not name.endswith("_token_id"):
            raise UserError(f"The model was built with {name} {own}, but the run's model.{name} is {wanted}. Set that.")
    module.config = config
    return module


def _call(module: Callable[[Array], Array], ids: Int[Array, "batch time"]) -> Array:
    return module(ids)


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
