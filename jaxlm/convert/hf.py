"""Opens and writes Hugging Face folders. A folder that is opened may be a download from the Hub.

An export holds safetensors (in shards above 2 GB), the configs, the tokenizer with its chat template, and a model card.
The card's title is the name of the folder, or of the repository that it is pushed to. The card names the base model and
the data, but shows only the last part of a local path.

- Tensors keep their dtype, and trained weights are float32. An imported model therefore comes back bit for bit, except
  for DeepSeek (see below). With `--dtype`, the router's bias stays float32, and a value beyond float16's range is an
  error.
- RoPE's settings are written in both of their forms, because transformers 4 ignores `rope_parameters`. OLMo 2 with
  scaled RoPE needs transformers 5.
- The tokenizer's class is `PreTrainedTokenizerFast`, because other classes rebuild parts of `tokenizer.json`. For a
  `qwen2` model, `AutoTokenizer` uses Qwen's class regardless, so jaxlm's `bpe` splits text in Qwen's way for that
  family. With any other tokenizer, the model is written as an equivalent `llama`, or refused if it has a sliding
  window.
- After `jaxlm vocab --add`, `new_tokens.json` lists the ids that have yet to be trained. An export of the trained run
  has no such file.
- A SentencePiece model is written as `tokenizer.model`, and also converted to a `tokenizer.json`.
- Experts are written one by one. If their widths are not multiples of 16 bytes, transformers needs
  `experts_implementation="eager"`.

A folder that is opened may hold safetensors or `pytorch_model.bin`, whole or in shards, with its experts fused or one
by one.

- A missing, unexpected, wrongly shaped or quantised tensor is an error that names the tensor.
- A vision encoder, multi-token-prediction layers, stored RoPE tables and BERT's pooler are skipped, with a notice.
- An adapter beside the model is applied, as in transformers. To open the model alone, give its `model.safetensors`.
- Code in `auto_map` is never run. If it names a class other than transformers' own, the model is refused.
- With YaRN, the context is at least the original context times the factor.
- `attention_dropout` is not applied in training.
- A tied head that differs from the embedding is refused. `--set tie_word_embeddings=false` loads such a model.

vLLM's DeepSeek ignores some fields of the config: it never ties the head, and its RoPE always rotates adjacent
channels. So a DeepSeek export has a head of its own, and its rotary rows in that order. vLLM also lacks
`attention_bias`, and has kernels only for latents of 320 or 576 channels; for the presets' sizes, set
`VLLM_MLA_DISABLE=1`. All of this comes from reading vLLM's source, and has not been run.
"""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import bridge
from bridge.checkpoints import list_optimizer_files, read_trainer_checkpoint
from bridge.configs import family_of, text_config
from jaxlm.config import ModelConfig, updated
from jaxlm.convert.cards import describe_conversion, write_card
from jaxlm.convert.from_torch import parse_overrides, training_state_of
from jaxlm.convert.stored import (
    WEIGHTS_ONLY_HINT,
    StoredModel,
    Tensors,
    TrainingState,
    interleave_rope,
    list_changes,
    override_config,
    translate_errors,
    translate_read_errors,
    untie_head,
    with_attention_bias,
)
from jaxlm.errors import UserError
from jaxlm.files import expand_home, json_bytes, read_json, read_json_if_any
from jaxlm.hub import folder_of
from jaxlm.tokenizer.loading import HUB_FILES, splits_as_qwen, tokenizer_in

log = logging.getLogger(__name__)

METADATA_FILES = (*HUB_FILES, "generation_config.json")
"""The files that are downloaded when a model is opened. Its weights are downloaded only when they are read."""
NEW_TOKENS_FILE = "new_tokens.json"
"""It lists the ids whose rows `jaxlm vocab` has added and nothing has trained yet, so that LoRA knows to train them."""
_VLLM_LATENT_SIZES = (320, 576)


# Opening


def open_hugging_face(ref: str, folder: Path, overrides: Mapping[str, Any]) -> StoredModel:
    """Opens `ref`, a folder or a Hub id, whose `METADATA_FILES` are in `folder`."""
    generation_config = read_json_if_any(folder / "generation_config.json")
    hf_config = text_config(read_json(folder / "config.json"))
    if "model_type" in overrides:
        hf_config["model_type"] = overrides["model_type"]
    with translate_errors(ref):
        fields = bridge.config_from_hf(hf_config)
    if generation_config.get("eos_token_id") is not None:  # transformers stops at these, not at config.json's
        fields["eos_token_id"] = generation_config["eos_token_id"]
    if "model_type" not in overrides:
        _require_no_custom_code(ref, hf_config)
    stored_config = _with_yarn_context(updated(ModelConfig(), fields, "model."))
    config = override_config(stored_config, overrides)

    if expand_home(ref).exists():
        path = str(folder.resolve())
        pinned = None
    else:
        path = None
        pinned = f"{ref.partition('@')[0]}@{folder.name}"  # the Hub's cache names a snapshot after its commit

    @functools.cache
    def read() -> Tensors:
        weights_folder = _fetch_weights(pinned or ref)
        with translate_errors(ref):
            weights = bridge.tensors_from_hf(bridge.read_weights(weights_folder), dataclasses.asdict(config))
        return translate_read_errors(weights, ref)

    def read_training_state() -> TrainingState | None:
        if not list_optimizer_files(folder):
            return None
        trainer_state = read_json_if_any(folder / "trainer_state.json")
        with translate_errors(ref, WEIGHTS_ONLY_HINT):
            state_dict = bridge.tensors_to_hf(read(), dataclasses.asdict(config))
            given = parse_overrides(overrides)
            checkpoint = read_trainer_checkpoint(folder, state_dict, hf_config, trainer_state, given)
        return training_state_of(checkpoint, ref)

    return StoredModel(
        config=config,
        tokenizer=tokenizer_in(folder),
        read=read,
        read_training_state=read_training_state,
        generation_config=generation_config,
        lineage=describe_conversion(path or ref, is_on_hub=bool(pinned)),
        pinned=pinned,
        path=path,
        changes=list_changes(stored_config, config),
        new_tokens=_read_new_tokens(folder / NEW_TOKENS_FILE, config.vocab_size),
    )


