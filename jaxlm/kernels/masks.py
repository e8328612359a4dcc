"""Which keys a query may attend to. Attention is causal, and three things can narrow it further.

- A segment is a run of equal ids, such as one document in a packed row. A token attends only within its own.
- A segment may hold a prompt and then several answers, which are its branches. The prompt has the branch id 0, and the
  answers have 1, 2 and so on. An answer attends to the prompt and to itself, so the prompt is computed only once.
- With a sliding window of 4, a token attends to itself and to the three tokens before it in the row. So a segment with
  a shared prompt must fit within the window.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

Queries = Float[Array, "batch time heads qk"]
Keys = Float[Array, "batch time kv_heads qk"]
Values = Float[Array, "batch time kv_heads v"]
Attended = Float[Array, "batch time heads v"]
Segments = Int[Array, "batch time"] | None
Branches = Int[Array, "batch time"] | None
Window = int | None
Start = int | Int[Array, ""]

MASKED = -1e30
"""The score of a key that is not allowed. It is finite, because a query may have no allowed key in a tile."""


class Tokens(NamedTuple):
    """What decides whether tokens attend to each other. The arrays of queries broadcast against those of keys."""

    places: Int[Array, "..."]
    """Where the tokens are in their row."""
    segment_ids: Int[Array, "..."] | None
    branch_ids: Int[Array, "..."] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """Describes the time-by-time mask. A block of queries with a block of keys is a tile of it."""

    segment_ids: Segments
    branch_ids: Branches = None
    window: Window = dataclasses.field(default=None, metadata={"static": True})

    def padded(self, tokens: int) -> "Mask":
        """Returns the mask for rows that are longer by this many tokens, to which no real token attends."""
        return jax.tree.map(lambda ids: jnp.pad(ids, ((0, 0), (0, tokens)), mode="edge"), self)

    def allows(self, query: Tokens, key: Tokens) -> Bool[Array, "..."]:
        allowed = key.places <= query.places
        if self.window is not None:
            allowed &= key.places > query.places - self.window
        if key.segment_ids is not None:
            allowed &= key.segment_ids == query.segment_ids
        if key.branch_ids is not None:
            allowed &= (key.branch_ids == query.branch_ids) | (key.branch_ids == 0)
        return allowed

    def tile(self, first_query: Start, first_key: Start, size: int) -> Bool[Array, "#batch 1 size size"]:
        """Returns which of `size` keys each of `size` queries may attend to."""

        def describe(first: Start) -> Tokens:
            part = jax.tree.map(lambda ids: jax.lax.dynamic_slice_in_dim(ids, first, size, axis=1), self)
            return Tokens(first + jnp.arange(size)[None], part.segment_ids, part.branch_ids)

        queries = jax.tree.map(lambda x: x[:, None, :, None], describe(first_query))
        keys = jax.tree.map(lambda x: x[:, None, None, :], describe(first_key))
        return self.allows(queries, keys)

    def find_tiles(self, blocks: int, size: int) -> Bool[Array | np.ndarray, "#batch blocks blocks"]:
        """Returns which blocks of keys each block of queries needs. Without segment ids, that is a NumPy array."""
        blocks_apart = np.arange(blocks)[None, :, None] - np.arange(blocks)
        needed = blocks_apart >= 0
        if self.window is not None:
            needed &= (blocks_apart - 1) * size + 1 < self.window  # from the last key to the first query
        if self.segment_ids is None:
            return needed

        def ranges_overlap(ids: Int[Array, "batch blocks size"]) -> Bool[Array, "batch blocks blocks"]:
            reaches = ids.max(2)[:, :, None] >= ids.min(2)[:, None, :]
            return reaches & reaches.mT

        # Two blocks can share a segment only if their ranges of ids overlap, however the ids are ordered. Padding has
        # the id 0, so a block that ends in it overlaps all earlier ones. The second order rules those out: unsigned,
        # 0 - 1 is the largest number.
        ids = self.segment_ids.reshape(-1, blocks, size).astype(jnp.uint32)
        return ranges_overlap(ids) & ranges_overlap(ids - 1) & needed
