"""The one decoder: an embedding, a list of layers and a head."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from jaxlm.config import ModelConfig
from jaxlm.models.attention import GroupedQueryAttention, LayerCache, Layout
from jaxlm.models.base import Execution, Hidden, LanguageModel
from jaxlm.models.families.deepseek import LatentAttention
from jaxlm.models.families.latent_moe import SimpleLatentAttention, SimpleRouter
from jaxlm.models.layers import GatedMLP, GeluMLP, LayerNorm, Linear, RMSNorm, dropout, fold_in
from jaxlm.models.moe import MixtureOfExperts, Router, Routing
from jaxlm.models.remat import keep, run_layer
from jaxlm.models.rope import rotation


def _layer(config: ModelConfig, execution: Execution, index: int) -> "DecoderLayer | OutputNormLayer":
    """Each family's choice of parts."""
    attention, experts = execution.attention, execution.experts
    mlp: Any = GatedMLP(config.hidden_size, config.intermediate_size, config.mlp_bias)
    match config.model_type:
        case "gpt_rope":
            return OutputNormLayer(config, GroupedQueryAttention(config, attention, bias=True))
        case "latent_moe":  # it takes the mean of its shared experts
            mlp = MixtureOfExperts(config, experts, SimpleRouter(config), shared_divisor=config.n_shared_experts)
            return DecoderLayer(config, SimpleLatentAttention(config, attention), mlp)
        case "deepseek_v3":
            mlp = MixtureOfExperts(config, experts, Router(config)) if index in config.expert_layers else mlp
            return DecoderLayer(config, LatentAttention(config, attention), mlp)
    return DecoderLayer(config, GroupedQueryAttention(config, attention, config.attention_bias), mlp)


class DecoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, attention: Any, mlp: GatedMLP | MixtureOfExperts) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def __call__(
        self, x: Float[Array, "batch time embed"], layout: Layout, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch time embed"], LayerCache, Routing | None]:
        with jax.named_scope("attention"):
            attended, kept = self.self_attn(self._keep_on_gpu(self.input_layernorm(x)), layout, cache)
            x = keep(x + attended)
        with jax.named_scope("mlp"):
            normed = self._keep_on_gpu(self.post_attention_layernorm(x))
            update, routing = (self.mlp(normed), None) if isinstance(self.mlp, GatedMLP) else self.mlp(normed)
        return x + update, kept, routing

    def _keep_on_gpu(self, normed: Array) -> Array:
        """Keeping a norm's result spares a GPU a pass over memory. On a CPU it would only cost the room."""
        return keep(normed) if self.self_attn.kernel == "cudnn" else normed


class OutputNormLayer(nnx.Module):
    """gpt_rope's layer, which norms what each branch gives and not what it takes."""

    def __init__(self, config: ModelConfig, attention: GroupedQueryAttention) -> None:
        self.self_attn = attention
        self.post_attention_layernorm = LayerNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GeluMLP(config.hidden_size, config.intermediate_size)
        self.post_feedforward_layernorm = LayerNorm(config.hidden_size, config.rms_norm_eps)
        self.rate = config.dropout

    def __call__(
        self, x: Float[Array, "batch time embed"], layout: Layout, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch time embed"], LayerCache, None]:
        with jax.named_scope("attention"):
            attended, kept = self.self_attn(x, layout, cache)
            x += self.post_attention_layernorm(dropout(attended, self.rate, fold_in(layout.dropout_keys, 0)))
        with jax.named_scope("mlp"):
            x += self.post_feedforward_layernorm(dropout(self.mlp(x), self.rate, fold_in(layout.dropout_keys, 1)))
        return x, kept, None


class Decoder(LanguageModel):
    """A causal language model."""

    def __init__(self, config: ModelConfig, execution: Execution) -> None:
        super().__init__(config, execution)
        gpt = config.model_type == "gpt_rope"
        self.layers = nnx.List([_layer(config, execution, index) for index in range(config.num_hidden_layers)])
        self.norm = None if gpt else RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size, bias=gpt)

    def hidden(
        self,
        x: Float[Array, "batch time embed"],
        positions: Int[Array, "batch time"] | None = None,
        segment_ids: Int[Array, "batch time"] | None = None,
        cache: list[LayerCache] | None = None,
        dropout_keys: Key[Array, " batch"] | None = None,
    ) -> Hidden:
        positions = jnp.arange(x.shape[1])[None] if positions is None else positions
        layout = Layout(positions, segment_ids, rotation(self.config, positions))
        run = functools.partial(run_layer, remat=self.execution.remat, by_layer=self.execution.gather_by_layer)
        caches, routings = [], {}
        for index, layer in enumerate(self.layers):
            own = layout._replace(dropout_keys=fold_in(dropout_keys, index))
            x, layer_cache, routing = run(layer, x, own, cache[index] if cache else None)
            caches.append(layer_cache)
            if routing is not None:
                routings[index] = routing
        return Hidden(x if self.norm is None else self.norm(x), caches, routings)
