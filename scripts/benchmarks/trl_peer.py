"""The PyTorch peer's step with TRL's distillation losses.

The frozen model is stored in the step's precision, and gradient checkpointing is off.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from trl.experimental.gkd import GKDTrainer
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from benchmarks.peer import Peer
from benchmarks.train import Machine
from jaxlm.config import Config
from jaxlm.data.batch import Batch


class TrlPeer(Peer):
    def __init__(self, config: Config, trained: Path, frozen: Path, machine: Machine, options: str) -> None:
        super().__init__(config, trained, machine, options.replace("compile", ""))
        self._frozen = transformers.AutoModelForCausalLM.from_pretrained(
            frozen, use_cache=False, attn_implementation="causal_sdpa", dtype=self._dtype
        ).to(self._device)
        if "chunked" in options:
            self._loss = self._chunked_distillation_loss
        else:
            self._loss = self._distillation_loss
        if "compile" in options:
            self._model.model.compile(dynamic=False)
            self._frozen.model.compile(dynamic=False)
        if "loss" in options:
            self._loss = torch.compile(self._loss, dynamic=False)

    def _accumulate(self, batch: Batch) -> Any:
        ids = torch.tensor(batch.tokens, device=self._device).long()
        weights = torch.tensor(batch.weights, device=self._device).long()
        with self._autocast():
            loss = self._loss(ids, weights)
        self._scaler.scale(loss).backward()
        return loss.detach()

    def _distillation_loss(self, ids: Any, weights: Any) -> Any:
        with torch.no_grad():
            teacher = self._frozen(ids).logits
        student = self._model(ids).logits.float()  # as accelerate hands them to a trainer
        return GKDTrainer.generalized_jsd_loss(student, teacher.float(), beta=0, reduction="sum") / weights.sum()

    def _chunked_distillation_loss(self, ids: Any, weights: Any) -> Any:
        with torch.no_grad():
            teacher = self._frozen.model(ids).last_hidden_state
        heads = self._model.lm_head.weight, self._frozen.lm_head.weight
        student = self._model.model(ids).last_hidden_state
        return _chunked_divergence_loss(student, teacher, *heads, weights, beta=0)[0]
