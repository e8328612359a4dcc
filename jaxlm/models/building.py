"""Builds a run's model, from the config or from the user's own code, and decides which of its weights are trained."""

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
from jaxlm.kernels.cross_entropy import PerToken, Targets, TokenMask
from jaxlm.kernels.divergence import Head
from jaxlm.models.adapters import add_adapter
from jaxlm.models.base import Hidden, LanguageModel
from jaxlm.models.decoder import Decoder
from jaxlm.models.execution import Execution
from jaxlm.models.families.bert import Bert
from jaxlm.models.weights import (
    MULTIPLIED,
    AdapterVariable,
    Weights,
    role_of,
    roles_of,
    variables_of,
    weights_of,
    with_weights,
)

ModelBuilder = Callable[..., nnx.Module]
"""The user's `model=`. It returns a `Decoder` with some parts replaced, or any NNX module from ids to logits."""

FROZEN_MODELS = "frozen_models."
"""The prefix of the weights of the objective's frozen models, such as a teacher."""


def build_model(
    config: ModelConfig, adapter: AdapterConfig | None = None, own: ModelBuilder | None = None
) -> LanguageModel:
    """Builds a model whose weights are shapes without values. `own` is the user's function, if they gave one."""
    model: LanguageModel
    if own is not None:
        model = _without_values(build_own_model(own, config, seed=0))
    elif config.causal:
        model = Decoder(config)
    else:
        model = Bert(config)
    if adapter and adapter.kind != "none":
        if isinstance(model, PlainModel):
            raise UserError("An adapter needs a model made from jaxlm.nn.Decoder. For any other, use train.freeze.")
        add_adapter(model, adapter)
    return model


def build_own_model(build: ModelBuilder, config: ModelConfig, seed: int) -> LanguageModel:
    """Calls the user's function, checks the module that it returns, and makes a `LanguageModel` of it."""
    module = _call_builder(build, config, seed)
    if not isinstance(module, nnx.Module):
        raise UserError(f"The function given as model= must return an nnx.Module, and not a {type(module).__name__}.")
    if nnx.state(module, nnx.BatchStat):
        raise UserError("The model has batch statistics, which the training step does not update. Use a layer norm.")
    module = nnx.clone(module)
    module.eval()
    if not isinstance(module, LanguageModel):
        return PlainModel(config, module)
    for name, (built_with, wanted) in differences(module.config, config).items():
        if not name.endswith("_token_id"):
            raise UserError(
                f"The model was built with {name} {built_with}, but the run's model.{name} is {wanted}. "
                f"Set model.{name} in the run's settings, and build the model from the config that it is given."
            )
    module.config = config
    module.is_users_own = True
    return module


def _call_builder(build: ModelBuilder, config: ModelConfig, seed: int) -> object:
    """Passes `rngs` if the builder has a parameter of that name, and the config if it has any other parameter."""
    # The metaclass of an NNX module hides the signature of its class.
    function = inspect.getattr_static(build, "__init__") if inspect.isclass(build) else build
    names = set(inspect.signature(function).parameters)
    arguments = [config] if names - {"self", "rngs"} else []
    if "rngs" in names:
        return build(*arguments, rngs=nnx.Rngs(seed))
    return build(*arguments)


def _without_values(model: LanguageModel) -> LanguageModel:
    """Replaces the model's arrays with their shapes. Parameters become fp32, whatever dtype the user gave them."""
    params = weights_of(model, nnx.Param)
    shapes = {}
    for name, array in weights_of(model).items():
        dtype = jnp.float32 if name in params else jnp.result_type(array)
        shapes[name] = jax.ShapeDtypeStruct(np.shape(array), dtype)
    return with_weights(model, shapes)


