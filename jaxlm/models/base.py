"""What every model offers: a forward pass behind an optional soft prompt, a head, and the loss through that head."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Key

from jaxlm.config import DataConfig, ModelConfig
from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.kernels import cross_entropy
from jaxlm.kernels.cross_entropy import PerToken, Targets, Wanted
from jaxlm.kernels.divergence import Head
from jaxlm.kernels.matmul import linear
from jaxlm.models.attention import LayerCache
from jaxlm.models.execution import Execution
from jaxlm.models.layers import Embedding, Linear, SoftPrompt
from jaxlm.models.moe import Routing


class Hidden(NamedTuple):
    states: Float[Array, "batch time embed"]
    cache: list[LayerCache | None]
    """Of each layer. One that cannot decode from a cache gives None."""
    routing: dict[int, Routing]
    """Of each layer that has experts."""


class Provenance(NamedTuple):
    """What a model's source knew besides its weights, so that it evaluates and exports as that source does."""

    data: DataConfig | None = None
    generation_config: str = "{}"
    """As JSON, since a module's static attributes are hashed."""


class LanguageModel(nnx.Module):
    """Call it on token ids for logits."""

    embed_tokens: Embedding
    lm_head: nnx.Module | None

    def __init__(self, config: ModelConfig, execution: Execution | None = None) -> None:
        self.config = config
        self.execution = execution or Execution()
        self.provenance = Provenance()
        self.prompt: SoftPrompt | None = nnx.data(None)
        self.ensemble: nnx.List[LanguageModel] = nnx.List([])
        """Further frozen models that train the prompt together with this one."""
        self.frozen_models: nnx.Dict = nnx.Dict()
        """Those that the run's objective asks for, such as a teacher."""

    def __call__(
        self, input_ids: Int[ArrayLike, "batch time"], attention_mask: Int[ArrayLike, "batch time"] | None = None
    ) -> Float[Array, "batch time vocab"]:
        """The float32 logits of rows of ids. `attention_mask` is 0 on padding. A soft prompt's positions have none."""
        ids = input_ids if isinstance(input_ids, jax.core.Tracer) else self._check_ids(input_ids)
        mask = None if attention_mask is None else jnp.asarray(attention_mask, jnp.int32)
        if mask is not None and mask.shape != ids.shape:
            raise UserError(
                f"attention_mask has the shape {list(mask.shape)}. Give it that of the ids, {[*ids.shape]}."
            )
        return _compute_logits(self, Batch(ids, segment_ids=mask))

    def logits(self, batch: Batch) -> Float[Array, "batch time vocab"]:
        """All of a batch's logits, with its packed documents kept apart."""
        return self.head(self.forward(batch).states)

    def forward(self, batch: Batch) -> Hidden:
        """From tokens to what the head takes."""
        shared = _SHARED_PASS.get()
        if shared and shared.is_of(self, batch):
            return shared.hidden
        if batch.seeds is None:
            return self._forward(batch, None)
        keys = jax.random.wrap_key_data(batch.seeds, impl="threefry2x32")
        return self._reseed(keys[0])._forward(batch, keys)

    @contextlib.contextmanager
    def share_forward(self, batch: Batch) -> Iterator[Hidden]:
        """Runs the forward pass, and has calls in the block on the very same arrays take that one."""
        hidden = self.forward(batch)
        token = _SHARED_PASS.set(_SharedPass(_inputs(self, batch), hidden))
        try:
            yield hidden
        finally:
            _SHARED_PASS.reset(token)

    def embed(self, input_ids: Int[Array, "batch time"]) -> Float[Array, "batch time embed"]:
        rows = self.embed_tokens(input_ids).astype(jnp.float32)
        return (rows * self.config.embedding_scale).astype(self.execution.dtype)

    def hidden(
        self,
        x: Float[Array, "batch time embed"],
        positions: Int[Array, "batch time"] | None = None,
        segment_ids: Int[Array, "batch time"] | None = None,
        cache: list[LayerCache | None] | None = None,
        dropout_keys: Key[Array, " batch"] | None = None,
    ) -> Hidden:
        """From embeddings to what the head takes. With a cache, `x` is one new token a row."""
        raise NotImplementedError

    def head(self, states: Float[Array, "*batch embed"]) -> Float[Array, "*batch vocab"]:
        logits = linear(states, self.head_weight, jnp.float32)
        logits = logits if self.head_bias is None else logits + self.head_bias
        return cross_entropy.cap_logits(logits, self.config.logit_cap)

    def log_probs(self, states: Float[Array, "tokens embed"], targets: Targets, wanted: Wanted = None) -> PerToken:
        """Of each target, or only of those that are wanted."""
        chunk, cap = self.execution.loss_chunk, self.config.logit_cap
        return cross_entropy.log_probs(states, self.head_weight, targets, chunk, self.head_bias, cap, wanted)

    def sum_loss(self, states: Float[Array, "tokens embed"], targets: Targets, weights: PerToken) -> Float[Array, ""]:
        """The weighted sum of `-log_probs`, in three matmuls where those take four."""
        if self.config.logit_cap:  # the three rely on logits that are linear in the states
            return -(self.log_probs(states, targets) * weights).sum()
        chunk = self.execution.loss_chunk
        return cross_entropy.chunked(states, self.head_weight, targets, weights, chunk, self.head_bias)

    def require_no_overflow(self, results: ArrayLike) -> None:
        """Only the values show whether a model's activations are too large for fp16."""
        if self.execution.dtype == "float16" and not np.isfinite(results).all():
            raise UserError(
                "The model's results are not finite in fp16, whose largest number is 65,504. "
                "Add --precision fp32, or precision='fp32' in Python."
            )

    def members(self) -> list["LanguageModel"]:
        """This model, and the rest of its ensemble behind the same prompt."""
        others = [nnx.clone(other) for other in self.ensemble]
        for other in others:
            other.prompt = self.prompt
        return [self, *others]

    @property
    def head_weight(self) -> Float[Array, "vocab embed"]:
        head = self.embed_tokens if self.config.tie_word_embeddings else cast(Linear, self.lm_head)
        return head.matrix if isinstance(head, Embedding) else head.weight[...]

    @property
    def head_bias(self) -> Float[Array, " vocab"] | None:
        bias = getattr(self.lm_head, "bias", None)
        return None if bias is None else bias[...]

    @property
    def head_arrays(self) -> Head:
        return Head(self.head_weight, self.head_bias, self.config.logit_cap)

    @property
    def prompt_length(self) -> int:
        return 0 if self.prompt is None else self.prompt.length

    @property
    def context(self) -> int:
        """The most tokens in a row."""
        return self.config.max_position_embeddings - self.prompt_length

    @property
    def separates_documents(self) -> bool:
        """Whether documents may share a row without seeing each other. A prompt stands before the first alone."""
        return self.prompt is None

    def _forward(self, batch: Batch, dropout_keys: Key[Array, " batch"] | None) -> Hidden:
        """Only the cache includes a prompt's positions."""
        x, segment_ids = self.embed(batch.tokens), batch.segment_ids
        if self.prompt is None:
            return self.hidden(x, batch.positions, segment_ids, dropout_keys=dropout_keys)
        vectors = self.prompt.weight[...].astype(x.dtype)
        x = jnp.concatenate([jnp.broadcast_to(vectors, (len(x), *vectors.shape)), x], axis=1)
        if segment_ids is not None:  # here they only mark padding
            segment_ids = jnp.pad(segment_ids, ((0, 0), (len(vectors), 0)), constant_values=1)
        states, cache, routing = self.hidden(x, None, segment_ids, dropout_keys=dropout_keys)
        states, routing = jax.tree.map(lambda array: array[:, len(vectors) :], (states, routing))
        return Hidden(states, cache, routing)

    def _reseed(self, key: Key[Array, ""]) -> "LanguageModel":
        """Turns on Flax's own dropout layers, if there are any. Their keys follow from the step, and are not saved."""
        if not nnx.state(self, nnx.RngKey):
            return self
        model = nnx.clone(self)
        model.train()
        for number, (_, stream_key) in enumerate(nnx.to_flat_state(nnx.state(model, nnx.RngKey))):
            stream_key.set_value(jax.random.fold_in(key, number))
        return model

    def _check_ids(self, input_ids: ArrayLike) -> np.ndarray:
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
        has_table = self.config.family.learned_positions or not self.config.causal
        if has_table and ids.shape[1] > self.context:
            raise UserError(f"A row has {ids.shape[1]} tokens, but there are positions for {self.context}. Shorten it.")
        return ids.astype(np.int32)


class _SharedPass(NamedTuple):
    inputs: list[Array]
    hidden: Hidden

    def is_of(self, model: LanguageModel, batch: Batch) -> bool:
        return [*map(id, self.inputs)] == [*map(id, _inputs(model, batch))]


_SHARED_PASS: contextvars.ContextVar[_SharedPass | None] = contextvars.ContextVar("shared_pass", default=None)


def _inputs(model: LanguageModel, batch: Batch) -> list[Array]:
    return jax.tree.leaves((model, batch.tokens, batch.positions, batch.segment_ids, batch.seeds))


@jax.jit
def _compute_logits(model: LanguageModel, batch: Batch) -> Float[Array, "batch time vocab"]:
    return model.logits(batch)
