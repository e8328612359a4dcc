import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxlm.kernels import grouped_matmul
from jaxlm.models.moe import Experts
from jaxlm.models.weights import weights_of, with_weights
from tests.helpers import assert_close

random = np.random.default_rng(0)
X, MATRICES, WEIGHTS, D_OUT = (
    random.normal(size=shape).astype("f") for shape in ((11, 3), (5, 4, 3), (11, 2), (11, 4))
)


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(kernel, tile, chosen):
    layout = grouped_matmul.tiling(chosen, 5, tile)

    def product(x, matrices, weights):
        rows = grouped_matmul.dispatch(x, layout)
        return grouped_matmul.combine(grouped_matmul.KERNELS[kernel].call(rows, matrices, layout), weights, layout)

    out, pull = jax.vjp(product, *map(jnp.asarray, (X, MATRICES, WEIGHTS)))
    return out, *pull(D_OUT)


@pytest.mark.parametrize("kernel", ["reference", "loop", "batched", "ragged"])
@given(chosen=arrays(np.int32, (11, 2), elements=st.integers(0, 4)), tile=st.sampled_from([1, 4, 32]))
def test_any_routing_gives_the_products_and_gradients_worked_out_row_by_row(kernel, chosen, tile):
    out, d_x, d_matrices, d_weights = map(np.zeros_like, (D_OUT, X, MATRICES, WEIGHTS))
    for (token, k), expert in np.ndenumerate(chosen):
        out[token] += WEIGHTS[token, k] * MATRICES[expert] @ X[token]
        d_x[token] += WEIGHTS[token, k] * D_OUT[token] @ MATRICES[expert]
        d_matrices[expert] += WEIGHTS[token, k] * np.outer(D_OUT[token], X[token])
        d_weights[token, k] = D_OUT[token] @ MATRICES[expert] @ X[token]
    for actual, expected in zip(run(kernel, tile, chosen), (out, d_x, d_matrices, d_weights), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@functools.partial(jax.jit, static_argnums=(0, 1))
def on_whole_blocks(call, tile, chosen):
    """With widths that take the Triton kernel several blocks in every direction."""
    x, matrices = (np.random.default_rng(1).normal(size=shape).astype("f") for shape in ((70, 96), (5, 48, 96)))
    layout = grouped_matmul.tiling(chosen, 5, tile)
    out, pull = jax.vjp(lambda x, matrices: call(grouped_matmul.dispatch(x, layout), matrices, layout), x, matrices)
    return out, *pull(jnp.sin(out))


INTERPRETED_TRITON = functools.partial(grouped_matmul.triton, interpret=True)


@pytest.mark.slow
@given(chosen=arrays(np.int32, (70, 2), elements=st.integers(0, 4)), tile=st.sampled_from([16, 128]))
def test_triton_matches_the_reference_in_interpret_mode(chosen, tile):
    found, wanted = (on_whole_blocks(call, tile, chosen) for call in (INTERPRETED_TRITON, grouped_matmul.reference))
    for actual, expected in zip(found, wanted, strict=True):
        assert_close(actual, expected, 1e-4)


def compiled_layer(kernel, experts, tokens):
    inputs = jax.ShapeDtypeStruct((tokens, 16), np.float32), jax.ShapeDtypeStruct((tokens, 2), np.int32)
    gradient = jax.grad(lambda layer, x, chosen: (layer(x, chosen, x[:, :2], kernel) ** 2).sum(), (0, 1))
    return jax.jit(gradient).lower(Experts(experts, 16, 32), *inputs).compile()


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "sparse"), [("loop", True), ("batched", True), ("reference", False)])
def test_activation_memory_follows_the_active_experts(kernel, sparse):
    few, many = (compiled_layer(kernel, count, 16384).memory_analysis().temp_size_in_bytes for count in (8, 64))
    assert (many < 1.5 * few) == sparse


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["loop", "batched"])
def test_one_token_takes_two_tiles_of_its_own_experts(kernel):
    chosen = jnp.array([[40, 7]])
    layout = grouped_matmul.tiling(chosen, 64, grouped_matmul.KERNELS[kernel].tile_size(2 / 64))
    assert (layout.experts.tolist(), layout.pairs.shape) == ([7, 40], (2, 1))
    shapes = Experts(64, 16, 32)
    weights = {name: np.full(like.shape, np.nan, np.float32) for name, like in weights_of(shapes).items()}
    for stack in weights.values():
        stack[chosen[0]] = 0.1
    assert np.isfinite(
        jax.jit(functools.partial(Experts.__call__, kernel=kernel))(
            with_weights(shapes, weights), np.ones((1, 16), np.float32), chosen, np.ones((1, 2))
        )
    ).all()
