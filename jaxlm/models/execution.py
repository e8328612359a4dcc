"""How a model is computed. None of this is stored with the weights, so all of it can change between runs.

What a layer keeps for its backward pass. What is cheap is computed again, which halves the activations' memory.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jaxtyping import Array, PyTree

from jaxlm.config import KernelConfig, ModelConfig
from jaxlm.errors import UserError
from jaxlm.kernels import attention, grouped_matmul
from jaxlm.kernels.choice import choose_kernel
from jaxlm.parallel.devices import Device
from jaxlm.parallel.fsdp import gather_shards


@dataclass(frozen=True)
class Execution:
    dtype: str = "float32"
    attention: str = "blockwise"
    experts: str = "loop"
    remat: bool = False
    loss_chunk: int = 512
    gather_by_layer: bool = False
    """Under FSDP: each layer gathers its weights when it runs, in place of all being gathered once a step."""
    on_cpu: bool = True
    """On a CPU memory is what is scarce, and on an accelerator passes over it."""


@dataclass(frozen=True)
class Workload:
    """The rows that a model will be run on."""

    time: int
    masked: bool
    """Whether they have segment ids."""
    deterministic: bool = False


def choose_execution(
    models: Sequence[ModelConfig], workloads: Sequence[Workload], wanted: KernelConfig, dtype: str, device: Device
) -> Execution:
    """The kernels for models that run together, such as a student and its teacher. Training and inference share it."""
    chosen: dict[str, Any] = {}
    if heads := [attention_shape(model, rows, dtype) for model in models if model.causal for rows in workloads]:
        chosen["attention"] = choose_kernel(
            "kernels.attention", wanted.attention, attention.KERNELS, device, heads, attention.self_check
        )
    if experts := [experts_shape(model, dtype) for model in models if model.expert_layers]:
        chosen["experts"] = choose_kernel(
            "kernels.experts", wanted.experts, grouped_matmul.KERNELS, device, experts, grouped_matmul.self_check
        )
    on_cpu = device.platform == "cpu"
    if wanted.loss_chunk:
        chosen["loss_chunk"] = wanted.loss_chunk
    elif not on_cpu:
        chosen["loss_chunk"] = 8192 if models[0].vocab_size <= 2**17 else 4096
    return Execution(dtype=dtype, on_cpu=on_cpu, **chosen)


def inference_workloads(model: ModelConfig) -> list[Workload]:
    """A loaded model may be given anything. Its whole context could be too long to check a mask for."""
    time = min(model.max_position_embeddings, 4096)
    return [Workload(time, masked=True), Workload(time, masked=False)]


def attention_shape(model: ModelConfig, workload: Workload, dtype: str) -> attention.Shape:
    return attention.Shape(
        heads=model.num_attention_heads,
        kv_heads=model.kv_heads,
        qk=model.head_size,
        v=model.value_size,
        time=workload.time,
        dtype=dtype,
        masked=workload.masked,
        window=next((layer.window for layer in model.layers if layer.window), None),
        deterministic=workload.deterministic,
    )


def experts_shape(model: ModelConfig, dtype: str) -> grouped_matmul.Shape:
    return grouped_matmul.Shape(
        model.n_routed_experts, model.num_experts_per_tok, model.hidden_size, model.moe_intermediate_size, dtype
    )


def check_kernel_names(wanted: KernelConfig) -> None:
    for field, kernels in (("attention", attention.KERNELS), ("experts", grouped_matmul.KERNELS)):
        if (name := getattr(wanted, field)) not in ("auto", *kernels):
            raise UserError(f"kernels.{field} is {name!r}. Use auto, or one of {', '.join(kernels)}.")


_NOT_KEPT = {
    "add", "sub", "mul", "div", "neg", "square", "integer_pow", "logistic", "tanh", "one_minus_square",
    "convert_element_type", "reshape", "transpose", "broadcast_in_dim", "split", "slice",
    "concatenate", "pad", "all_gather",
}  # fmt: skip


def keep(x: Array) -> Array:
    """Has the backward pass keep `x`, if it needs it, in place of what `x` was made from."""
    return checkpoint_name(x, "kept")


def run_layer(execution: Execution, layer: nnx.Module, *inputs: PyTree) -> PyTree:
    """`layer(*inputs)`, with its weights gathered if they are shards. Under remat, only the inputs are kept."""
    return _make_runner(execution.remat, in_turn=execution.remat or execution.gather_by_layer)(layer, *inputs)


@functools.cache
def _make_runner(remat: bool, in_turn: bool) -> Callable[..., PyTree]:
    def call(layer: nnx.Module, x: Array, *inputs: PyTree) -> PyTree:
        if in_turn:  # XLA would gather all weights early, and put off their gradients, holding what they are made from
            layer, x = jax.lax.optimization_barrier((layer, x))
        return gather_shards(layer)(x, *inputs)

    # Under jit, layers of one shape are traced and differentiated once. XLA still sees them unrolled.
    return jax.jit(jax.checkpoint(call, policy=None if remat else _is_worth_keeping))


def _is_worth_keeping(primitive: Primitive, *_: object, **__: object) -> bool:
    return primitive.name not in _NOT_KEPT
