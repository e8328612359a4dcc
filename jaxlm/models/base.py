"""What the decoder and BERT share: an embedding, a soft prompt in front of it, and a head."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Key

from jaxlm.config import ModelConfig
from jaxlm.errors import UserError
from jaxlm.kernels.matmul import linear
from jaxlm.models.attention import LayerCache
from jaxlm.models.layers import Embedding
from jaxlm.models.moe import Routing


@dataclass(frozen=True)
class Execution:
    """How a model is computed. None of this is stored with the weights, so all of it can change between runs."""

    dtype: str = "float32"
    attention: str = "blockwise"
    experts: str = "loop"
    remat: bool = False
    loss_chunk: int = 512
    gather_by_layer: bool = False
    """Under FSDP: each layer gathers its weights when it runs, in place of all being gathered once a step."""


class Hidden(NamedTuple):
    states: Float[Array, "batch time embed"]
    cache: list[LayerCache]
    routing: dict[int, Routing]
    """Of each layer that has experts."""


class LanguageModel(nnx.Module):
    """Call it on token ids for logits."""

    lm_head: Any

    def __init__(self, config: ModelConfig, execution: Execution) -> None:
        self.config = config
        self.execution = execution
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.prompt: Any = nnx.data(None)
        self.peers: Any = nnx.List([])
        """Further frozen models that train the prompt together with this one."""

    def __call__(
        self, input_ids: Int[ArrayLike, "batch time"], attention_mask: Int[ArrayLike, "batch time"] | None = None
    ) -> Float[Array, "batch time vocab"]:
        """`attention_mask` is 0 on padding. A soft prompt's own positions have no logits."""
        ids = input_ids if isinstance(input_ids, jax.core.Tracer) else self._checked(input_ids)
        mask = None if attention_mask is None else jnp.asarray(attention_mask, jnp.int32)
        if mask is not None and mask.shape != ids.shape:
            raise UserError(
                f"attention_mask has the shape {list(mask.shape)}. Give it that of the ids, {[*ids.shape]}."
            )
        return _logits(self, ids, mask)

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
        """From embeddings to what the head takes. With a cache, `x` is one new token a row."""
        raise NotImplementedError

    def read(
        self,
        prompt: Any,
        input_ids: Int[Array, "batch time"],
        positions: Int[Array, "batch time"] | None = None,
        segment_ids: Int[Array, "batch time"] | None = None,
        dropout_keys: Key[Array, " batch"] | None = None,
    ) -> Hidden:
        """`hidden` of the tokens after `prompt`, if there is one. Only the cache includes the prompt's positions."""
        x = self.embed(input_ids)
        if prompt is None:
            return self.hidden(x, positions, segment_ids, dropout_keys=dropout_keys)
        vectors = prompt.weight[...].astype(x.dtype)
        x = jnp.concatenate([jnp.broadcast_to(vectors, (len(x), *vectors.shape)), x], axis=1)
        if segment_ids is not None:  # here they only mark padding, as a row behind a prompt is one text
            segment_ids = jnp.pad(segment_ids, ((0, 0), (len(vectors), 0)), constant_values=1)
        states, cache, routing = self.hidden(x, None, segment_ids, dropout_keys=dropout_keys)
        states, routing = jax.tree.map(lambda array: array[:, len(vectors) :], (states, routing))
        return Hidden(states, cache, routing)

    def head(self, states: Float[Array, "*batch embed"]) -> Float[Array, "*batch vocab"]:
        logits = linear(states, self.head_weight, jnp.float32)
        return logits if self.head_bias is None else logits + self.head_bias

    @property
    def head_weight(self) -> Float[Array, "vocab embed"]:
        return (self.embed_tokens if self.config.tie_word_embeddings else self.lm_head).weight[...]

    @property
    def head_bias(self) -> Float[Array, " vocab"] | None:
        return None if self.lm_head is None or self.lm_head.bias is None else self.lm_head.bias[...]

    @property
    def prompt_length(self) -> int:
        return 0 if self.prompt is None else self.prompt.length

    @property
    def context(self) -> int:
        """The most tokens in a row."""
        return self.config.max_position_embeddings - self.prompt_length

    def _checked(self, input_ids: Any) -> np.ndarray:
        try:
            ids = np.asarray(input_ids)
        except ValueError as error:
            raise UserError("The rows of input_ids differ in length. Pad them, and give an attention_mask.") from error
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise UserError(f"input_ids must be integers of shape [batch, time], not {ids.dtype} {list(ids.shape)}.")
        if ids.min() < 0 or ids.max() >= self.config.vocab_size:
            raise UserError(
                f"input_ids run from {ids.min()} to {ids.max()}, but the embedding has {self.config.vocab_size} rows. "
                "Use the model's own tokenizer."
            )
        if not self.config.causal and ids.shape[1] > self.context:
            raise UserError(f"A row has {ids.shape[1]} tokens, but there are positions for {self.context}. Shorten it.")
        return ids.astype(np.int32)


@jax.jit
def _logits(model: LanguageModel, input_ids: Int[Array, "batch time"], mask: Array | None) -> Array:
    return model.head(model.read(model.prompt, input_ids, segment_ids=mask).states)
