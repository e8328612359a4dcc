"""The loss of a model on rows of tokens. Training, validation and `evaluate` share it."""

import functools
import math
from collections import Counter
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxlm.data.batch import Batch
from jaxlm.kernels import cross_entropy
from jaxlm.models.base import LanguageModel
from jaxlm.models.moe import Routing
from jaxlm.models.weights import Weights, weights_of, with_weights
from jaxlm.parallel.fsdp import sum_over_devices
from jaxlm.parallel.mesh import by_rows, from_host

Totals = dict[str, Float[Array, ""]]


def totals(model: LanguageModel, batch: Batch) -> tuple[Totals, dict[int, Routing]]:
    """`loss`, and for labelled texts `accuracy`, summed over the targets, and what the routers did on the way.

    With peers, each is the mean over the models, and is also given for each, as in `loss_1`.
    """
    each = [_totals(member, model.prompt, batch) for member in (model, *model.peers)]
    sums, routing = each[0]
    if model.peers:
        apart = {f"{name}_{number}": one[name] for number, (one, _) in enumerate(each, start=1) for name in sums}
        sums = {name: jnp.stack([one[name] for one, _ in each]).mean() for name in sums} | apart
    return sums, routing


def score(model: LanguageModel, batches: Iterable[Batch], mesh: Mesh, text_bytes: int) -> dict[str, float]:
    """The metrics of batches whose rows divide among the mesh's devices, and whose targets spell `text_bytes`."""
    sums: Counter[str] = Counter()
    count = 0.0
    for batch in batches:
        found = _totals_on_mesh(model, jax.tree.map(lambda x: from_host(x, by_rows(mesh)), batch), mesh)
        sums.update({name: float(value) for name, value in found.items()})
        count += float(batch.weights.sum())
    means = {name: total / count for name, total in sums.items()}
    if "accuracy" in means:
        return {"loss": means["loss"]} | means
    bits = sums["loss"] / math.log(2) / max(text_bytes, 1)
    return {"loss": means["loss"], "perplexity": math.exp(min(means["loss"], 700)), "bits_per_byte": bits} | means


def format_metrics(metrics: dict[str, float]) -> str:
    shown = {name: f"{x:,}" if isinstance(x, int) else f"{x:.{1 if x > 100 else 4}f}" for name, x in metrics.items()}
    return ", ".join(f"{name} {value}" for name, value in shown.items())


def _totals(model: LanguageModel, prompt: object, batch: Batch) -> tuple[Totals, dict[int, Routing]]:
    keys = None if batch.seeds is None else jax.random.wrap_key_data(batch.seeds, impl="threefry2x32")
    states, _, routing = model.read(prompt, batch.tokens, batch.positions, batch.segment_ids, keys)
    with jax.named_scope("loss"):
        if batch.choices is not None:
            return _classified(model, states, batch), routing
        flat = states.reshape(-1, states.shape[-1])
        targets, weights, chunk = batch.targets.ravel(), batch.weights.ravel(), model.execution.loss_chunk
        loss = cross_entropy.chunked(flat, model.head_weight, targets, weights, chunk, model.head_bias)
        return {"loss": loss}, routing


def _classified(model: LanguageModel, states: Float[Array, "batch time embed"], batch: Batch) -> Totals:
    """A row has one target. The loss is over the whole vocabulary, and the answer is the likeliest label."""
    rows, at = jnp.arange(len(states)), batch.weights.argmax(1)
    log_probs = jax.nn.log_softmax(model.head(states[rows, at]))
    targets, weights = batch.targets[rows, at], batch.weights[rows, at]
    answers = jnp.take_along_axis(batch.choices, jnp.take_along_axis(log_probs, batch.choices, 1).argmax(1)[:, None], 1)
    return {
        "loss": -(log_probs[rows, targets] * weights).sum(),
        "accuracy": ((answers[:, 0] == targets) * weights).sum(),
    }


@functools.partial(jax.jit, static_argnames="mesh")
def _totals_on_mesh(model: LanguageModel, batch: Batch, mesh: Mesh) -> Totals:
    def score_rows(weights: Weights, rows: Batch) -> tuple[Weights, Totals]:
        return {}, totals(with_weights(model, weights), rows)[0]

    execution = model.execution
    return sum_over_devices(score_rows, weights_of(model), batch, mesh, execution.dtype, execution.gather_by_layer)[1]
