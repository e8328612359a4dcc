"""How far a student's next tokens are from a teacher's, without all of either's logits at once."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxlm.kernels.cross_entropy import Bias, Hidden, PerToken, Targets, cap_logits, join, split
from jaxlm.kernels.matmul import einsum

Logits = Float[Array, "tokens vocab"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    weight: Float[Array, "vocab embed"] | None
    """None if the states are the logits."""
    bias: Bias = None
    cap: float | None = dataclasses.field(default=None, metadata={"static": True})

    def __call__(self, states: Hidden) -> Logits:
        logits = states if self.weight is None else einsum("te,ve->tv", states, self.weight, jnp.float32)
        return cap_logits(logits if self.bias is None else logits + self.bias, self.cap)


class Side(NamedTuple):
    states: Hidden
    head: Head


class Labels(NamedTuple):
    targets: Targets
    divergence: PerToken
    cross_entropy: PerToken
    """Each token's weight in these two terms."""


class Settings(NamedTuple):
    mix: float = 0.0
    temperature: float = 1.0
    has_cross_entropy: bool = False


def reference(student: Side, teacher: Side, labels: Labels, settings: Settings) -> Float[Array, ""]:
    """The weighted sum, with all logits at once."""
    logits = student.head(student.states)
    ours, theirs = (x / settings.temperature for x in (logits, teacher.head(teacher.states)))
    total = (labels.divergence * _diverge(ours, theirs, settings.mix)).sum()
    if settings.has_cross_entropy:
        total += (labels.cross_entropy * optax.softmax_cross_entropy_with_integer_labels(logits, labels.targets)).sum()
    return total


def _diverge(ours: Logits, theirs: Logits, mix: float) -> PerToken:
    """Over the rows that both have. Whatever the student gives to further ones counts against it."""
    shared = min(ours.shape[1], theirs.shape[1])
    log_q, log_p = jax.nn.log_softmax(ours[:, :shared]), jax.nn.log_softmax(theirs[:, :shared])
    waste = jax.nn.logsumexp(ours, 1) - jax.nn.logsumexp(ours[:, :shared], 1) if ours.shape[1] > shared else 0

    def kl(log_from: Logits, log_to: Logits) -> PerToken:
        return (jnp.exp(log_from) * (log_from - log_to)).sum(1)

    if mix in (0, 1):
        return waste + (kl(log_q, log_p) if mix else kl(log_p, log_q))
    log_m = jnp.logaddexp(log_p + math.log(mix), log_q + math.log1p(-mix))
    return waste + mix * kl(log_p, log_m) + (1 - mix) * kl(log_q, log_m)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def chunked(student: Side, teacher: Side, labels: Labels, settings: Settings, chunk: int) -> Float[Array, ""]:
    """The reference's sum over the tokens that count, `chunk` at a time. Only the student has a gradient."""
    return _forward(student, teacher, labels, settings, chunk)[0]  # XLA drops the gradients


def _forward(student: Side, teacher: Side, labels: Labels, settings: Settings, chunk: int) -> tuple[Array, Side]:
    """Finishes each chunk's gradients while its logits exist."""
    counts = (labels.divergence != 0) | (labels.cross_entropy != 0)
    order = jnp.argsort(~counts)
    chunks = jax.tree.map(lambda x: split(x[order], chunk), (student.states, teacher.states, labels))

    def add_chunk(index: Array, sums: tuple[Array, Array, Head]) -> tuple[Array, Array, Head]:
        (total, d_states, d_head), (ours, theirs, some) = sums, jax.tree.map(lambda x: x[index], chunks)
        loss, d = jax.value_and_grad(reference)(Side(ours, student.head), Side(theirs, teacher.head), some, settings)
        return total + loss, d_states.at[index].set(d.states), optax.tree.add(d_head, d.head)

    zeros = jnp.zeros(()), jnp.zeros_like(chunks[0]), optax.tree.zeros_like(student.head)
    total, d_states, d_head = jax.lax.fori_loop(0, -(-counts.sum() // chunks[0].shape[1]), add_chunk, zeros)
    return total, Side(join(d_states, len(order))[jnp.argsort(order)], d_head)


def _backward(settings: Settings, chunk: int, gradients: Side, d_loss: Array) -> tuple[Side, None, None]:
    return jax.tree.map(lambda gradient: (d_loss * gradient).astype(gradient.dtype), gradients), None, None


chunked.defvjp(_forward, _backward)
