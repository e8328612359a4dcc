"""Opens and writes a Hugging Face folder. One that is opened may be a download from the Hub.

An export holds safetensors (in shards above 2 GB), the configs, the tokenizer with its chat template, and a model card
that names the base and the data (of a local path, only its last part).

- Tensors keep their dtype, and trained weights are float32. So an import comes back bit for bit, except that DeepSeek
  takes the form that vLLM assumes. With `--dtype`, the router's bias stays float32, and a value beyond float16's range
  is an error.
- RoPE is written under both its spellings, because transformers 4 ignores `rope_parameters`. OLMo 2 with scaled RoPE
  needs transformers 5.
- The tokenizer's class is `PreTrainedTokenizerFast`, since others rebuild parts of `tokenizer.json`. For `qwen2`,
  `AutoTokenizer` takes Qwen's class regardless, so `bpe` splits as Qwen does there. With any other tokenizer, the
  model is written as the `llama` that computes the same, or is refused if it has a sliding window.
- A SentencePiece model is written as `tokenizer.model`, and as a `tokenizer.json` made from it.
- Experts are written one by one. For widths that are no multiple of 16 bytes, transformers needs
  `experts_implementation="eager"`.

A folder that is read holds safetensors or `pytorch_model.bin`, whole or in shards, with experts fused or one by one.

- A tensor that is missing, unexpected or of the wrong shape fails by name, as do quantised weights.
- Multi-token-prediction layers, stored RoPE tables and BERT's pooler are skipped, with a notice.
- An adapter beside the model is applied, as in transformers. To open the model alone, give its `model.safetensors`.
- Code in `auto_map` is never run. If it names another class than transformers' own, the model is refused.
- With YaRN, the context is at least the original one times the factor.
- `attention_dropout` is not applied in training.
- A tied head that differs from the embedding is refused; `--set tie_word_embeddings=false` loads it.

vLLM's DeepSeek reads less of a config than transformers does. This is the same model in the form that it assumes.

It never ties the head and always turns adjacent rotary channels, so the export has a head of its own and its rotary
rows in that order. It has no `attention_bias`, and kernels only for latents of 320 or 576 channels; for the presets'
sizes, set `VLLM_MLA_DISABLE=1`. All of this is read from its source, and has not been run.
"""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import bridge
import bridge.configs
from jaxlm.config import ModelConfig, updated
from jaxlm.console import abridge
from jaxlm.convert.cards import describe_conversion, write_card
from jaxlm.convert.from_torch import parse_overrides, training_of
from jaxlm.convert.schedulers import trainer_settings
from jaxlm.convert.stored import (
    WITHOUT_OPTIMIZER,
    StoredModel,
    Tensors,
    Training,
    guard_tensors,
    list_changes,
    override_config,
    translate_errors,
    untie_head,
)
from jaxlm.errors import UserError
from jaxlm.files import expand_home, json_bytes, read_json, read_json_if_any
from jaxlm.hub import folder_of
from jaxlm.tokenizer.loading import HUB_FILES, splits_as_qwen, tokenizer_in

log = logging.getLogger(__name__)

_LATENT_SIZES = (320, 576)  # of its kernels for latent attention


def fit_for_vllm(model: StoredModel) -> StoredModel:
    config = model.config
    if config.attention_bias:
        log.warning("vLLM's DeepSeek has no attention_bias, so only transformers will load this export.")
    if (latent := config.kv_lora_rank + config.qk_rope_head_dim) not in _LATENT_SIZES:
        log.info("vLLM has no kernel for latents of %d channels, so serve this with VLLM_MLA_DISABLE=1.", latent)
    return untie_head(interleave_rope(model))