def _read_new_tokens(file: Path, vocab_size: int) -> tuple[int, ...]:
    ids = read_json_if_any(file).get("ids", [])
    if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < vocab_size for token in ids):
        raise UserError(f"{file} should list `ids` below {vocab_size}. Restore it, or delete it if all are trained.")
    return tuple(sorted(set(ids)))


def _fetch_weights(ref: str) -> Path:
    """Returns a folder with the model's weights. PyTorch files are downloaded only if there are no safetensors."""
    folder = folder_of(ref, ("model*.safetensors", "model.safetensors.index.json"))
    if any(folder.glob("model*.safetensors")):
        return folder
    return folder_of(ref, ("pytorch_model*.bin*",))


def _require_no_custom_code(ref: str, hf_config: Mapping[str, Any]) -> None:
    """Refuses a model whose `auto_map` names a class of its own.

    A class with the same name as transformers' is accepted. Such code, like DeepSeek-V3's, is just an earlier copy.
    """
    auto_map = hf_config.get("auto_map")
    if not isinstance(auto_map, dict):
        return
    custom_class = auto_map.get("AutoModelForCausalLM") or auto_map.get("AutoModelForMaskedLM")
    usual_class = family_of(hf_config).architecture
    if custom_class and str(custom_class).rpartition(".")[2] != usual_class:
        raise UserError(
            f"{ref} is computed by code of its own ({custom_class!s:.100} in auto_map), which jaxlm never runs. If "
            f"that code computes exactly what {usual_class} does, add --set model_type={hf_config['model_type']}, or "
            "remove auto_map from config.json."
        )


def _with_yarn_context(config: ModelConfig) -> ModelConfig:
    """Multiplies the context by YaRN's factor. Qwen's model cards tell users to add YaRN without doing so."""
    if config.rope_type != "yarn" or config.max_position_embeddings != config.original_context:
        return config
    context = {
        "max_position_embeddings": int(config.original_context * max(config.rope_factor, 1)),
        "rope_original_max_position_embeddings": config.original_context,
    }
    return updated(config, context, "model.")


# Writing


def write_hf(model: StoredModel, folder: Path, title: str) -> None:
    if model.config.model_type == "deepseek_v3":
        model = _deepseek_for_vllm(model)
    if model.config.model_type == "qwen2" and model.tokenizer and not splits_as_qwen(model.tokenizer):
        model = _qwen2_as_llama(model)
    config = dataclasses.asdict(model.config)
    weights = model.read()
    state_dict = bridge.tensors_to_hf(weights, config)
    dtype = weights["norm.weight"].dtype.name
    hf_config = bridge.config_to_hf(config, dtype)

    folder.mkdir()
    bridge.write_safetensors(state_dict, folder)
    (folder / "config.json").write_bytes(json_bytes(hf_config))
    write_generation_config(model, folder)
    if model.tokenizer is not None:
        model.tokenizer.save(folder)
    if model.new_tokens:
        (folder / NEW_TOKENS_FILE).write_bytes(json_bytes({"ids": model.new_tokens}))
    write_card(model, title, hf_config["architectures"][0], dtype, folder)


def write_generation_config(model: StoredModel, folder: Path) -> None:
    settings = dict(model.generation_config)
    settings.pop("_from_model_config", None)
    hf_config = bridge.config_to_hf(dataclasses.asdict(model.config), "float32")
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        if hf_config[key] is not None:
            settings[key] = hf_config[key]
    (folder / "generation_config.json").write_bytes(json_bytes(settings))


def _deepseek_for_vllm(model: StoredModel) -> StoredModel:
    config = model.config
    if config.attention_bias:
        log.warning("vLLM's DeepSeek has no attention_bias, so only transformers will load this export.")
    latent_size = config.kv_lora_rank + config.qk_rope_head_dim
    if latent_size not in _VLLM_LATENT_SIZES:
        log.info("vLLM has no kernel for latents of %d channels, so serve this with VLLM_MLA_DISABLE=1.", latent_size)
    return untie_head(interleave_rope(model))


def _qwen2_as_llama(model: StoredModel) -> StoredModel:
    """Returns the equivalent Llama, which has `attention_bias` and a bias of zero on `o_proj`."""
    config = model.config
    cause = "AutoTokenizer always splits a qwen2 model's text in Qwen's way, which this tokenizer does not do"
    has_window = any(layer.window for layer in config.layers)
    if has_window or config.hidden_size % config.num_attention_heads:
        raise UserError(
            f"{cause}. The model cannot be written as a llama either, because of its sliding windows or its number of "
            "heads. Use --format torch."
        )
    log.info("%s. The model is written as an equivalent llama instead.", cause)
    config = dataclasses.replace(config, model_type="llama", sliding_window=None, layer_types=())
    return with_attention_bias(dataclasses.replace(model, config=config))
