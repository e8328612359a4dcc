"""A model's tensors under llama.cpp's names. A factor for which it has no setting is folded into a weight."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlm.config import ModelConfig
from jaxlm.convert.formats.gguf_settings import ARCHITECTURES, has_frequency_table
from jaxlm.convert.stored import Tensors
from jaxlm.models.decoder import Decoder
from jaxlm.models.families.deepseek import LATENT_EPS, score_scale
from jaxlm.models.rope import amplitude, frequencies
from jaxlm.models.weights import weights_of

_NAMES = {
    "embed_tokens": "token_embd", "embed_positions": "position_embd", "norm": "output_norm", "lm_head": "output",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in ("q_a", "kv_a")},
    "self_attn.o_proj": "attn_output", "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa", "mlp.gate": "ffn_gate_inp",
    **{
        f"mlp.{ours}{part}_proj": f"ffn_{part}{theirs}"
        for ours, theirs in (("", ""), ("experts.", "_exps"), ("shared_experts.", "_shexp"))
        for part in ("gate", "up", "down")
    },
}  # fmt: skip


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


def list_tensors(config: ModelConfig, weights: Tensors) -> dict[str, Tensor]:
    tensors = {
        _rename(name, config): Tensor(like.shape, functools.partial(_convert, config, weights, name))
        for name, like in weights_of(Decoder(config)).items()
    }
    for index in range(config.num_hidden_layers):
        if config.model_type == "gpt2":
            for part in ("weight", "bias"):
                tensors[f"blk.{index}.attn_qkv.{part}"] = _join(
                    [tensors.pop(f"blk.{index}.attn_{x}.{part}") for x in "qkv"]
                )
        if config.model_type == "deepseek_v3":
            halves = _split_up_projection(tensors.pop(f"blk.{index}.attn_kv_b.weight"), config)
            tensors[f"blk.{index}.attn_k_b.weight"], tensors[f"blk.{index}.attn_v_b.weight"] = halves
    if has_frequency_table(config):
        plain = dataclasses.replace(config, rope_type="default", rope_factor=1)
        stretch = frequencies(plain, config.head_size) / frequencies(config, config.head_size)
        tensors["rope_freqs.weight"] = Tensor(stretch.shape, lambda: stretch)
    return tensors


def _rename(name: str, config: ModelConfig) -> str:
    module, _, part = name.rpartition(".")
    if not module.startswith("layers."):
        return f"{_NAMES[module]}.{part}"
    _, index, module = module.split(".", 2)
    if part == "e_score_correction_bias":
        return f"blk.{index}.exp_probs_b.bias"
    precedes_mlp = module == "post_attention_layernorm" and config.family.norms == "pre"
    return f"blk.{index}.{'ffn_norm' if precedes_mlp else _NAMES[module]}.{part}"


def _convert(config: ModelConfig, weights: Tensors, name: str) -> np.ndarray:
    array, module = weights[name].astype(np.float32), name.split(".")[-2]
    if config.family.norm == "offset_rms" and module.endswith("norm"):
        array += 1
    if module in ("q_proj", "k_proj") and ARCHITECTURES[config.model_type] in ("llama", "smollm3"):
        # These turn adjacent channels, and not two halves.
        array = array.reshape(-1, 2, config.head_size // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
    if module in (("q_norm",) if config.family.qk_norm else ("q_proj", "q_b_proj")):
        array *= _compare_scales(config, int(name.split(".")[1]))
    if module in ("q_a_proj", "kv_a_proj_with_mqa"):  # the latents' norms have an epsilon of their own
        rank = config.q_lora_rank if module == "q_a_proj" else config.kv_lora_rank
        array[:rank] *= (config.rms_norm_eps / LATENT_EPS) ** 0.5
    return array


def _compare_scales(config: ModelConfig, index: int) -> float:
    """The scale of a layer's scores, over the one that llama.cpp takes."""
    usual = config.head_size**-0.5
    ours = score_scale(config) if config.model_type == "deepseek_v3" else config.layer(index).scale or usual
    if config.model_type == "gemma3_text" and config.num_hidden_layers == 62:  # it takes that for the 27B model
        usual = (config.hidden_size // config.num_attention_heads) ** -0.5
    if config.model_type == "deepseek_v3":  # there it applies YaRN's factor to the scores as well
        usual *= amplitude(config) ** 2
    return ours / usual


def _join(parts: list[Tensor]) -> Tensor:
    rows, *rest = parts[0].shape
    return Tensor((rows * len(parts), *rest), lambda: np.concatenate([part.read() for part in parts]))


def _split_up_projection(both: Tensor, config: ModelConfig) -> tuple[Tensor, Tensor]:
    """By head: that of the keys, transposed to act on the queries, and that of the values."""
    heads, content, rank = config.num_attention_heads, config.qk_nope_head_dim, config.kv_lora_rank
    keys = Tensor((heads, rank, content), lambda: both.read().reshape(heads, -1, rank)[:, :content].mT)
    return keys, Tensor((heads, config.v_head_dim, rank), lambda: both.read().reshape(heads, -1, rank)[:, content:])
