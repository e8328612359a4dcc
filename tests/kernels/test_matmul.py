import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlm.kernels.matmul import einsum

SPECS = ["ti,oi->to", "oi,ti->ot", "oi,i->o", "ve,vt->et", "bkrd,bkrs->bkds", "bthd,bshd->bhts", "nti,eoi->neto"]


@pytest.mark.slow
@given(spec=st.sampled_from(SPECS), sizes=st.lists(st.sampled_from([1, 3, 9]), min_size=6, max_size=6))
def test_a_bf16_product_and_its_gradients_are_exact_sums_of_rounded_operands(spec, sizes):
    """Small whole numbers are exact in bf16. XLA has other kernels for short and single rows."""
    left_axes, right_axes, out_axes = re.split(",|->", spec)
    size = dict(zip(sorted({*left_axes, *right_axes}), sizes, strict=False))
    random = np.random.default_rng(0)

    def whole_numbers(axes):
        return random.integers(-9, 9, [size[axis] for axis in axes]).astype(np.float32)

    left = whole_numbers(left_axes)
    right = whole_numbers(right_axes)
    d_out = whole_numbers(out_axes)

    @jax.jit
    def run(left, right, d_out):
        out, backward = jax.vjp(lambda *operands: einsum(spec, *operands, jnp.float32), left, right)
        return out, *backward(d_out)

    almost_right = right * (1 + 2**-12)  # in bf16, this rounds back to `right`
    out, d_left, d_right = run(left.astype(jnp.bfloat16), almost_right, d_out)
    np.testing.assert_array_equal(out, np.einsum(spec, left, right))
    np.testing.assert_array_equal(d_right, np.einsum(f"{out_axes},{left_axes}->{right_axes}", d_out, left))
    exact = np.einsum(f"{out_axes},{right_axes}->{left_axes}", d_out, right)
    np.testing.assert_array_equal(d_left, exact.astype(jnp.bfloat16))
    assert d_right.dtype == np.float32
    assert d_right.shape == right.shape
