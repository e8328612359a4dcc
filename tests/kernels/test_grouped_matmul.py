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
X = random.normal(size=(11, 3)).astype(np.float32)  # [tokens, inputs]
MATRICES = random.normal(size=(5, 4, 3)).astype(np.float32)  # [experts, outputs, inputs]
WEIGHTS = random.normal(size=(11, 2)).astype(np.float32)  # [tokens, k]
D_OUT = random.normal(size=(11, 4)).astype(np.float32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def output_and_gradients(kernel, tile, chosen):
    layout = grouped_matmul.tiling(chosen, 5, tile)

    def product(x, matrices, weights):
        rows = grouped_matmul.dispatch(x, layout)
        return grouped_matmul.combine(grouped_matmul.KERNELS[kernel].call(rows, matrices, layout), weights, layout)

    out, backward = jax.vjp(product, *map(jnp.asarray, (X, MATRICES, WEIGHTS)))
    return out, *backward(D_OUT)


@pytest.mark.parametrize("kernel", ["reference", "loop", "batched", "ragged"])
@given(chosen=arrays(np.int32, (11, 2), elements=st.integers(0, 4)), tile=st.sampled_from([1, 4, 32]))
def test_any_routing_gives_the_products_and_gradients_worked_out_row_by_row(kernel, chosen, tile):
    out, d_x, d_matrices, d_weights = map(np.zeros_like, (D_OUT, X, MATRICES, WEIGHTS))
    for (token, k), expert in np.ndenumerate(chosen):
        out[token] += WEIGHTS[token, k] * MATRICES[expert] @ X[token]
        d_x[token] += WEIGHTS[token, k] * D_OUT[token] @ MATRICES[expert]
        d_matrices[expert] += WEIGHTS[token, k] * np.outer(D_OUT[token], X[token])
        d_weights[token, k] = D_OUT[token] @ MATRICES[expert] @ X[token]
    found = output_and_gradients(kernel, tile, chosen)
    for actual, expected in zip(found, (out, d_x, d_matrices, d_weights), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@functools.partial(jax.jit, static_argnums=(0, 1))
def on_several_blocks(call, tile, chosen):
    """Returns the output and the gradients, for sizes that take the Triton kernel several blocks along every axis."""
    x = np.random.default_rng(1).normal(size=(70, 96)).astype(np.float32)
    matrices = np.random.default_rng(1).normal(size=(5, 48, 96)).astype(np.float32)
    layout = grouped_matmul.tiling(chosen, 5, tile)
    out, backward = jax.vjp(lambda x, matrices: call(grouped_matmul.dispatch(x, layout), matrices, layout), x, matrices)
    return out, *backward(jnp.sin(out))


INTERPRETED_TRITON = functools.partial(grouped_matmul.triton, interpret=True)


@pytest.mark.slow
@given(chosen=arrays(np.int32, (70, 2), elements=st.integers(0, 4)), tile=st.sampled_from([16, 128]))
def test_triton_matches_the_reference_in_interpret_mode(chosen, tile):
    found = on_several_blocks(INTERPRETED_TRITON, tile, chosen)
    wanted = on_several_blocks(grouped_matmul.reference, tile, chosen)
    for actual, expected in zip(found, wanted, strict=True):
        assert_close(actual, expected, 1e-4)


def scratch_bytes(kernel, experts):
    x = jax.ShapeDtypeStruct((16384, 16), np.float32)
    chosen = jax.ShapeDtypeStruct((16384, 2), np.int32)
    gradient = jax.grad(lambda layer, x, chosen: (layer(x, chosen, x[:, :2], kernel) ** 2).sum(), (0, 1))
    return jax.jit(gradient).lower(Experts(experts, 16, 32), x, chosen).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "sparse"), [("loop", True), ("batched", True), ("reference", False)])
def test_activation_memory_follows_the_active_experts(kernel, sparse):
    assert (scratch_bytes(kernel, experts=64) < 1.5 * scratch_bytes(kernel, experts=8)) == sparse


@pytest.mark.parametrize("kernel", ["loop", "batched"])
def test_one_token_needs_no_padding_and_reads_only_the_weights_of_its_own_experts(kernel):
    x = np.ones((1, 16), np.float32)
    chosen = np.array([[40, 7]], np.int32)
    tile = grouped_matmul.KERNELS[kernel].tile_size(2 / 64)
    rows = jax.eval_shape(lambda chosen: grouped_matmul.dispatch(x, grouped_matmul.tiling(chosen, 64, tile)), chosen)
    assert rows.size == 2 * x.size

    shapes = Experts(64, 16, 32)
    weights = {name: np.full(like.shape, np.nan, np.float32) for name, like in weights_of(shapes).items()}
    for stack in weights.values():
        stack[chosen[0]] = 0.1
    call = jax.jit(Experts.__call__, static_argnames="kernel")
    assert np.isfinite(call(with_weights(shapes, weights), x, chosen, np.ones((1, 2)), kernel=kernel)).all()
