"""Which keys a query may attend to. Attention is causal, and three things can narrow it further.

- A segment is a run of equal ids, such as one document in a packed row. A token attends only within its own.
- A segment may hold a prompt and then several answers, which are its branches. The prompt has the branch id 0, and the
  answers have 1, 2 and so on. An answer attends to the prompt and to itself, so the prompt is computed only once.
- With a sliding window of 4, a token attends to itself and to the three tokens before it in the row. So a segment with
  a shared prompt must fit within the window.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Queries = Float[Array, "batch time heads qk"]
Keys = Float[Array, "batch time kv_heads qk"]
Values = Float[Array, "batch time kv_heads v"]
Attended = Float[Array, "batch time heads v"]
Segments = Int[Array, "batch time"] | None
Branches = Int[Array, "batch time"] | None
Window = int | None
Start = int | Int[Array, ""]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """Describes the time-by-time mask, and builds any square of it."""

    segment_ids: Segments
    branch_ids: Branches = None
    window: Window = dataclasses.field(default=None, metadata={"static": True})

    def padded(self, tokens: int) -> "Mask":
        """Returns the mask for rows that are longer by this many tokens, to which no real token attends."""
        return jax.tree.map(lambda ids: jnp.pad(ids, ((0, 0), (0, tokens)), mode="edge"), self)

    def tile(self, first_query: Start, first_key: Start, size: int) -> Bool[Array, "#batch 1 size size"]:
        """Returns which of `size` keys each of `size` queries may attend to."""
        distances = (first_query + jnp.arange(size))[:, None] - (first_key + jnp.arange(size))
        allowed = distances >= 0
        if self.window is not None:
            allowed &= distances < self.window
        if self.segment_ids is None:
            return allowed[None, None]
        return allowed & self.by_ids(first_query, first_key, size)

    def by_ids(self, first_query: Start, first_key: Start, size: int) -> Bool[Array, "batch 1 size size"]:
        """Like `tile`, with only the segments and the branches applied."""

        def of_queries_and_keys(ids: Int[Array, "batch time"]) -> tuple[Array, Array]:
            of_queries = jax.lax.dynamic_slice_in_dim(ids, first_query, size, axis=1)
            of_keys = jax.lax.dynamic_slice_in_dim(ids, first_key, size, axis=1)
            return of_queries[:, None, :, None], of_keys[:, None, None, :]

        assert self.segment_ids is not None
        allowed = jnp.equal(*of_queries_and_keys(self.segment_ids))
        if self.branch_ids is not None:
            of_query, of_key = of_queries_and_keys(self.branch_ids)
            allowed &= (of_key == of_query) | (of_key == 0)
        return allowed
