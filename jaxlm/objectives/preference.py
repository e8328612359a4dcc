"""Direct preference optimisation, on batches in which each chosen row is followed by its rejected one."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxlm.config import ObjectiveConfig
from jaxlm.data.batch import Batch
from jaxlm.models.adapters import without_adapter
from jaxlm.models.base import LanguageModel
from jaxlm.objectives.base import LossSums

BySide = Float[Array, "2 pairs"]
"""The chosen answers, and the rejected."""

# Of each answer's log-probability less the reference's, and its tokens.
_LOSSES: dict[str, Callable[[BySide, BySide, float], Float[Array, " pairs"]]] = {
    "sigmoid": lambda gain, _, beta: -jax.nn.log_sigmoid(beta * (gain[0] - gain[1])),
    "ipo": lambda gain, tokens, beta: jnp.square(gain[0] / tokens[0] - gain[1] / tokens[1] - 1 / (2 * beta)),
    "apo_zero": lambda gain, _, beta: jax.nn.sigmoid(-beta * gain[0]) + jax.nn.sigmoid(beta * gain[1]),
}


@dataclass(frozen=True)
class Preference:
    config: ObjectiveConfig

    def __call__(self, model: LanguageModel, batch: Batch, reference: LanguageModel | None = None) -> LossSums:
        """With no reference, that is the model under the adapter."""
        steady = batch._replace(seeds=None)  # dropout would be noise in the rewards
        ours = _score_answers(model, batch if model.config.expert_layers else steady)  # the routers share that pass
        theirs = jax.lax.stop_gradient(_score_answers(reference or without_adapter(model), steady))
        tokens, is_pair = _count_tokens(batch)
        gain = ours - theirs
        chosen, rejected = self.config.beta * gain
        metrics = {
            "chosen_reward": chosen,
            "rejected_reward": rejected,
            "margin": chosen - rejected,
            "accuracy": chosen > rejected,
            "likelihood_accuracy": ours[0] > ours[1],
        }
        loss = _LOSSES[self.config.loss](gain, tokens, self.config.beta)
        return LossSums(
            (loss * is_pair).sum(), is_pair.sum(), {name: (x * is_pair).sum() for name, x in metrics.items()}
        )


def compare_answers(model: LanguageModel, batch: Batch, **_: LanguageModel) -> LossSums:
    """With no reference: the chosen answers' cross-entropy, and how often they are likelier than the rejected."""
    (chosen, rejected), (tokens, is_pair) = _score_answers(model, batch), _count_tokens(batch)
    return LossSums(-(chosen / tokens[0]).sum(), is_pair.sum(), {"likelihood_accuracy": (chosen > rejected).sum()})


def _score_answers(model: LanguageModel, batch: Batch) -> BySide:
    states, weights = model.forward(batch).states, jnp.ravel(batch.weights)
    with jax.named_scope("loss"):
        log_probs = model.log_probs(states.reshape(len(weights), -1), jnp.ravel(batch.targets), weights != 0)
    return (weights * log_probs).reshape(-1, 2, states.shape[1]).sum(2).T


def _count_tokens(batch: Batch) -> tuple[BySide, Float[Array, " pairs"]]:
    """Each answer's tokens, at least one; and 0 for the pairs that only fill the batch."""
    tokens = jnp.sum(batch.weights, 1).reshape(-1, 2).T
    return jnp.maximum(tokens, 1), (tokens[0] > 0).astype(jnp.float32)
