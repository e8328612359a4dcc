"""How a model is computed: its dtype, its kernels, and whether it scans its layers and uses remat.

None of this is stored with the weights, so all of it can change from one run to the next.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from jaxlm.config import KernelConfig, ModelConfig
from jaxlm.errors import UserError
from jaxlm.kernels import attention, grouped_matmul
from jaxlm.kernels.choice import choose_kernel
from jaxlm.parallel.devices import Device


@dataclass(frozen=True)
class Execution:
    """The settings that decide a model's speed and memory use. The defaults suit a CPU."""

    dtype: str = "float32"
    """The compute dtype, which activations and matmuls have."""
    attention: str = "blockwise"
    """A name in `attention.KERNELS`."""
    experts: str = "loop"
    """A name in `grouped_matmul.KERNELS`."""
    remat: bool = False
    """Whether each layer is recomputed in the backward pass, which PyTorch calls activation checkpointing."""
    scan_layers: bool = False
    """Whether layers that repeat are compiled once, as a loop. That compiles sooner, and runs a little slower."""
    loss_chunk: int = 512
    """The number of tokens whose logits are in memory at a time."""
    sparse_targets: bool = False
    """Whether the output head skips the tokens that have no weight in the loss. That costs a sort of the tokens."""
    gather_by_layer: bool = False
    """Under FSDP, whether each layer gathers its own weights when it runs. Otherwise all are gathered once a step."""
    deterministic: bool = False
    """Whether a GPU has to give the same bits in every process."""
    on_cpu: bool = True
    """On a CPU, the model prefers to save memory. On an accelerator, it prefers to save memory bandwidth."""

    @property
    def avoids_bf16_stacks(self) -> bool:
        """Whether a scan stacks its gradients as fp32, and its saved activations as uint16.

        To write one layer's slice into a bf16 stack, XLA's CPU backend would convert the whole stack.
        """
        return self.scan_layers and self.on_cpu and self.dtype == "bfloat16"


@dataclass(frozen=True)
class Workload:
    """Describes the rows of tokens that a model will run on."""

    time: int
    """The number of tokens in a row."""
    masked: bool
    """Whether the rows have segment ids."""
    deterministic: bool = False
    branched: bool = False
    """Whether the rows have branch ids too."""
    sparse_targets: bool = False
    """Whether many tokens have no weight in the loss, as the prompts of chats do."""


def choose_execution(
    models: Sequence[ModelConfig], workloads: Sequence[Workload], wanted: KernelConfig, dtype: str, device: Device
) -> Execution:
    """Chooses kernels that suit all of `models`, such as a student and its teacher, for training or for inference."""
    deterministic = any(rows.deterministic for rows in workloads)
    execution = Execution(dtype=dtype, deterministic=deterministic, on_cpu=device.platform == "cpu")

    causal_models = [model for model in models if model.causal]
    attention_shapes = [
        attention_shape(model, rows, dtype) for model, rows in itertools.product(causal_models, workloads)
    ]
    if attention_shapes:
        kernels = attention.rank_kernels(attention_shapes)
        kernel = choose_kernel(
            "kernels.attention", wanted.attention, kernels, device, attention_shapes, attention.self_check
        )
        execution = dataclasses.replace(execution, attention=kernel)

    expert_shapes = [experts_shape(model, dtype) for model in models if model.expert_layers]
    if expert_shapes:
        kernel = choose_kernel(
            "kernels.experts", wanted.experts, grouped_matmul.KERNELS, device, expert_shapes, grouped_matmul.self_check
        )
        execution = dataclasses.replace(execution, experts=kernel)

    sparse_targets = any(rows.sparse_targets for rows in workloads)
    loss_chunk = wanted.loss_chunk or _choose_loss_chunk(execution.on_cpu, models[0].vocab_size, sparse_targets)
    return dataclasses.replace(execution, loss_chunk=loss_chunk, sparse_targets=sparse_targets)


def _choose_loss_chunk(on_cpu: bool, vocab_size: int, sparse_targets: bool) -> int:
    """Larger chunks make faster matmuls. But only whole chunks are skipped, so sparse targets get smaller ones."""
    if on_cpu:
        return 128 if sparse_targets else 512
    if sparse_targets:
        return 2048
    return 8192 if vocab_size <= 2**17 else 4096


def inference_workloads(model: ModelConfig) -> list[Workload]:
    """Returns the workloads to prepare a loaded model for. Its user may pass rows with or without a mask."""
    time = min(model.max_position_embeddings, 4096)  # a mask for the whole context could be too large to check
    return [Workload(time, masked=True, branched=True, sparse_targets=True), Workload(time, masked=False)]


def attention_shape(model: ModelConfig, workload: Workload, dtype: str) -> attention.Shape:
    windows = [layer.window for layer in model.layers if layer.window]
    return attention.Shape(
        heads=model.num_attention_heads,
        kv_heads=model.kv_heads,
        qk=model.head_size,
        v=model.value_size,
        time=workload.time,
        dtype=dtype,
        masked=workload.masked,
        window=windows[0] if windows else None,
        deterministic=workload.deterministic,
        branched=workload.branched,
    )


def experts_shape(model: ModelConfig, dtype: str) -> grouped_matmul.Shape:
    return grouped_matmul.Shape(
        experts=model.n_routed_experts,
        per_token=model.num_experts_per_tok,
        width=model.hidden_size,
        inner=model.moe_intermediate_size,
        dtype=dtype,
    )


def check_kernel_names(wanted: KernelConfig) -> None:
    for field, kernels in (("attention", attention.KERNELS), ("experts", grouped_matmul.KERNELS)):
        name = getattr(wanted, field)
        if name != "auto" and name not in kernels:
            raise UserError(
                f"kernels.{field} is {name!r}, but there is no such kernel. Use auto, or one of {', '.join(kernels)}."
            )
