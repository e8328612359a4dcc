"""The one decoder: an embedding, a list of layers and a head."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from jaxlm.config import ModelConfig
from jaxlm.models.attention import GroupedQueryAttention, LayerCache, Layout
from jaxlm.models.base import Execution, Hidden, LanguageModel
from jaxlm.models.latent_attention import LatentAttention, SimpleLatentAttention
from jaxlm.models.layers import GatedMLP, GeluMLP, LayerNorm, Linear, RMSNorm, dropout, folded
from jaxlm.models.moe import MixtureOfExperts, Routing
from jaxlm.models.rope import rotation


class DecoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, execution: Execution, index: int) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        kinds = {"deepseek_v3": LatentAttention, "latent_moe": SimpleLatentAttention}
        self.self_attn = kinds.get(config.model_type, GroupedQueryAttention)(config, execution.attention)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = (
            MixtureOfExperts(config, execution.experts)
            if index in config.expert_layers
            else GatedMLP(config.hidden_size, config.intermediate_size, config.mlp_bias)
        )

    def __call__(
        self, x: Float[Array, "batch time embed"], layout: Layout, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch time embed"], LayerCache, Routing | None]:
        with jax.named_scope("attention"):
            attended, kept = self.self_attn(self.input_layernorm(x), layout, cache)
            x += attended
        with jax.named_scope("mlp"):
            normed = self.post_attention_layernorm(x)
            update, routing = (self.mlp(normed), None) if isinstance(self.mlp, GatedMLP) else self.mlp(normed)
        return x + update, kept, routing


class OutputNormLayer(nnx.Module):
    """gpt_rope's layer, which norms what each branch gives and not what it takes."""

    def __init__(self, config: ModelConfig, execution: Execution, index: int) -> None:
        self.self_attn = GroupedQueryAttention(config, execution.attention)
        self.post_attention_layernorm = LayerNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GeluMLP(config.hidden_size, config.intermediate_size)
        self.post_feedforward_layernorm = LayerNorm(config.hidden_size, config.rms_norm_eps)
        self.rate = config.dropout

    def __call__(
        self, x: Float[Array, "batch time embed"], layout: Layout, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch time embed"], LayerCache, None]:
        with jax.named_scope("attention"):
            attended, kept = self.self_attn(x, layout, cache)
            x += self.post_attention_layernorm(dropout(attended, self.rate, folded(layout.dropout_keys, 0)))
        with jax.named_scope("mlp"):
            x += self.post_feedforward_layernorm(dropout(self.mlp(x), self.rate, folded(layout.dropout_keys, 1)))
        return x, kept, None


class Decoder(LanguageModel):
    """A causal language model."""

    def __init__(self, config: ModelConfig, execution: Execution) -> None:
        super().__init__(config, execution)
        gpt = config.model_type == "gpt_rope"
        layer = OutputNormLayer if gpt else DecoderLayer
        self.layers = nnx.List([layer(config, execution, index) for index in range(config.num_hidden_layers)])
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
        run = _run_layer_twice if self.execution.remat else _run_layer
        caches, routings = [], {}
        for index, layer in enumerate(self.layers):
            own = layout._replace(dropout_keys=folded(dropout_keys, index))
            x, layer_cache, routing = run(layer, x, own, cache[index] if cache else None)
            caches.append(layer_cache)
            if routing is not None:
                routings[index] = routing
        return Hidden(x if self.norm is None else self.norm(x), caches, routings)


def _call(layer: DecoderLayer | OutputNormLayer, x: Array, layout: Layout, cache: LayerCache | None) -> tuple:
    return layer(x, layout, cache)


# Under jit, layers of one shape are traced and differentiated once. XLA still sees them unrolled.
_run_layer = jax.jit(_call)
_run_layer_twice = jax.jit(jax.checkpoint(_call))
