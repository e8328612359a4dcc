"""TRL's losses in the peer's step. Its frozen model is kept in bf16 where the step is, and nothing is recomputed."""

from pathlib import Path
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl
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
        self._loss = self._distil_in_chunks if "chunked" in options else self._distil
        if config.objective.kind == "dpo":
            self._trainer, self._loss = self._make_trainer(trained, machine), self._prefer
        for model in (self._model, self._frozen) if "compile" in options else ():
            model.model.compile(dynamic=False)
        if "loss" in options:
            self._loss = torch.compile(self._loss, dynamic=False)

    def _make_trainer(self, folder: Path, machine: Machine) -> Any:
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="a", pad_token="a")
        settings = trl.DPOConfig(
            str(folder / "trl"), use_cpu=machine.on_cpu, bf16=False, gradient_checkpointing=False, report_to="none"
        )
        unused = datasets.Dataset.from_list([{"prompt": "a", "chosen": "a", "rejected": "a"}])
        return trl.DPOTrainer(self._model, self._frozen, settings, train_dataset=unused, processing_class=tokenizer)

    def _accumulate(self, batch: Batch) -> Any:
        ids, weights = (torch.tensor(x, device=self._device).long() for x in (batch.tokens, batch.weights))
        with self._autocast():
            loss = self._loss(ids, weights)
        self._scaler.scale(loss).backward()
        return loss.detach()

    def _prefer(self, ids: Any, weights: Any) -> Any:
        ids, weights = (torch.cat([x[::2], x[1::2]]) for x in (ids, weights))
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "completion_mask": weights.roll(1, 1)}
        return self._trainer.compute_loss(self._model, inputs)

    def _distil(self, ids: Any, weights: Any) -> Any:
        with torch.no_grad():
            taught = self._frozen(ids).logits
        logits = self._model(ids).logits.float()  # as accelerate hands them to a trainer
        return GKDTrainer.generalized_jsd_loss(logits, taught.float(), beta=0, reduction="sum") / weights.sum()

    def _distil_in_chunks(self, ids: Any, weights: Any) -> Any:
        with torch.no_grad():
            taught = self._frozen.model(ids).last_hidden_state
        heads = self._model.lm_head.weight, self._frozen.lm_head.weight
        return _chunked_divergence_loss(self._model.model(ids).last_hidden_state, taught, *heads, weights, beta=0)[0]
