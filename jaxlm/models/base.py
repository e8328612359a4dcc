"""`LanguageModel`, the base class of every model: the forward pass, the output head, and the loss through that head."""

import contextlib
import contextvars
import dataclasses
import functools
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
from jaxlm.kernels.cross_entropy import PerToken, Targets, TokenMask
from jaxlm.kernels.divergence import Head
from jaxlm.kernels.matmul import linear
from jaxlm.models.attention import attention_cost
from jaxlm.models.execution import Execution, Workload
from jaxlm.models.layers import Embedding, Linear, SoftPrompt
from jaxlm.models.mixers import LayerCache, MixerCost
from jaxlm.models.moe import Routing

_MIN_LAYERS_TO_SPLIT = 8


class Hidden(NamedTuple):
    """The result of a forward pass, up to the output head."""

    states: Float[Array, "batch time embed"]
    """The final hidden states, which are the head's input."""
    cache: list[LayerCache]
    """Each layer's cache. It is None for a layer that cannot decode from a cache."""
    routing: dict[int, Routing]
    """The router's decisions in each layer that has experts, by the layer's index."""


class Provenance(NamedTuple):
    """Settings from the run or folder that a model was loaded from, so that it evaluates and exports the same way."""

    data: DataConfig | None = None
    generation_config: str = "{}"
    """The content of generation_config.json. It is a string because JAX hashes a module's static attributes."""


