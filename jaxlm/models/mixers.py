"""What a layer and its token mixer expect of each other.

The token mixer is the part of a layer through which a token sees earlier tokens: attention, a convolution or a
recurrence. It is called as `output, cache = mixer(x, inputs, cache)`, in one of three situations:

- In training and scoring, `cache` is None. A row may hold several documents, which the mixer has to keep apart.
- In a prefill, `cache` is None too. Each row is one prompt with padding after it, and `inputs.lengths` is set. The
  mixer returns the cache that follows the prompt's last token.
- In decoding, each row is one new token, and `cache` is what the mixer returned before.

`attention.attend` does all of that for attention, and `recurrent.py` does it for layers with a state.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from jaxlm.models.execution import Execution
from jaxlm.models.rope import NoRotation, Rotation

LayerCache: TypeAlias = PyTree
"""What a mixer keeps between tokens: a `KVCache`, arrays whose first axis is the batch, or any pytree of those."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionInputs:
    """Everything that a token mixer, such as attention, is given besides the hidden states and its cache.

    Args:
        positions: The position of each token, as [batch, time].
        segment_ids: The document that each token belongs to, as [batch, time]. It is None if each row is one text.
        rotate: `rotate(x)` applies RoPE to queries or keys.
        dropout_keys: A random key for each row, which differs from layer to layer. It is None outside training.
        execution: The run's dtype and kernels.
        window: This layer's sliding window, if it has one. `attend` applies it.
        scale: This layer's factor on the attention scores, if its family sets one. `attend` applies it.
        branch_ids: It lets several answers share one prompt in a built-in model. In your own model, it is None.
        lengths: When prompts are read for generation, the number of tokens in each row before its padding.
    """

    positions: Int[Array, "batch time"]
    segment_ids: Int[Array, "batch time"] | None
    rotate: Rotation | NoRotation
    dropout_keys: Key[Array, " batch"] | None
    execution: Execution = field(metadata={"static": True})
    window: int | None = field(default=None, metadata={"static": True})
    scale: float | None = field(default=None, metadata={"static": True})
    branch_ids: Int[Array, "batch time"] | None = None
    lengths: Int[Array, " batch"] | None = None

    @property
    def starts(self) -> Bool[Array, "batch time"] | None:
        """True on the first token of each document. It is None if each row is one text."""
        if self.segment_ids is None:
            return None
        is_new_segment = jnp.diff(self.segment_ids, prepend=self.segment_ids[:, :1]) != 0
        return is_new_segment | (self.positions == 0)  # the two sides of a preference pair have one segment id

    @property
    def padding(self) -> Bool[Array, "batch time"] | None:
        """True on the padding after each prompt, which must not change the cache. It is None outside a prefill."""
        if self.lengths is None:
            return None
        return self.positions >= self.lengths[:, None]


Mixer = Callable[
    [Float[Array, "batch time embed"], AttentionInputs, LayerCache], tuple[Float[Array, "batch time embed"], LayerCache]
]


class MixerCost(NamedTuple):
    """What a token mixer's `cost(time, dtype)` returns for rows of `time` tokens.

    jaxlm estimates from it the MFU, the micro-batch that fits, and how many prompts it can answer together.

    Args:
        flops: The FLOPs for each token in a training step, besides those of the mixer's weight matrices.
        kept_bytes: The bytes for each token that are kept for the backward pass.
        scratch_bytes: The further bytes for each token that are in use only while this one mixer runs.
        cache_bytes: The size of one row's cache in generation.
    """

    flops: int
    kept_bytes: int
    scratch_bytes: int
    cache_bytes: int
