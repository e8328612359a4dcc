"""The one decoder: an embedding, a list of layers and a head."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Key

from jaxlm.config import ModelConfig
from jaxlm.errors import UserError
from jaxlm.kernels.contract import contract
from jaxlm.models.attention import GroupedQueryAttention, LayerCache, Layout
from jaxlm.models.latent_attention import LatentAttention, SimpleLatentAttention
from jaxlm.models.layers import Embedding, GatedMLP, GeluMLP, LayerNorm, Linear, RMSNorm, dropout, folded
from jaxlm.models.moe import MixtureOfExperts, Routing
from jaxlm.models.rope import rotation


@dataclass(frozen=True)
class Execution:
    """How a model is computed. None of this is stored with the weights, so all of it can change between runs."""

    dtype: str = "float32"
    attention: str = "blockwise"
    experts: str = "loop"
    remat: bool = False
    loss_chunk: int = 512


class Hidden(NamedTuple):
    states: Float[Array, "batch time embed"]
    cache: list[LayerCache]
    routing: dict[int, Routing]
    """Of each layer that has experts."""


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


class Decoder(nnx.Module):
    """A causal language model. Call it on token ids for logits."""

    def __init__(self, config: ModelConfig, execution: Execution) -> None:
        self.config = config
        self.execution = execution
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        gpt = config.model_type == "gpt_rope"
        layer = OutputNormLayer if gpt else DecoderLayer
        self.layers = nnx.List([layer(config, execution, index) for index in range(config.num_hidden_layers)])
        self.norm = None if gpt else RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size, bias=gpt)

    def __call__(self, input_ids: Int[ArrayLike, "batch time"]) -> Float[Array, "batch time vocab"]:
        if not isinstance(input_ids, jax.core.Tracer):
            input_ids = self._checked(np.asarray(input_ids))
        return _logits(self, input_ids)

    def embed(self, input_ids: Int[Array, "batch time"]) -> Float[Array, "batch time embed"]:
        return self.embed_tokens(input_ids).astype(self.execution.dtype)

    def hidden(
        self,
        x: Float[Array, "batch time embed"],
        positions: Int[Array, "batch time"] | None = None,
        segment_ids: Int[Array, "batch time"] | None = None,
        cache: list[LayerCache] | None = None,
        dropout_keys: Key[Array, " batch"] | None = None,
    ) -> Hidden:
        """Runs the layers and the last norm. With a cache, `x` is one new token a row."""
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

    def head(self, states: Float[Array, "*batch embed"]) -> Float[Array, "*batch vocab"]:
        logits = contract("...e,ve->...v", states, self.head_weight, jnp.float32)
        return logits if self.head_bias is None else logits + self.head_bias

    @property
    def head_bias(self) -> Float[Array, " vocab"] | None:
        return None if self.lm_head is None or self.lm_head.bias is None else self.lm_head.bias[...]

    @property
    def head_weight(self) -> Float[Array, "vocab embed"]:
        return (self.embed_tokens if self.lm_head is None else self.lm_head).weight[...]

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise UserError(f"input_ids must be integers of shape [batch, time], not {ids.dtype} {list(ids.shape)}.")
        if ids.min() < 0 or ids.max() >= self.config.vocab_size:
            raise UserError(
                f"input_ids run from {ids.min()} to {ids.max()}, but the embedding has {self.config.vocab_size} rows. "
                "Use the model's own tokenizer."
            )
        return ids.astype(np.int32)


def _call(layer: DecoderLayer | OutputNormLayer, x: Array, layout: Layout, cache: LayerCache | None) -> tuple:
    return layer(x, layout, cache)


# Under jit, layers of one shape are traced and differentiated once. XLA still sees them unrolled.
_run_layer = jax.jit(_call)
_run_layer_twice = jax.jit(jax.checkpoint(_call))


@jax.jit
def _logits(model: Decoder, input_ids: Int[Array, "batch time"]) -> Float[Array, "batch time vocab"]:
    return model.head(model.hidden(model.embed(input_ids)).states)
