"""The loss of predicting each target. Training, validation and `evaluate` share it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxlm.data.batch import Batch
from jaxlm.models.base import LanguageModel
from jaxlm.objectives.base import LossSums


def token_logprobs(model: LanguageModel, batch: Batch) -> Float[Array, "rows time"]:
    """The log-probability of each of `batch.targets`. It is differentiable, and never holds all logits at once.

    For models that share a soft prompt, it is the mean over them.
    """

    def score(member: LanguageModel) -> Float[Array, " tokens"]:
        states = member.forward(batch).states
        with jax.named_scope("loss"):
            return member.log_probs(states.reshape(-1, states.shape[-1]), jnp.ravel(batch.targets))

    return jnp.stack([score(member) for member in model.members()]).mean(0).reshape(batch.targets.shape)


def language_model_loss(model: LanguageModel, batch: Batch, **_: LanguageModel) -> LossSums:
    """The built-in objective: cross-entropy, and for labelled texts `accuracy`.

    For models that share a soft prompt, each is the mean over them, and is also given for each, as in `loss_1`.
    """
    each = [_sum_metrics(member, batch) for member in model.members()]
    metrics = each[0]
    if model.ensemble:
        apart = {f"{name}_{number}": one[name] for number, one in enumerate(each, start=1) for name in metrics}
        metrics = {name: jnp.stack([one[name] for one in each]).mean() for name in metrics} | apart
    return LossSums(metrics.pop("loss"), batch.weights.sum(), metrics)


def _sum_metrics(model: LanguageModel, batch: Batch) -> dict[str, Float[Array, ""]]:
    states = model.forward(batch).states
    with jax.named_scope("loss"):
        if batch.choices is not None:
            return _classify(model, states, batch)
        flat = states.reshape(-1, states.shape[-1])
        return {"loss": model.sum_loss(flat, batch.targets.ravel(), batch.weights.ravel())}


def _classify(
    model: LanguageModel, states: Float[Array, "rows time embed"], batch: Batch
) -> dict[str, Float[Array, ""]]:
    """A row has one target. The loss is over the whole vocabulary, and the answer is the likeliest label."""
    rows, at = jnp.arange(len(states)), batch.weights.argmax(1)
    targets, weights = batch.targets[rows, at], batch.weights[rows, at]
    log_probs = jax.nn.log_softmax(model.head(states[rows, at]))
    likeliest = jnp.take_along_axis(log_probs, batch.choices, axis=1).argmax(1)
    return {
        "loss": -(log_probs[rows, targets] * weights).sum(),
        "accuracy": ((batch.choices[rows, likeliest] == targets) * weights).sum(),
    }
