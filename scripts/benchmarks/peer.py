"""The PyTorch training script that jaxlm is measured against."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.processes import peak_resident_bytes
from benchmarks.train import Machine
from jaxlm.config import Config, OptimizerConfig
from jaxlm.data.batch import Batch
from jaxlm.errors import UserError

# When compiling, transformers gives "sdpa" a dense mask, which rules out the causal flash kernel. It gives no mask to
# the same function under another name.
transformers.AttentionInterface.register("causal_sdpa", sdpa_attention_forward)


class Peer:
    """Trains a model of transformers with flash attention, clipping and fused AdamW, and if asked torch's Muon."""

    def __init__(self, config: Config, folder: Path, machine: Machine, options: str) -> None:
        if not machine.on_cpu and not torch.cuda.is_available():
            raise UserError("jaxlm runs on a GPU that this PyTorch cannot use. Install a CUDA build of torch.")
        transformers.logging.disable_progress_bar()
        self._device = "cpu" if machine.on_cpu else "cuda"
        self._clip_norm = config.optimizer.clip_norm
        self._dtype = torch.float32 if "fp32" in options else getattr(torch, machine.dtype)
        self._scaler = torch.amp.GradScaler(self._device, enabled=self._dtype == torch.float16)
        # transformers holds all logits, so the micro-batch that fills a GPU for jaxlm would compile and then not fit.
        self._rows = machine.micro_batch_size if machine.on_cpu else max(machine.micro_batch_size // 2, 1)
        experts = "grouped_mm" if "grouped_mm" in options else "eager"
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, use_cache=False, attn_implementation="causal_sdpa", experts_implementation=experts
        ).to(self._device)
        self._optimizers = _make_optimizers(self._model.train(), config.optimizer)
        self._forward = torch.compile(self._summed_loss, dynamic=False) if "compile" in options else self._summed_loss

    def step(self, batch: Batch, lr: float) -> float:
        total = self._accumulate_what_fits(batch)
        for optimizer, _ in self._optimizers:
            self._scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._clip_norm or float("inf"))
        for optimizer, ratio in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * ratio
            self._scaler.step(optimizer)
        self._scaler.update()
        self._model.zero_grad()
        return total.item()

    def score(self, batches: list[Batch]) -> float:
        with torch.no_grad():
            total = sum(self._summed_loss(*self._tensors(batch)).item() for batch in batches)
        return total / sum(float(batch.weights.sum()) for batch in batches)

    def peak_bytes(self) -> int:
        return peak_resident_bytes() if self._device == "cpu" else torch.cuda.max_memory_allocated()

    def _accumulate_what_fits(self, batch: Batch) -> Any:
        while self._rows > 1:
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._accumulate(batch)
            self._model.zero_grad()
            self._rows //= 2
            print(f"PyTorch ran out of memory, and goes on with {self._rows} row(s) at a time.", file=sys.stderr)
            torch.cuda.reset_peak_memory_stats()
        return self._accumulate(batch)

    def _accumulate(self, batch: Batch) -> Any:
        total = torch.zeros((), device=self._device)
        count = float(batch.weights.sum())
        all_ids, all_labels = self._tensors(batch)
        for ids, labels in zip(all_ids.split(self._rows), all_labels.split(self._rows), strict=True):
            loss = self._forward(ids, labels) / count
            self._scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def _tensors(self, batch: Batch) -> tuple[Any, Any]:
        ids = torch.tensor(batch.tokens, device=self._device)
        targets = torch.tensor(batch.targets, device=self._device)
        weights = torch.tensor(batch.weights, device=self._device)
        return ids.long(), targets.long().masked_fill(weights == 0, -100)

    def _autocast(self) -> Any:
        return torch.autocast(self._device, self._dtype, enabled=self._dtype != torch.float32)

    def _summed_loss(self, ids: Any, labels: Any) -> Any:
        with self._autocast():
            logits = self._model(ids).logits.flatten(0, 1)
            return torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")


def _make_optimizers(model: Any, config: OptimizerConfig) -> list[tuple[Any, float]]:
    """Returns each optimizer with its factor on the learning rate."""
    in_layers = set()
    if config.kind == "muon":  # torch's Muon takes only matrices, so stacked experts stay with AdamW
        in_layers = {p for p in model.base_model.layers.parameters() if p.ndim == 2}
    matrices = [p for p in model.parameters() if p in in_layers]
    rest = [p for p in model.parameters() if p not in in_layers]
    groups = [
        {"params": [p for p in rest if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in rest if p.ndim == 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, config.lr, (config.beta1, config.beta2), config.eps, fused=True)
    if not matrices:
        return [(adamw, 1.0)]
    muon = torch.optim.Muon(
        matrices, weight_decay=config.decay_of_muon, momentum=config.muon_momentum, adjust_lr_fn=config.muon_scaling
    )
    return [(adamw, 1.0), (muon, config.muon_lr_ratio)]
