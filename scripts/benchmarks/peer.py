"""The PyTorch training script that jaxlm is measured against."""

import resource
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from jaxlm.config import Config
from jaxlm.data.batch import Batch
from jaxlm.errors import UserError

# Under its own name, SDPA is handed a dense mask when compiled, which keeps it from its causal flash kernel.
transformers.AttentionInterface.register("causal_sdpa", sdpa_attention_forward)


class Peer:
    """transformers with flash attention, fused AdamW and clipping."""

    def __init__(self, config: Config, folder: Path, on_cpu: bool, dtype: str, options: str) -> None:
        if not on_cpu and not torch.cuda.is_available():
            raise UserError("jaxlm runs on a GPU that this PyTorch cannot use. Install a CUDA build of torch.")
        transformers.logging.disable_progress_bar()
        self._device, self._bf16, self._adam = "cpu" if on_cpu else "cuda", dtype == "bfloat16", config.optimizer
        experts = "grouped_mm" if "grouped_mm" in options else "eager"
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, use_cache=False, attn_implementation="causal_sdpa", experts_implementation=experts
        ).to(self._device)
        parameters, adam = list(self._model.train().parameters()), self._adam
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": adam.weight_decay},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, adam.lr, (adam.beta1, adam.beta2), adam.eps, fused=True)
        self._forward = torch.compile(self._summed_loss) if "compile" in options else self._summed_loss

    def step(self, batch: Batch, lr: float, micro_batch_size: int) -> float:
        total, count = torch.zeros((), device=self._device), float(batch.weights.sum())
        for ids, labels in zip(*(x.split(micro_batch_size) for x in self._tensors(batch)), strict=True):
            loss = self._forward(ids, labels) / count
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._adam.clip_norm or float("inf"))
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        return total.item()

    def score(self, batches: list[Batch]) -> float:
        with torch.no_grad():
            total = sum(self._summed_loss(*self._tensors(batch)).item() for batch in batches)
        return total / sum(float(batch.weights.sum()) for batch in batches)

    def peak_bytes(self) -> int:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return resident if self._device == "cpu" else torch.cuda.max_memory_allocated()

    def _tensors(self, batch: Batch) -> tuple[Any, Any]:
        ids, targets, weights = (torch.tensor(x, device=self._device) for x in batch[:3])
        return ids.long(), targets.long().masked_fill(weights == 0, -100)

    def _summed_loss(self, ids: Any, labels: Any) -> Any:
        with torch.autocast(self._device, torch.bfloat16, enabled=self._bf16):
            logits = self._model(ids).logits.flatten(0, 1)
            return torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")
