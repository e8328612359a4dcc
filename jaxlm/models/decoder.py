"""The one decoder: an embedding, a list of layers and a head. A family's row chooses the parts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from jaxlm.config import ModelConfig
from jaxlm.models.attention import Attention, AttentionInputs, GroupedQueryAttention, LayerCache
from jaxlm.models.base import Hidden, LanguageModel
from jaxlm.models.execution import Execution, keep, run_layer
from jaxlm.models.families.deepseek import LatentAttention
from jaxlm.models.families.latent_moe import SimpleLatentAttention, SimpleRouter
from jaxlm.models.layers import NORMS, Embedding, GatedGeluMLP, GatedMLP, GeluMLP, Linear, dropout, fold_in
from jaxlm.models.moe import MixtureOfExperts, Router, Routing
from jaxlm.models.rope import make_rotation

# Before and after attention, and before and after the MLP. Hugging Face uses one name for two of these places.
_NORM_NAMES = {
    "pre": ("input_layernorm", None, "post_attention_layernorm", None),
    "post": (None, "post_attention_layernorm", None, "post_feedforward_layernorm"),
    "both": ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
}
_ATTENTIONS: dict[str, Callable[[ModelConfig], Attention]] = {
    "grouped": GroupedQueryAttention,
    "latent": LatentAttention,
    "simple_latent": SimpleLatentAttention,
}
_MLPS: dict[str, Callable[[ModelConfig], Callable[..., Any]]] = {
    "swiglu": lambda config: GatedMLP(config.hidden_size, config.intermediate_size, config.mlp_bias),
    "gelu": lambda config: GeluMLP(config.hidden_size, config.intermediate_size),
    "geglu": lambda config: GatedGeluMLP(config.hidden_size, config.intermediate_size),
    "tanh_gelu": lambda config: GeluMLP(config.hidden_size, config.intermediate_size, by_tanh=True),
    "experts": lambda config: MixtureOfExperts(config, Router(config)),
    "simple_experts": lambda config: MixtureOfExperts(config, SimpleRouter(config), config.n_shared_experts),
}


class DecoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        family, spec = config.family, config.layer(index)
        self.self_attn = _ATTENTIONS[spec.attention](config)
        self.mlp = _MLPS[spec.mlp](config)
        self.norm_names = _NORM_NAMES[family.norms]
        for name in filter(None, self.norm_names):
            setattr(self, name, NORMS[family.norm](config.hidden_size, config.rms_norm_eps))
        self.dropout_rate = config.dropout

    def __call__(
        self, x: Float[Array, "batch time embed"], inputs: AttentionInputs, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch time embed"], LayerCache | None, Routing | None]:
        before_attention, after_attention, before_mlp, after_mlp = self.norm_names
        with jax.named_scope("attention"):
            update, cache = self.self_attn(self._norm(before_attention, x, inputs), inputs, cache)
            update = dropout(update, self.dropout_rate, fold_in(inputs.dropout_keys, 0))
            x = keep(x + self._norm(after_attention, update, inputs).astype(x.dtype))
        with jax.named_scope("mlp"):
            normed = self._norm(before_mlp, x, inputs)
            if isinstance(self.mlp, MixtureOfExperts):
                update, routing = self.mlp(normed, inputs.execution.experts)
            else:
                update, routing = self.mlp(normed), None
            update = dropout(update, self.dropout_rate, fold_in(inputs.dropout_keys, 1))
            x += self._norm(after_mlp, update, inputs).astype(x.dtype)
        return x, cache, routing

    def _norm(self, name: str | None, x: Array, inputs: AttentionInputs) -> Array:
        if name is None:
            return x
        normed = getattr(self, name)(x)
        return normed if inputs.execution.on_cpu else keep(normed)


class Decoder(LanguageModel):
    """A causal language model of the config's family, as shapes. Any of its modules may be replaced."""

    def __init__(self, config: ModelConfig, execution: Execution | None = None) -> None:
        super().__init__(config, execution)
        family, width, vocab = config.family, config.hidden_size, config.vocab_size
        self.embed_tokens = Embedding(vocab, width)
        self.layers = nnx.List([DecoderLayer(config, index) for index in range(config.num_hidden_layers)])
        self.norm = NORMS[family.norm](width, config.rms_norm_eps) if family.final_norm else None
        self.lm_head = None if config.tie_word_embeddings else Linear(width, vocab, "head" in family.biases, "head")
        if family.learned_positions:
            self.embed_positions = Embedding(config.max_position_embeddings, width, role="table")
        for path, module in nnx.iter_modules(self.layers) if family.scaled_init else ():
            if isinstance(module, Linear) and path[-1] in ("o_proj", "down_proj"):
                module.weight.set_metadata(std_factor=(2 * config.num_hidden_layers) ** -0.5)

    def hidden(
        self,
        x: Float[Array, "batch time embed"],
        positions: Int[Array, "batch time"] | None = None,
        segment_ids: Int[Array, "batch time"] | None = None,
        cache: list[LayerCache | None] | None = None,
        dropout_keys: Key[Array, " batch"] | None = None,
    ) -> Hidden:
        positions = jnp.arange(x.shape[1])[None] if positions is None else positions
        config = self.config
        if config.family.learned_positions:
            x = (x + self.embed_positions(positions)).astype(x.dtype)
            x = dropout(x, config.embd_pdrop, fold_in(dropout_keys, config.num_hidden_layers))
        rotations = {kind: make_rotation(config, positions, kind) for kind in sorted({x.rope for x in config.layers})}
        caches, routings = [], {}
        for index, layer in enumerate(self.layers):
            spec, keys = config.layer(index), fold_in(dropout_keys, index)
            rotate = rotations[spec.rope]
            inputs = AttentionInputs(positions, segment_ids, rotate, keys, self.execution, spec.window, spec.scale)
            x, layer_cache, routing = run_layer(self.execution, layer, x, inputs, cache[index] if cache else None)
            caches.append(layer_cache)
            if routing is not None:
                routings[index] = routing
        return Hidden(x if self.norm is None else self.norm(x), caches, routings)