class LanguageModel(nnx.Module):
    """A model that is called on token ids and returns logits. A subclass provides the layers and `hidden`."""

    embed_tokens: Embedding
    lm_head: nnx.Module | None
    is_users_own = False
    """Whether the function that the user gave as `model=` has built it."""

    def __init__(self, config: ModelConfig, execution: Execution | None = None) -> None:
        self.config = config
        self.execution = execution or Execution()
        self.provenance = Provenance()
        self.prompt: SoftPrompt | None = nnx.data(None)
        self.ensemble: nnx.List[LanguageModel] = nnx.List([])
        """Other frozen models, through which the soft prompt is trained at the same time."""
        self.frozen_models: nnx.Dict = nnx.Dict()
        """The frozen models that the run's objective needs, such as a teacher, by name."""

    def __call__(
        self, input_ids: Int[ArrayLike, "batch time"], attention_mask: Int[ArrayLike, "batch time"] | None = None
    ) -> Float[Array, "batch time vocab"]:
        """Returns the float32 logits for [batch, time] token ids, as [batch, time, vocab].

        `attention_mask` is 0 on padding. If the model has a soft prompt, the prompt's positions get no logits.
        """
        # Under jit, the ids have no values to check.
        ids = input_ids if isinstance(input_ids, jax.core.Tracer) else self._check_ids(input_ids)
        mask = None
        if attention_mask is not None:
            mask = jnp.asarray(attention_mask, jnp.int32)
            if mask.shape != ids.shape:
                raise UserError(
                    f"attention_mask has the shape {list(mask.shape)}, but input_ids has the shape {list(ids.shape)}. "
                    "Give the mask one entry for each id."
                )
            if self.config.has_state and not isinstance(mask, jax.core.Tracer):
                self._require_no_gaps(np.asarray(mask))
        return _compute_logits(self, Batch(ids, segment_ids=mask))

    def logits(self, batch: Batch) -> Float[Array, "batch time vocab"]:
        """Returns all logits of a `Batch`. Documents that are packed into one row do not attend to each other."""
        return self.head(self.forward(batch).states)

    def forward(self, batch: Batch) -> Hidden:
        """Runs the model from the tokens to the final hidden states. Dropout is on if the batch has seeds."""
        shared = _SHARED_PASS.get()
        if shared and shared.has_same_inputs(self, batch):
            return shared.hidden
        if batch.seeds is None:
            return self._forward(batch, None)
        keys = jax.random.wrap_key_data(batch.seeds, impl="threefry2x32")
        return self._with_flax_dropout(keys[0])._forward(batch, keys)

    def prefill(self, tokens: Int[Array, "batch time"], lengths: Int[Array, " batch"]) -> Hidden:
        """Reads prompts that are padded on the right. The cache continues from the last token of each."""
        return self._forward(Batch(tokens), None, lengths)

    @contextlib.contextmanager
    def share_forward(self, batch: Batch) -> Iterator[Hidden]:
        """Runs the forward pass once. Within the block, `forward` on the very same arrays returns that result.

        That is how the training step reads the routers' decisions from the pass that the objective uses.
        """
        hidden = self.forward(batch)
        token = _SHARED_PASS.set(_SharedPass(_input_arrays(self, batch), hidden))
        try:
            yield hidden
        finally:
            _SHARED_PASS.reset(token)

    def embed(self, input_ids: Int[Array, "batch time"]) -> Float[Array, "batch time embed"]:
        return _embed(self.embed_tokens, input_ids, self.config.embedding_scale, self.execution.dtype)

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
        """Runs the layers on the embeddings `x`. With a cache, each row of `x` is one new token."""
        raise NotImplementedError

    def head(self, states: Float[Array, "*batch embed"]) -> Float[Array, "*batch vocab"]:
        logits = linear(states, self.head_weight, jnp.float32)
        if self.head_bias is not None:
            logits += self.head_bias
        return cross_entropy.cap_logits(logits, self.config.logit_cap)

    def log_probs(
        self, states: Float[Array, "tokens embed"], targets: Targets, wanted: TokenMask = None, temperature: float = 1
    ) -> PerToken:
        """Returns each target's log-probability. If `wanted` is given, only those tokens are computed."""
        bias = self.head_bias
        cap = self.config.logit_cap
        if temperature != 1:  # dividing these three divides the logits
            states, bias, cap = jax.tree.map(lambda x: x / temperature, (states, bias, cap))
        return cross_entropy.log_probs(states, self.head_weight, targets, self.execution.loss_chunk, bias, cap, wanted)

    def sum_loss(self, states: Float[Array, "tokens embed"], targets: Targets, weights: PerToken) -> Float[Array, ""]:
        """Returns the weighted sum of the cross-entropy. With gradients, that is three matmuls; `log_probs` is four."""
        wanted = weights != 0 if self.execution.sparse_targets else None
        if self.config.logit_cap:  # the faster kernel needs logits that are linear in the states
            return -(self.log_probs(states, targets, wanted) * weights).sum()
        chunk = self.execution.loss_chunk
        return cross_entropy.chunked(states, self.head_weight, targets, weights, chunk, self.head_bias, wanted)

    def require_no_overflow(self, results: ArrayLike) -> None:
        """Refuses fp16 results that are not finite. Whether a model's activations overflow shows only when it runs."""
        if self.execution.dtype == "float16" and not np.isfinite(results).all():
            raise UserError(
                "The model's results are not finite in fp16, whose largest number is 65,504. "
                "Add --precision fp32, or precision='fp32' in Python. In training, that is --train.precision fp32."
            )

    def mixer_costs(self, workload: Workload) -> list[MixerCost]:
        """Returns the cost of each layer's token mixer. Unless a subclass knows better, that is plain attention."""
        execution = dataclasses.replace(self.execution, attention="reference")
        return [attention_cost(self.config, index, execution, workload) for index in range(len(self.config.layers))]

    def members(self) -> list["LanguageModel"]:
        """Returns this model and the other models of its ensemble, each with this model's soft prompt."""
        others = [nnx.clone(other) for other in self.ensemble]
        for other in others:
            other.prompt = self.prompt
        return [self, *others]

    @property
    def head_weight(self) -> Float[Array, "vocab embed"]:
        head = self.embed_tokens if self.config.tie_word_embeddings else cast(Linear, self.lm_head)
        if isinstance(head, Embedding):  # an untied head is one too if an adapter trains some of its rows
            return head.effective_weight
        return head.weight[...]

    @property
    def head_bias(self) -> Float[Array, " vocab"] | None:
        bias = getattr(self.lm_head, "bias", None)
        return None if bias is None else bias[...]

    @property
    def head_arrays(self) -> Head:
        """The output head, in the form that the distillation kernel takes."""
        return Head(self.head_weight, self.head_bias, self.config.logit_cap)

    @property
    def prompt_length(self) -> int:
        return 0 if self.prompt is None else self.prompt.length

    @property
    def context(self) -> int:
        """The largest number of tokens in a row. A soft prompt takes up some of the model's positions."""
        return self.config.max_position_embeddings - self.prompt_length

    @property
    def separates_documents(self) -> bool:
        """Whether documents can be packed into one row without attending to each other.

        With a soft prompt they cannot, because only the first document of a row would follow the prompt.
        """
        return self.prompt is None

    @property
    def takes_branches(self) -> bool:
        """Whether several answers can share one prompt in a row. A module of the user's own might mix them up."""
        if self.is_users_own or not self.separates_documents:
            return False
        # The user may also have replaced a part of a loaded model.
        modules = [module for _, module in nnx.iter_modules(self) if not isinstance(module, nnx.List | nnx.Dict)]
        return all(type(module).__module__.startswith("jaxlm.") for module in modules)

    @property
    def runs_layer_by_layer(self) -> bool:
        """Whether inference on whole rows should call `forward` outside `jax.jit`.

        Each kind of layer is then a small program, which compiles far sooner than the whole model. Only a CPU is slow
        enough to hide the cost of the many calls.
        """
        return self.execution.on_cpu and not self.is_users_own and len(self.config.layers) >= _MIN_LAYERS_TO_SPLIT

    @property
    def sharing_limit(self) -> int | None:
        """The most tokens that a prompt and several answers may have together, if they are to share the prompt.

        They have to fit the shortest sliding window, also of the frozen models. A layer with a state could not go back
        to the prompt after the first answer, so with such a layer no prompt is shared.
        """
        configs = [model.config for model in (self, *self.frozen_models.values())]
        if any(config.has_state for config in configs):
            return 1
        return min((layer.window for config in configs for layer in config.layers if layer.window), default=None)

    def _forward(
        self, batch: Batch, dropout_keys: Key[Array, " batch"] | None, lengths: Int[Array, " batch"] | None = None
    ) -> Hidden:
        x = self.embed(batch.tokens)
        segment_ids = batch.segment_ids
        if self.prompt is None:
            return self.hidden(x, batch.positions, segment_ids, None, dropout_keys, batch.branch_ids, lengths)

        prompt = self.prompt.weight[...].astype(x.dtype)  # [prompt_length, embed]
        x = jnp.concatenate([jnp.broadcast_to(prompt, (len(x), *prompt.shape)), x], axis=1)
        if segment_ids is not None:  # with a soft prompt, the ids are 1 on tokens and 0 on padding
            segment_ids = jnp.pad(segment_ids, ((0, 0), (len(prompt), 0)), constant_values=1)
        if lengths is not None:
            lengths = lengths + len(prompt)
        states, cache, routing = self.hidden(x, None, segment_ids, dropout_keys=dropout_keys, lengths=lengths)
        # The prompt's positions stay only in the cache.
        states, routing = jax.tree.map(lambda array: array[:, len(prompt) :], (states, routing))
        return Hidden(states, cache, routing)

    def _with_flax_dropout(self, key: Key[Array, ""]) -> "LanguageModel":
        """Returns the model with Flax's own dropout layers, if it has any, in training mode and seeded from `key`.

        `key` depends on the step, so a checkpoint needs no random state.
        """
        if not nnx.state(self, nnx.RngKey):
            return self
        model = nnx.clone(self)
        model.train()
        for number, (_, stream_key) in enumerate(nnx.to_flat_state(nnx.state(model, nnx.RngKey))):
            stream_key.set_value(jax.random.fold_in(key, number))
        return model

    def _require_no_gaps(self, mask: np.ndarray) -> None:
        """Attention can look across padding, but a layer with a state would start again after it."""
        mask = np.pad(mask != 0, ((0, 0), (self.prompt_length, 0)), constant_values=True)
        runs = (np.diff(mask.astype(int), prepend=0) == 1).sum(axis=1)
        if runs.max() > 1:
            raise UserError(
                f"attention_mask has padding between tokens, or after a soft prompt. A {self.config.model_type} model "
                "has layers with a state, which cannot skip it. Pad each row at its end."
            )

    def _check_ids(self, input_ids: ArrayLike) -> np.ndarray:
        try:
            ids = np.asarray(input_ids)
        except ValueError as error:
            raise UserError("The rows of input_ids differ in length. Pad them, and give an attention_mask.") from error
        if ids.ndim != 2 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
            raise UserError(f"input_ids must be integers of shape [batch, time], not {ids.dtype} {list(ids.shape)}.")
        if ids.min() < 0 or ids.max() >= self.config.vocab_size:
            raise UserError(
                f"input_ids run from {ids.min()} to {ids.max()}, but the embedding has {self.config.vocab_size} rows. "
                "Use the model's own tokenizer."
            )
        has_position_table = self.config.family.learned_positions or not self.config.causal
        if has_position_table and ids.shape[1] > self.context:
            raise UserError(
                f"A row of input_ids has {ids.shape[1]} tokens, but the model has position embeddings for only "
                f"{self.context}. Shorten it."
            )
        return ids.astype(np.int32)


class _SharedPass(NamedTuple):
    """The forward pass that `share_forward` has run, and the arrays that it ran on."""

    inputs: list[Array]
    hidden: Hidden

    def has_same_inputs(self, model: LanguageModel, batch: Batch) -> bool:
        # Traced arrays have no values to compare, so they are compared by identity.
        return [id(x) for x in self.inputs] == [id(x) for x in _input_arrays(model, batch)]


_SHARED_PASS: contextvars.ContextVar[_SharedPass | None] = contextvars.ContextVar("shared_pass", default=None)


def _input_arrays(model: LanguageModel, batch: Batch) -> list[Array]:
    return jax.tree.leaves((model, batch.tokens, batch.positions, batch.segment_ids, batch.branch_ids, batch.seeds))


@functools.partial(jax.jit, static_argnames=("scale", "dtype"))  # see `runs_layer_by_layer`
def _embed(
    table: Embedding, ids: Int[Array, "batch time"], scale: float, dtype: str
) -> Float[Array, "batch time embed"]:
    return (table(ids).astype(jnp.float32) * scale).astype(dtype)


@jax.jit
def _compute_logits(model: LanguageModel, batch: Batch) -> Float[Array, "batch time vocab"]:
    return model.logits(batch)
