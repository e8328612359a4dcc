"""What a step minimises."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Float

from jaxlm.data.batch import Batch
from jaxlm.inference.scoring import summed_loss
from jaxlm.models.decoder import Decoder


class Sums(NamedTuple):
    """Sums over tokens, never means: they add up over micro-batches and devices, and the step divides once."""

    loss: Float[Array, ""]
    count: Float[Array, ""]  # type: ignore[assignment]
    statistics: dict[str, Float[Array, ""]]


Objective = Callable[[Decoder, Batch], Sums]


def next_token(model: Decoder, batch: Batch) -> Sums:
    loss = summed_loss(model, batch)
    return Sums(loss, batch.weights.sum(), {"loss": loss})
