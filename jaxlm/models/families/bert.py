"""BERT as a masked language model. Every token has token type 0, and there is no dropout."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Key

from jaxlm.config import ModelConfig
from jaxlm.kernels.matmul import einsum
from jaxlm.models.base import Hidden, LanguageModel
from jaxlm.models.execution import Execution
from jaxlm.models.layers import Embedding, GeluMLP, LayerNorm, Linear
from jaxlm.models.mixers import LayerCache
from jaxlm.models.remat import run_layer
from jaxlm.models.scan import LayerIndex, run_layers
from jaxlm.models.weights import parameter


class BidirectionalAttention(nnx.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.q_proj = Linear(width, width, bias=True)
        self.k_proj = Linear(width, width, bias=True)
        self.v_proj = Linear(width, width, bias=True)
        self.o_proj = Linear(width, width, bias=True)
        self.heads = heads

    def __call__(
        self, x: Float[Array, "batch time embed"], mask: Bool[Array, "batch time time"]
    ) -> Float[Array, "batch time embed"]:
        batch, time, _ = x.shape
        q = self.q_proj(x).reshape(batch, time, self.heads, -1)
        k = self.k_proj(x).reshape(batch, time, self.heads, -1)
        v = self.v_proj(x).reshape(batch, time, self.heads, -1)
        scores = einsum("bthd,bshd->bhts", q, k, jnp.float32) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(mask[:, None], scores, jnp.finfo(jnp.float32).min))
        return self.o_proj(einsum("bhts,bshd->bthd", weights.astype(v.dtype), v).reshape(x.shape))


class BertLayer(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.self_attn = BidirectionalAttention(config.hidden_size, config.num_attention_heads)
        self.post_attention_layernorm = LayerNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GeluMLP(config.hidden_size, config.intermediate_size)
        self.post_feedforward_layernorm = LayerNorm(config.hidden_size, config.rms_norm_eps)

    def __call__(
        self, x: Float[Array, "batch time embed"], mask: Bool[Array, "batch time time"]
    ) -> Float[Array, "batch time embed"]:
        x = self.post_attention_layernorm(x + self.self_attn(x, mask))
        return self.post_feedforward_layernorm(x + self.mlp(x))


class _TiedHead(nnx.Module):
    """The output head shares the embedding's matrix, so it holds only a bias."""

    def __init__(self, vocab: int) -> None:
        self.bias = parameter(vocab, role="bias")


class Bert(LanguageModel):
    def __init__(self, config: ModelConfig, execution: Execution | None = None) -> None:
        super().__init__(config, execution)
        width = config.hidden_size
        self.embed_tokens = Embedding(config.vocab_size, width)
        self.embed_positions = Embedding(config.max_position_embeddings, width, role="table")
        self.embed_types = Embedding(config.type_vocab_size, width, role="table")
        self.embed_norm = LayerNorm(width, config.rms_norm_eps)
        self.layers = nnx.List([BertLayer(config) for _ in range(config.num_hidden_layers)])
        self.transform = Linear(width, width, bias=True, role="head")
        self.norm = LayerNorm(width, config.rms_norm_eps)
        self.lm_head = _TiedHead(config.vocab_size)

    def hidden(
        self,
        x: Float[Array, "batch time embed"],
        positions: Int[Array, "batch time"] | None = None,
        segment_ids: Int[Array, "batch time"] | None = None,
        cache: list[LayerCache] | None = None,
        dropout_keys: Key[Array, " batch"] | None = None,
        branch_ids: Int[Array, "batch time"] | None = None,
        lengths: Int[Array, " batch"] | None = None,
    ) -> Hidden:
        """Runs the encoder. Padding has the segment id 0. The arguments after `segment_ids` are unused."""
        batch, time, _ = x.shape
        if positions is None:
            positions = jnp.arange(time)[None]
        if segment_ids is None:
            segment_ids = jnp.ones((batch, time), int)
        of_query = segment_ids[:, :, None]
        of_key = segment_ids[:, None, :]
        mask = (of_key > 0) & ((of_query == of_key) | (of_query == 0))  # padding reads all tokens, as in transformers
        position_and_type = self.embed_positions(positions) + self.embed_types.weight[0]
        x = self.embed_norm(x + position_and_type).astype(x.dtype)

        def call_layer(layer: BertLayer, spec: None, index: LayerIndex, x: Array) -> tuple[Array, None]:
            return run_layer(self.execution, index, layer, x, mask), None

        x, _ = run_layers(call_layer, self.layers, [None] * len(self.layers), x, self.execution.scan_layers)
        x = self.norm(nnx.gelu(self.transform(x), approximate=False))
        return Hidden(x, cache=[], routing={})