def interleave_rope(model: StoredModel) -> StoredModel:
    """Moves each rotary channel next to the one that it turns with. They end each head, and the latent."""
    config, rotary = model.config, model.config.qk_rope_head_dim
    if config.rope_interleave:
        return model
    widths = {
        "q_proj": config.head_size,
        "q_b_proj": config.head_size,
        "kv_a_proj_with_mqa": config.kv_lora_rank + rotary,
    }

    def reorder(tensors: Tensors, name: str) -> np.ndarray:
        array, width = tensors[name], widths.get(name.split(".")[-2])
        if width is None:
            return array
        order = np.arange(len(array)).reshape(-1, width)
        order[:, -rotary:] = order[:, -rotary:].reshape(-1, 2, rotary // 2).mT.reshape(-1, rotary)
        return array[order.ravel()]

    def read() -> Tensors:
        tensors = model.read()
        return bridge.LazyTensors({name: functools.partial(reorder, tensors, name) for name in tensors})

    return dataclasses.replace(model, config=dataclasses.replace(config, rope_interleave=True), read=read)


DESCRIPTION = (*HUB_FILES, "generation_config.json")
"""The files of a model besides its weights, which are downloaded only when they are read."""


def open_hugging_face(ref: str, folder: Path, overrides: Mapping[str, Any]) -> StoredModel:
    generation = read_json_if_any(folder / "generation_config.json")
    stored = read_json(folder / "config.json") | {key: overrides[key] for key in ["model_type"] if key in overrides}
    with translate_errors(ref):
        values = bridge.config_from_hf(stored)
    if generation.get("eos_token_id") is not None:  # these are the ids at which transformers stops
        values["eos_token_id"] = generation["eos_token_id"]
    if "model_type" not in overrides:
        _require_no_own_code(ref, stored)
    own = _with_stretched_context(updated(ModelConfig(), values, "model."))
    config = override_config(own, overrides)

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
            found = training_of(ref, bridge.checkpoint_from(content, **parse_overrides(overrides)))
        schedule = trainer_settings(content.get("args"), read_json_if_any(folder / "trainer_state.json"))
        return found and found._replace(schedule=schedule)

    path = None if pinned else str(folder.resolve())
    return StoredModel(
        config,
        tokenizer_in(folder),
        read,
        training,
        generation_config=generation,
        lineage=describe_conversion(path or ref, is_on_hub=bool(pinned)),
        pinned=pinned,
        path=path,
        changes=list_changes(own, config),
    )


def _require_no_own_code(ref: str, stored: Mapping[str, Any]) -> None:
    """A class under the name of transformers' own dates from before transformers had it, as DeepSeek-V3's does."""
    usual = bridge.configs.family_of(stored).architecture
    classes = stored["auto_map"] if isinstance(stored.get("auto_map"), dict) else {}
    named = str(classes.get("AutoModelForCausalLM") or classes.get("AutoModelForMaskedLM") or usual)
    if named.rpartition(".")[2] != str(usual):
        raise UserError(
            f"{ref} is computed by code of its own ({named:.100} in auto_map), which jaxlm never runs. If that "
            f"computes just what {usual} does, add --set model_type={stored['model_type']}, or remove auto_map from "
            "config.json."
        )


def _with_stretched_context(config: ModelConfig) -> ModelConfig:
    """Qwen's model cards have users add YaRN to config.json, and leave `max_position_embeddings` as it is."""
    if config.rope_type != "yarn" or config.max_position_embeddings != config.original_context:
        return config
    stretched = int(config.original_context * max(config.rope_factor, 1))
    context = {"max_position_embeddings": stretched, "rope_original_max_position_embeddings": config.original_context}
    return updated(config, context, "model.")


def _find_training_files(folder: Path) -> dict[str, Path]:
    """The Trainer's and accelerate's, by what they hold."""
    names = ("optimizer.bin", "scheduler.bin", "optimizer.pt", "scheduler.pt")
    files = {file.stem: file for file in map(folder.joinpath, names) if file.is_file()}
    others = [*folder.glob("optimizer*"), *folder.glob("global_step*")]  # further optimizers, FSDP's and DeepSpeed's
    if unread := sorted(file.name for file in others if file != files.get("optimizer")):
        raise UserError(f"{folder} has optimizer state that cannot be read: {abridge(unread)}.{WITHOUT_OPTIMIZER}")
    return files


def write_hf(model: StoredModel, folder: Path) -> None:
    if model.config.model_type == "deepseek_v3":
        model = fit_for_vllm(model)
    if model.config.model_type == "qwen2" and model.tokenizer and not splits_as_qwen(model.tokenizer):
        model = _qwen2_as_llama(model)
    config = dataclasses.asdict(model.config)
    weights = model.read()
    tensors = bridge.tensors_to_hf(weights, config)
    folder.mkdir()
    bridge.write_safetensors(tensors, folder)
    hf_config = bridge.config_to_hf(config, weights["norm.weight"].dtype.name)
    (folder / "config.json").write_bytes(json_bytes(hf_config))

    write_generation_config(model, folder)
    if model.tokenizer is not None:
        model.tokenizer.save(folder)
    write_card(model, hf_config["architectures"][0], hf_config["dtype"], folder)


def write_generation_config(model: StoredModel, folder: Path) -> None:
    hf_config = bridge.config_to_hf(dataclasses.asdict(model.config), "float32")
    ids = {key: value for key, value in hf_config.items() if key.endswith("_token_id") and value is not None}
    kept = {key: value for key, value in model.generation_config.items() if key != "_from_model_config"}
    (folder / "generation_config.json").write_bytes(json_bytes(kept | ids))


def _qwen2_as_llama(model: StoredModel) -> StoredModel:
    """Qwen2 is a Llama with biases in its attention, of which that of `o_proj` is zero."""
    config = model.config
    cause = "For a qwen2 model, AutoTokenizer splits text in Qwen's way, which this tokenizer does not"
    if any(layer.window for layer in config.layers) or config.hidden_size % config.num_attention_heads:
        raise UserError(f"{cause}, and no llama has this model's windows or heads. Use --format torch.")
    log.info("%s. So the model is written as the llama that computes the same.", cause)
    weights = model.read()
    zeros = functools.partial(np.zeros, config.hidden_size, weights["norm.weight"].dtype)
    loaders: dict[str, Any] = {name: functools.partial(weights.__getitem__, name) for name in weights}
    loaders |= {f"layers.{index}.self_attn.o_proj.bias": zeros for index in range(config.num_hidden_layers)}
    config = dataclasses.replace(config, model_type="llama", attention_bias=True, sliding_window=None, layer_types=())
    return dataclasses.replace(model, config=config, read=lambda: bridge.LazyTensors(loaders))
