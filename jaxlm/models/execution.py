"""How a model is computed. None of this is stored with the weights, so all of it can change between runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxlm.config import KernelConfig, ModelConfig
from jaxlm.errors import UserError
from jaxlm.kernels import attention, grouped_matmul
from jaxlm.kernels.choice import choose_kernel
from jaxlm.parallel.devices import Device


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
