"""Opens and writes a Hugging Face folder. One that is opened may be a download from the Hub.

An export holds safetensors (in shards above 2 GB), the configs, the tokenizer with its chat template, and a model card
that names the base and the data (of a local path, only its last part).

- Tensors keep their dtype, and trained weights are float32. So an import comes back bit for bit, except that DeepSeek
  takes the form that vLLM assumes. With `--dtype`, the router's bias stays float32, and a value beyond float16's range
  is an error.
- RoPE is written under both its spellings, because transformers 4 ignores `rope_parameters`. OLMo 2 with scaled RoPE
  needs transformers 5.
- The tokenizer's class is `PreTrainedTokenizerFast`, since others rebuild parts of `tokenizer.json`. For `qwen2`,
  `AutoTokenizer` takes Qwen's class regardless, so `bpe` splits as Qwen does there, and any other draws a warning.
- A SentencePiece model is written as `tokenizer.model`, and as a `tokenizer.json` made from it.
- Experts are written one by one. For widths that are no multiple of 16 bytes, transformers needs
  `experts_implementation="eager"`.

A folder that is read holds safetensors or `pytorch_model.bin`, whole or in shards, with experts fused or one by one.

- A tensor that is missing, unexpected or of the wrong shape fails by name, as do quantised weights.
- Multi-token-prediction layers, stored RoPE tables and BERT's pooler are skipped, with a notice.
- `attention_dropout`, code in `auto_map` and an adapter beside the model are not applied, with a warning.
- A tied head that differs from the embedding is refused; `--set tie_word_embeddings=false` loads it.
"""

import dataclasses
import functools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import bridge
from jaxlm.config import ModelConfig
from jaxlm.console import abridge
from jaxlm.convert.cards import describe_conversion, write_card
from jaxlm.convert.formats.from_torch import parse_overrides, training_of
from jaxlm.convert.formats.vllm import fit_for_vllm
from jaxlm.convert.stored import (
    WITHOUT_OPTIMIZER,
    StoredModel,
    Tensors,
    Training,
    guard_tensors,
    override_config,
    translate_errors,
)
from jaxlm.files import expand_home, json_bytes, read_json, read_json_if_any
from jaxlm.hub import folder_of
from jaxlm.tokenizer.bpe import QWEN_SPLIT
from jaxlm.tokenizer.loading import HUB_FILES, tokenizer_in

log = logging.getLogger(__name__)

DESCRIPTION = (*HUB_FILES, "generation_config.json")
"""The files of a model besides its weights, which are downloaded only when they are read."""


def open_hugging_face(ref: str, folder: Path, overrides: Mapping[str, Any]) -> StoredModel:
    generation = read_json_if_any(folder / "generation_config.json")
    stored = read_json(folder / "config.json") | {key: overrides[key] for key in ["model_type"] if key in overrides}
    with translate_errors(ref):
        values = bridge.config_from_hf(stored)
    if generation.get("eos_token_id") is not None:  # these are the ids at which transformers stops
        values["eos_token_id"] = generation["eos_token_id"]
    config = override_config(ModelConfig(), values | dict(overrides))

    pinned = None if expand_home(ref).exists() else f"{ref.partition('@')[0]}@{folder.name}"

    @functools.cache
    def read() -> Tensors:
        found = folder_of(pinned or ref, ("model*.safetensors", "model.safetensors.index.json"))
        found = found if any(found.glob("model*.safetensors")) else folder_of(pinned or ref, ("pytorch_model*.bin*",))
        with translate_errors(ref):
            return guard_tensors(bridge.tensors_from_hf(bridge.read_weights(found), dataclasses.asdict(config)), ref)

    def training() -> Training | None:
        files = _find_training_files(folder)
        if "optimizer" not in files:
            return None
        plain = dataclasses.asdict(config)
        with translate_errors(ref, WITHOUT_OPTIMIZER):
            content = {f"{name}_state_dict": bridge.read_torch(file) for name, file in files.items()}
            content |= {"model_state_dict": dict(bridge.tensors_to_hf(read(), plain)), "config": stored}
            file = folder / "training_args.bin"
            content |= {"args": bridge.read_torch(file)} if file.is_file() else {}
            return training_of(ref, bridge.checkpoint_from(content, **parse_overrides(overrides)))

    if stored.get("auto_map"):
        log.warning("%s names code of its own in auto_map, which is not run. It is read as %s.", ref, config.model_type)
    path = None if pinned else str(folder.resolve())
    lineage = describe_conversion(path or ref, is_on_hub=bool(pinned))
    return StoredModel(
        config, tokenizer_in(folder), read, training, None, generation, lineage, pinned=pinned, path=path
    )


def _find_training_files(folder: Path) -> dict[str, Path]:
    """The Trainer's and accelerate's, by what they hold."""
    names = ("optimizer.bin", "scheduler.bin", "optimizer.pt", "scheduler.pt")
    files = {file.stem: file for file in map(folder.joinpath, names) if file.is_file()}
    others = [*folder.glob("optimizer*"), *folder.glob("global_step*")]  # further optimizers, FSDP's and DeepSpeed's
    if unread := sorted(file.name for file in others if file != files.get("optimizer")):
        log.warning("%s has optimizer state that is not read: %s.", folder, abridge(unread))
    return files


def write_hf(model: StoredModel, folder: Path) -> None:
    if model.config.model_type == "deepseek_v3":
        model = fit_for_vllm(model)
    config = dataclasses.asdict(model.config)
    weights = model.read()
    tensors = bridge.tensors_to_hf(weights, config)
    folder.mkdir()
    bridge.write_safetensors(tensors, folder)
    hf_config = bridge.config_to_hf(config, weights["norm.weight"].dtype.name)
    (folder / "config.json").write_bytes(json_bytes(hf_config))

    generation = {key: value for key, value in hf_config.items() if key.endswith("_token_id") and value is not None}
    kept = {key: value for key, value in model.generation_config.items() if key != "_from_model_config"}
    (folder / "generation_config.json").write_bytes(json_bytes(kept | generation))
    if model.tokenizer is not None:
        model.tokenizer.save(folder)
        if (
            model.config.model_type == "qwen2"
            and json.dumps(QWEN_SPLIT).encode() not in (folder / "tokenizer.json").read_bytes()
        ):
            log.warning(
                "For a qwen2 model, AutoTokenizer splits text in Qwen's way, which this tokenizer does not. Load it "
                "with PreTrainedTokenizerFast."
            )
    write_card(model, hf_config["architectures"][0], hf_config["dtype"], folder)
