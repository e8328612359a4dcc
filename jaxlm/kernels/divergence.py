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
from jaxlm.kernels.matmul import einsum, scale_into_fp16

Logits = Float[Array, "tokens vocab"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    weight: Float[Array, "vocab embed"] | None
    """None if the states are the logits."""
    bias: Bias = None
    cap: float | None = dataclasses.field(default=None, metadata={"static": True})

    def project(self, states: Hidden) -> Logits:
        return states if self.weight is None else einsum("te,ve->tv", states, self.weight, jnp.float32)

    def finish(self, products: Logits) -> Logits:
        return cap_logits(products if self.bias is None else products + self.bias, self.cap)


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
    return _sum_loss(student.head.project(student.states), student.head, teacher, labels, settings)


def _sum_loss(products: Logits, head: Head, teacher: Side, labels: Labels, settings: Settings) -> Float[Array, ""]:
    logits, taught = head.finish(products), teacher.head.finish(teacher.head.project(teacher.states))
    divergence = _diverge(logits / settings.temperature, taught / settings.temperature, settings.mix)
    total = (labels.divergence * divergence).sum()
    if settings.has_cross_entropy:
        total += (labels.cross_entropy * optax.softmax_cross_entropy_with_integer_labels(logits, labels.targets)).sum()
    return total


def _diverge(ours: Logits, theirs: Logits, mix: float) -> PerToken:
    """Over the rows that both have. Whatever the student gives to further ones counts against it."""
    shared = min(ours.shape[1], theirs.shape[1])
    waste = jax.nn.logsumexp(ours, 1) - jax.nn.logsumexp(ours[:, :shared], 1) if ours.shape[1] > shared else 0
    ours, theirs = ours[:, :shared], theirs[:, :shared]
    if mix in (0, 1):
        return waste + (_kl(ours, theirs) if mix else _kl(theirs, ours))
    log_q, log_p = jax.nn.log_softmax(ours), jax.nn.log_softmax(theirs)
    log_m = jnp.logaddexp(log_p + math.log(mix), log_q + math.log1p(-mix))
    return waste + (mix * jnp.exp(log_p) * (log_p - log_m) + (1 - mix) * jnp.exp(log_q) * (log_q - log_m)).sum(1)


def _kl(first: Logits, second: Logits) -> PerToken:
    """Only sums are normalised, which spares passes over the logits."""
    first, second = (x - jax.lax.stop_gradient(x.max(1, keepdims=True)) for x in (first, second))
    odds = jnp.exp(first)
    total = odds.sum(1)
    return (odds * (first - second)).sum(1) / total + jnp.log(jnp.exp(second).sum(1) / total)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def chunked(student: Side, teacher: Side, labels: Labels, settings: Settings, chunk: int) -> Float[Array, ""]:
    """The reference's sum over the tokens that count, `chunk` at a time. Only the student has a gradient."""
    return _forward(student, teacher, labels, settings, chunk)[0]  # XLA drops the gradients


def _forward(student: Side, teacher: Side, labels: Labels, settings: Settings, chunk: int) -> tuple[Array, tuple]:
    """Finishes each chunk's gradients while its logits exist."""
    counts = (labels.divergence != 0) | (labels.cross_entropy != 0)
    order = jnp.argsort(~counts)
    chunks = jax.tree.map(lambda x: split(x[order], chunk), (student.states, teacher.states, labels))

    head, dtype = student.head, student.states.dtype
    unscaled_dtype = jnp.float32 if dtype == jnp.float16 else dtype  # the loss scale is not known yet
    narrow = dataclasses.replace(head, weight=optax.tree.cast(head.weight, dtype))
    differentiate = jax.value_and_grad(_sum_loss, argnums=(0, 1))

    def add_chunk(index: Array, sums: tuple[Array, Array, Head]) -> tuple[Array, Array, Head]:
        (total, d_states, d_head), (ours, theirs, some) = sums, jax.tree.map(lambda x: x[index], chunks)
        rest, taught = dataclasses.replace(head, weight=None), Side(theirs, teacher.head)
        loss, (d_ours, d_rest) = differentiate(narrow.project(ours), rest, taught, some, settings)
        if narrow.weight is not None:  # its gradient is built transposed, so that the logits' need not be
            factor = scale_into_fp16(abs(d_ours).max()) if dtype == jnp.float16 else 1
            d_products = (factor * d_ours).astype(dtype)
            d_ours = einsum("tv,ve->te", d_products, narrow.weight, unscaled_dtype) / factor
            d_rest = dataclasses.replace(d_rest, weight=einsum("te,tv->ev", ours, d_products, jnp.float32) / factor)
        return total + loss, d_states.at[index].set(d_ours.astype(unscaled_dtype)), optax.tree.add(d_head, d_rest)

    no_states = jnp.zeros_like(chunks[0], unscaled_dtype)
    zeros = jnp.zeros(()), no_states, jax.tree.map(lambda x: jnp.zeros(x.shape[::-1]), head)
    total, d_states, d_head = jax.lax.fori_loop(0, -(-counts.sum() // chunks[0].shape[1]), add_chunk, zeros)
    gradients = Side(join(d_states, len(order))[jnp.argsort(order)], jax.tree.map(jnp.transpose, d_head))
    return total, (gradients, student)


def _backward(settings: Settings, chunk: int, saved: tuple, d_loss: Array) -> tuple[Side, None, None]:
    gradients, student = saved
    return jax.tree.map(lambda gradient, like: (d_loss * gradient).astype(like.dtype), gradients, student), None, None


chunked.defvjp(_forward, _backward)