class PlainModel(LanguageModel):
    """Wraps any NNX module that maps token ids to logits.

    Nothing is known about the module's layers. So its logits serve as the hidden states, the head is the identity,
    and there is no KV cache.
    """

    is_users_own = True

    def __init__(self, config: ModelConfig, module: nnx.Module) -> None:
        super().__init__(config)
        self.module = module
        for variable in variables_of(module, nnx.Param).values():
            shape = variable.get_value().shape
            looks_like_embedding = len(shape) == 2 and config.vocab_size in shape
            if looks_like_embedding and not variable.get_metadata("role", None):
                variable.set_metadata(role="embedding")

    def head(self, states: Float[Array, "*batch vocab"]) -> Float[Array, "*batch vocab"]:
        return states

    def log_probs(
        self, states: Float[Array, "tokens vocab"], targets: Targets, wanted: TokenMask = None, temperature: float = 1
    ) -> PerToken:
        log_probs = -optax.softmax_cross_entropy_with_integer_labels(states / temperature, targets)
        return log_probs if wanted is None else jnp.where(wanted, log_probs, 0)

    def sum_loss(self, states: Float[Array, "tokens vocab"], targets: Targets, weights: PerToken) -> Float[Array, ""]:
        return -(self.log_probs(states, targets) * weights).sum()

    @property
    def head_arrays(self) -> Head:
        return Head(None)

    @property
    def separates_documents(self) -> bool:
        return False

    def _forward(
        self, batch: Batch, dropout_keys: Key[Array, " batch"] | None, lengths: Int[Array, " batch"] | None = None
    ) -> Hidden:
        # Flax's layers compute in the widest dtype among their inputs and parameters, so all parameters are cast.
        params = {name: x.astype(self.execution.dtype) for name, x in weights_of(self, nnx.Param).items()}
        module = with_weights(self, weights_of(self) | params).module
        call = jax.checkpoint(_call_module) if self.execution.remat else _call_module
        logits = call(module, batch.tokens)

        expected = [*batch.tokens.shape, self.config.vocab_size]
        found = list(logits.shape) if isinstance(logits, jax.Array) else f"a {type(logits).__name__}"
        if found != expected:
            raise UserError(f"{type(module).__name__} must return logits of the shape {expected}, and not {found}.")
        return Hidden(logits.astype(jnp.float32), cache=[None], routing={})


def _call_module(module: Callable[[Array], Array], ids: Int[Array, "batch time"]) -> Array:
    return module(ids)


def with_execution(model: LanguageModel, execution: Execution) -> LanguageModel:
    """Returns a copy of an unfilled model in which it, its ensemble and its frozen models all use `execution`.

    The frozen models are never updated, so their matrices are declared in the compute dtype.
    """
    model = nnx.clone(model)
    for member in (model, *model.ensemble, *model.frozen_models.values()):
        member.execution = execution
    for variable in variables_of(model.frozen_models).values():
        if role_of(variable) in MULTIPLIED:
            variable.set_value(jax.ShapeDtypeStruct(variable.get_value().shape, execution.dtype))
    return model


def cast_for_inference(model: LanguageModel) -> LanguageModel:
    """Returns the model with its matrices in the compute dtype, so that they are not cast again for every token."""
    dtype = model.execution.dtype
    if dtype == "float32":
        return model
    weights = weights_of(model)
    roles = roles_of(model)
    matrices = {name: weight for name, weight in weights.items() if roles[name] in MULTIPLIED}
    to_cast = {name: matrix for name, matrix in matrices.items() if matrix.dtype != dtype}
    if not to_cast:
        return model
    return with_weights(model, weights | _cast(to_cast, dtype))


@functools.partial(jax.jit, static_argnames="dtype")
def _cast(weights: Weights, dtype: str) -> Weights:
    return {name: weight.astype(dtype) for name, weight in weights.items()}


class Partition(NamedTuple):
    """A model's weights, split by how training treats them."""

    params: Weights
    """The parameters that checkpoints hold, including those that `train.freeze` matches."""
    buffers: Weights
    """The other arrays that checkpoints hold, such as a router's bias."""
    base: Weights
    """The base model under an adapter, and the objective's frozen models. They are saved once, in the run's `base/`."""
    frozen: set[str]
    """The names that `train.freeze` matches."""

    @property
    def trained(self) -> Weights:
        return {name: param for name, param in self.params.items() if name not in self.frozen}


def partition(model: LanguageModel) -> Partition:
    variables = variables_of(model)
    has_adapter = any(isinstance(variable, AdapterVariable) for variable in variables.values())
    parts = Partition(params={}, buffers={}, base={}, frozen=set())
    for name, variable in variables.items():
        is_under_adapter = has_adapter and not isinstance(variable, AdapterVariable)
        if is_under_adapter or name.startswith(FROZEN_MODELS):
            parts.base[name] = variable.get_value()
        elif isinstance(variable, nnx.Param):
            parts.params[name] = variable.get_value()
        else:
            parts.buffers[name] = variable.get_value()
        if variable.get_metadata("frozen", False):
            parts.frozen.add(name)
    return parts


def freeze(model: LanguageModel, patterns: Sequence[str]) -> None:
    """Freezes the weights whose names match a pattern such as `layers.0.*`. Checkpoints still hold them."""
    variables = {name: x for name, x in variables_of(model).items() if not name.startswith(FROZEN_MODELS)}
    for pattern in patterns:
        matches = [name for name in variables if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            similar = ", ".join(difflib.get_close_matches(pattern, variables, cutoff=0))
            raise UserError(f"train.freeze has {pattern}, which matches no weight. The closest names are {similar}.")
        for name in matches:
            variables[name].set_metadata(frozen=True)
    if not partition(model).trained:
        raise UserError(
            f"With train.freeze {' '.join(patterns)}, there is nothing left to train. Freeze fewer weights."
        )
