"""A user's own model: jaxlm's decoder with other parts, or any NNX module from ids to logits."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from jaxlm.config import ModelConfig
from jaxlm.config.values import differences
from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.kernels.cross_entropy import PerToken, Targets, Wanted
from jaxlm.kernels.divergence import Head
from jaxlm.models.base import Hidden, LanguageModel
from jaxlm.models.weights import variables_of, weights_of, with_weights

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
