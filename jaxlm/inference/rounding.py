"""Measures what rounding a model's weights costs, by comparing its predictions with those of the full model."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxlm.console import track
from jaxlm.convert.loading import instantiate
from jaxlm.convert.stored import StoredModel
from jaxlm.data.batch import Batch
from jaxlm.models.base import LanguageModel

_TOKENS_AT_A_TIME = 128


class RoundingCost(NamedTuple):
    divergence: float
    """The KL divergence of the rounded model from the full one, in nats for each token."""
    changed_share: float
    """The share of tokens at which the two models differ in their likeliest next token."""
    tokens: int


def measure_rounding(full: StoredModel, rounded: StoredModel, batches: Sequence[Batch]) -> RoundingCost:
    """Both models compute in fp32. Only the tokens that count in the loss are compared, such as a chat's answers."""
    models = [instantiate(model, "The model", "fp32") for model in (full, rounded)]
    divergences = []
    changes = []
    for batch in track(batches, "Comparing"):
        divergence, has_changed = _compare(models, [_final_states(model, batch) for model in models])
        counts = batch.weights.ravel() != 0
        divergences.append(np.asarray(divergence, np.float64)[counts])
        changes.append(np.asarray(has_changed)[counts])
    all_changes = np.concatenate(changes)
    return RoundingCost(max(np.concatenate(divergences).mean(), 0), all_changes.mean(), len(all_changes))


def _final_states(model: LanguageModel, batch: Batch) -> Float[Array, "tokens embed"]:
    states = model.forward(batch).states  # outside jit, so that each kind of layer is compiled only once
    return states.reshape(-1, states.shape[-1])


@jax.jit
def _compare(
    models: list[LanguageModel], states: list[Float[Array, "tokens embed"]]
) -> tuple[Float[Array, " tokens"], Bool[Array, " tokens"]]:
    def compare_token(states: list[Float[Array, " embed"]]) -> tuple[Array, Array]:
        full, rounded = (jax.nn.log_softmax(model.head(x)) for model, x in zip(models, states, strict=True))
        return (jnp.exp(full) * (full - rounded)).sum(), full.argmax() != rounded.argmax()

    return jax.lax.map(compare_token, states, batch_size=_TOKENS_AT_A_TIME)
