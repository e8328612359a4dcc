"""The cross-entropy of a batch's targets: summed, for each token, or for each answer of a preference pair."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxlm.data.batch import Batch
from jaxlm.kernels.matmul import linear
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
    """Sums the loss over the whole vocabulary, and for labelled texts also the accuracy among the labels."""
    states = model.forward(batch).states
    with jax.named_scope("loss"):
        flat_states = states.reshape(-1, states.shape[-1])
        sums = {"loss": model.sum_loss(flat_states, batch.targets.ravel(), batch.weights.ravel())}
        if batch.choices is not None:
            sums["accuracy"] = (
                (_predict_labels(model, states, batch.choices[0]) == batch.targets) * batch.weights
            ).sum()
        return sums


def _predict_labels(
    model: LanguageModel, states: Float[Array, "rows time embed"], label_tokens: Int[Array, " labels"]
) -> Int[Array, "rows time"]:
    """Returns the likeliest of the labels' tokens at each position. Only their rows of the head are computed."""
    head = model.head_arrays
    if head.weight is None:
        logits = states[..., label_tokens]
    else:
        logits = linear(states, head.weight[label_tokens], jnp.float32)
    if head.bias is not None:
        logits += head.bias[label_tokens]
    return jnp.asarray(label_tokens)[logits.argmax(-1)]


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
    """The log-probability of each whole answer in a batch of preference pairs."""
    return sum_by_answer(weighted_logprobs(model, batch), batch)


def weighted_logprobs(model: LanguageModel, batch: Batch) -> Float[Array, "rows time"]:
    """Each target's log-probability times its weight. The output head skips the tokens whose weight is 0."""
    states = model.forward(batch).states
    weights = jnp.ravel(batch.weights)
    with jax.named_scope("loss"):
        log_probs = model.log_probs(states.reshape(len(weights), -1), jnp.ravel(batch.targets), weights != 0)
    return (weights * log_probs).reshape(batch.weights.shape)


def sum_by_answer(values: Float[Array, "rows time"], batch: Batch) -> PerAnswer:
    """Adds up the values of each answer's tokens. Those of prompts and of padding must be 0.

    Unless the batch is packed, each chosen row is followed by its rejected row. A packed batch gets a sum for as many
    pairs as could fit in it, and most of those are 0.
    """
    if batch.branch_ids is None:
        return jnp.sum(values, 1).reshape(-1, 2).T
    max_pairs_in_a_row = values.shape[1] // 2
    answer_ids = 2 * (batch.segment_ids - 1) + (batch.branch_ids == 2)  # negative on padding, which is left out
    sums = jax.vmap(lambda row, ids: jax.ops.segment_sum(row, ids, 2 * max_pairs_in_a_row))(values, answer_ids)
    return sums.reshape(-1, 2).T


def count_answer_tokens(batch: Batch) -> tuple[PerAnswer, Float[Array, " pairs"]]:
    """Returns the tokens of each answer (at least 1), and a mask that is 0 for the pairs that only pad the batch."""
    tokens = sum_by_answer(batch.weights, batch)
    return jnp.maximum(tokens, 1), (tokens[0] > 0).astype(jnp.float32)
