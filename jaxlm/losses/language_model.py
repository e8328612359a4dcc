"""The cross-entropy of a batch's targets: summed, for each token, or for each answer of a preference pair."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxlm.data.batch import Batch
from jaxlm.losses.sums import LossSums
from jaxlm.models.base import LanguageModel

PerAnswer = Float[Array, "2 pairs"]
"""One number for each answer of a batch of preference pairs. Row 0 has the chosen answers, and row 1 the rejected."""


def language_model_loss(model: LanguageModel, batch: Batch, **_: LanguageModel) -> LossSums:
    """The default loss: the cross-entropy, with the metric `accuracy` for labelled texts.

    If several models share a soft prompt, each sum is the mean over the models. Each model's own is reported too, as
    `loss_1`, `loss_2` and so on.
    """
    per_model = [_sum_metrics(member, batch) for member in model.members()]
    metrics = per_model[0]
    if model.ensemble:
        metrics = {name: jnp.stack([sums[name] for sums in per_model]).mean() for name in metrics}
        for number, sums in enumerate(per_model, start=1):
            metrics |= {f"{name}_{number}": total for name, total in sums.items()}
    loss = metrics.pop("loss")
    return LossSums(loss, batch.weights.sum(), metrics)


def _sum_metrics(model: LanguageModel, batch: Batch) -> dict[str, Float[Array, ""]]:
    states = model.forward(batch).states
    with jax.named_scope("loss"):
        if batch.choices is not None:
            return _classify(model, states, batch)
        flat_states = states.reshape(-1, states.shape[-1])
        return {"loss": model.sum_loss(flat_states, batch.targets.ravel(), batch.weights.ravel())}


def _classify(
    model: LanguageModel, states: Float[Array, "rows time embed"], batch: Batch
) -> dict[str, Float[Array, ""]]:
    """Scores rows that have one target each, the label's token.

    The loss is over the whole vocabulary. The prediction is the likeliest of the labels' tokens.
    """
    rows = jnp.arange(len(states))
    label_position = batch.weights.argmax(1)
    targets = batch.targets[rows, label_position]
    weights = batch.weights[rows, label_position]
    log_probs = jax.nn.log_softmax(model.head(states[rows, label_position]))
    likeliest = jnp.take_along_axis(log_probs, batch.choices, axis=1).argmax(1)
    return {
        "loss": -(log_probs[rows, targets] * weights).sum(),
        "accuracy": ((batch.choices[rows, likeliest] == targets) * weights).sum(),
    }


def token_logprobs(model: LanguageModel, batch: Batch) -> Float[Array, "rows time"]:
    """The log-probability of each of `batch.targets`. It is differentiable, and never holds all logits at once.

    If several models share a soft prompt, the result is the mean over the models.
    """

    def score(member: LanguageModel) -> Float[Array, " tokens"]:
        states = member.forward(batch).states
        with jax.named_scope("loss"):
            return member.log_probs(states.reshape(-1, states.shape[-1]), jnp.ravel(batch.targets))

    return jnp.stack([score(member) for member in model.members()]).mean(0).reshape(batch.targets.shape)


def compare_answers(model: LanguageModel, batch: Batch, **_: LanguageModel) -> LossSums:
    """Scores preference pairs without a reference model.

    The loss is the chosen answer's cross-entropy. The metric counts the pairs whose chosen answer is the likelier one.
    """
    chosen, rejected = answer_logprobs(model, batch)
    tokens, is_pair = count_answer_tokens(batch)
    return LossSums(-(chosen / tokens[0]).sum(), is_pair.sum(), {"likelihood_accuracy": (chosen > rejected).sum()})


def answer_logprobs(model: LanguageModel, batch: Batch) -> PerAnswer:
    """The log-probability of each whole answer, in a batch where each chosen row is followed by its rejected row."""
    states = model.forward(batch).states
    weights = jnp.ravel(batch.weights)
    with jax.named_scope("loss"):
        log_probs = model.log_probs(states.reshape(len(weights), -1), jnp.ravel(batch.targets), weights != 0)
    return (weights * log_probs).reshape(-1, 2, states.shape[1]).sum(2).T


def count_answer_tokens(batch: Batch) -> tuple[PerAnswer, Float[Array, " pairs"]]:
    """Returns the tokens of each answer (at least 1), and a mask that is 0 for the pairs that only pad the batch."""
    tokens = jnp.sum(batch.weights, 1).reshape(-1, 2).T
    return jnp.maximum(tokens, 1), (tokens[0] > 0).astype(jnp.float32)
