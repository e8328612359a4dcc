"""The loss of a model on rows of tokens."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxlm.data.batch import Batch
from jaxlm.kernels import cross_entropy
from jaxlm.models.decoder import Decoder
from jaxlm.models.moe import Routing
from jaxlm.parallel.mesh import by_rows, from_host, summed_over_devices


class Score(NamedTuple):
    nats: float
    tokens: float

    @property
    def loss(self) -> float:
        return self.nats / self.tokens


def summed_loss(model: Decoder, batch: Batch) -> tuple[Float[Array, ""], dict[int, Routing]]:
    """The cross-entropy of the targets, weighted and summed, and what the routers did on the way."""
    keys = None if batch.seeds is None else jax.random.wrap_key_data(batch.seeds, impl="threefry2x32")
    states, _, routing = model.hidden(model.embed(batch.tokens), batch.positions, batch.segment_ids, dropout_keys=keys)
    with jax.named_scope("loss"):
        flat = states.reshape(-1, states.shape[-1])
        targets, weights = batch.targets.ravel(), batch.weights.ravel()
        chunk = model.execution.loss_chunk
        return cross_entropy.chunked(flat, model.head_weight, targets, weights, chunk, model.head_bias), routing


def score(model: Decoder, batches: Iterable[Batch], mesh: Mesh) -> Score:
    """Sums the loss over batches, whose rows must divide among the mesh's devices."""
    nats = tokens = 0.0
    for batch in batches:
        nats += float(_summed_loss_on_mesh(model, jax.tree.map(lambda x: from_host(x, by_rows(mesh)), batch), mesh))
        tokens += float(batch.weights.sum())
    return Score(nats, tokens)


@functools.partial(jax.jit, static_argnames="mesh")
def _summed_loss_on_mesh(model: Decoder, batch: Batch, mesh: Mesh) -> Float[Array, ""]:
    return summed_over_devices(lambda model, rows: summed_loss(model, rows)[0], mesh)(model, batch)
