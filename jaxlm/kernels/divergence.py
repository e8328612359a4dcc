"""The distillation loss: the divergence between a student's and a teacher's next-token distributions.

As in `cross_entropy`, the loss is fused with the output heads, so that neither model's logits exist all at once.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxlm.kernels.cross_entropy import Bias, PerToken, States, Targets, cap_logits, scan_chunks
from jaxlm.kernels.matmul import einsum, scale_into_fp16

Logits = Float[Array, "tokens vocab"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """A model's output head, which turns hidden states into logits."""

    weight: Float[Array, "vocab embed"] | None
    """None if the model's states already are its logits."""
    bias: Bias = None
    cap: float | None = dataclasses.field(default=None, metadata={"static": True})

    def project(self, states: States) -> Logits:
        if self.weight is None:
            return states
        return einsum("te,ve->tv", states, self.weight, jnp.float32)

    def add_bias_and_cap(self, projected: Logits) -> Logits:
        if self.bias is not None:
            projected = projected + self.bias
        return cap_logits(projected, self.cap)


class Side(NamedTuple):
    """The final hidden states and the head of the student, or of the teacher."""

    states: States
    head: Head


class Labels(NamedTuple):
    targets: Targets
    divergence: PerToken
    """Each token's weight in the divergence from the teacher."""
    cross_entropy: PerToken
    """Each token's weight in the cross-entropy with its target."""


class Settings(NamedTuple):
    mix: float = 0.0
    """0 is the forward KL, 1 the reverse KL, and a value between them the generalised Jensen-Shannon divergence."""
    temperature: float = 1.0
    has_cross_entropy: bool = False


def reference(student: Side, teacher: Side, labels: Labels, settings: Settings) -> Float[Array, ""]:
    """Computes the weighted sum of the tokens' losses, with all logits at once."""
    return _sum_loss(student.head.project(student.states), student.head, teacher, labels, settings)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def chunked(student: Side, teacher: Side, labels: Labels, settings: Settings, chunk: int) -> Float[Array, ""]:
    """Computes the same sum as `reference`, `chunk` tokens at a time, and skips the tokens whose weights are zero.

    Only the student gets a gradient.
    """
    loss, _ = _forward(student, teacher, labels, settings, chunk)  # XLA removes the unused gradients
    return loss


def _sum_loss(projected: Logits, head: Head, teacher: Side, labels: Labels, settings: Settings) -> Float[Array, ""]:
    """Computes the loss from the result of the student's `head.project`."""
    student_logits = head.add_bias_and_cap(projected)
    teacher_logits = teacher.head.add_bias_and_cap(teacher.head.project(teacher.states))
    divergence = _divergence(student_logits / settings.temperature, teacher_logits / settings.temperature, settings.mix)
    total = (labels.divergence * divergence).sum()
    if settings.has_cross_entropy:
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(student_logits, labels.targets)
        total += (labels.cross_entropy * cross_entropy).sum()
    return total


def _divergence(student: Logits, teacher: Logits, mix: float) -> PerToken:
    """Computes the divergence over the part of the vocabulary that both models have.

    If the student has more embedding rows than the teacher, any probability that it puts on them counts as error.
    """
    shared = min(student.shape[1], teacher.shape[1])
    extra_rows_penalty: PerToken | int = 0
    if student.shape[1] > shared:
        extra_rows_penalty = jax.nn.logsumexp(student, 1) - jax.nn.logsumexp(student[:, :shared], 1)
    student = student[:, :shared]
    teacher = teacher[:, :shared]
    if mix == 0:
        return extra_rows_penalty + _kl(teacher, student)
    if mix == 1:
        return extra_rows_penalty + _kl(student, teacher)
    return extra_rows_penalty + _jensen_shannon(student, teacher, mix)


def _kl(p: Logits, q: Logits) -> PerToken:
    """Computes KL(p || q). It normalises the sums and not every logit, which saves passes over the logits."""
    p, q = (x - jax.lax.stop_gradient(x.max(1, keepdims=True)) for x in (p, q))
    p_odds = jnp.exp(p)
    p_total = p_odds.sum(1)
    return (p_odds * (p - q)).sum(1) / p_total + jnp.log(jnp.exp(q).sum(1) / p_total)


def _jensen_shannon(student: Logits, teacher: Logits, mix: float) -> PerToken:
    log_student = jax.nn.log_softmax(student)
    log_teacher = jax.nn.log_softmax(teacher)
    log_mixture = jnp.logaddexp(log_teacher + math.log(mix), log_student + math.log1p(-mix))
    teacher_terms = mix * jnp.exp(log_teacher) * (log_teacher - log_mixture)
    student_terms = (1 - mix) * jnp.exp(log_student) * (log_student - log_mixture)
    return (teacher_terms + student_terms).sum(1)


def _forward(student: Side, teacher: Side, labels: Labels, settings: Settings, chunk: int) -> tuple[Array, tuple]:
    """Computes the loss, and also each chunk's gradients while that chunk's logits exist."""
    has_weight = (labels.divergence != 0) | (labels.cross_entropy != 0)
    dtype = student.states.dtype
    is_fp16 = dtype == jnp.float16
    # The run's loss scale arrives only in the backward pass. Until then, fp16 gradients would underflow.
    gradient_dtype = jnp.float32 if is_fp16 else dtype
    cast_head = dataclasses.replace(student.head, weight=optax.tree.cast(student.head.weight, dtype))
    # Autodiff handles everything after the head's matmul. The gradients of the matmul itself are written out.
    head_without_weight = dataclasses.replace(student.head, weight=None)
    loss_and_gradients = jax.value_and_grad(_sum_loss, argnums=(0, 1))

    def add_chunk(sums: tuple[Array, Head], arrays: tuple[States, States, Labels]) -> tuple[tuple[Array, Head], States]:
        x, teacher_states, chunk_labels = arrays
        loss, (d_projected, d_chunk_head) = loss_and_gradients(
            cast_head.project(x), head_without_weight, Side(teacher_states, teacher.head), chunk_labels, settings
        )
        if cast_head.weight is None:
            d_x = d_projected
        else:
            scale = scale_into_fp16(abs(d_projected).max()) if is_fp16 else 1
            d_projected = (scale * d_projected).astype(dtype)
            d_x = einsum("tv,ve->te", d_projected, cast_head.weight, gradient_dtype) / scale
            # This is built as [embed, vocab], so that the much larger `d_projected` need not be transposed.
            d_weight = einsum("te,tv->ev", x, d_projected, jnp.float32) / scale
            d_chunk_head = dataclasses.replace(d_chunk_head, weight=d_weight)
        return optax.tree.add(sums, (loss, d_chunk_head)), d_x.astype(gradient_dtype)

    zeros = (jnp.zeros(()), jax.tree.map(lambda x: jnp.zeros(x.shape[::-1]), student.head))
    arrays = (student.states, teacher.states, labels)
    (total, d_head), d_states = scan_chunks(add_chunk, zeros, arrays, chunk, has_weight)
    d_head = jax.tree.map(jnp.transpose, d_head)
    return total, (Side(d_states, d_head), student)


def _backward(settings: Settings, chunk: int, saved: tuple, d_loss: Array) -> tuple[Side, None, None]:
    gradients, student = saved
    d_student = jax.tree.map(lambda gradient, x: (d_loss * gradient).astype(x.dtype), gradients, student)
    return d_student, None, None


chunked.defvjp(_forward, _backward)
