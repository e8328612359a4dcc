"""The stacked iterations. tests/training/test_against_torch.py has the whole optimizer against torch's."""

import functools

import jax
import numpy as np
import pytest
import torch
from torch.optim._muon import _zeropower_via_newtonschulz

from jaxlm.config import OptimizerConfig
from jaxlm.optimizers.muon import muon_directions
from jaxlm.parallel.mesh import make_mesh, with_shardings
from tests.helpers import assert_close

CONFIG = OptimizerConfig(kind="muon", muon_scaling="original", muon_momentum=0)
SHAPES = {"a": (16, 32), "b": (16, 32), "c": (32, 16), "experts": (3, 16, 32), "odd": (5, 7)}
SIZES = {"a": 1e-6, "b": 1e3}  # these two share a stack
GRADIENTS = {
    name: SIZES.get(name, 1) * np.random.default_rng(seed).standard_normal(shape, np.float32)
    for seed, (name, shape) in enumerate(SHAPES.items())
}


def directions(gradients, dtype="float32", mesh=None):
    function = functools.partial(muon_directions, CONFIG, dtype=dtype, mesh=mesh)
    return jax.jit(function)(gradients, jax.tree.map(jax.numpy.zeros_like, gradients))[0]


def test_a_matrix_in_a_stack_gets_the_direction_that_it_gets_alone():
    together = directions(GRADIENTS)
    for name, gradient in GRADIENTS.items():
        alone, _ = muon_directions(CONFIG, {name: gradient}, {name: 0 * gradient}, "float32", None)
        assert_close(together[name], alone[name], 1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_are_no_further_from_fp32_than_torchs_bf16(dtype):
    """Over a hundred matrices, since one's rounding errors are a matter of chance."""
    stack = 1e-6 * np.random.default_rng(0).standard_normal((100, 16, 32), np.float32)
    exact, ours = (directions({"stack": stack}, each)["stack"] for each in ("float32", dtype))
    theirs = [_zeropower_via_newtonschulz(x, (3.4445, -4.7750, 2.0315), 5, 1e-8) for x in torch.tensor(stack)]
    assert np.linalg.norm(ours - exact) < np.linalg.norm(torch.stack(theirs).float().numpy() - exact)


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [1, 4, 8])
def test_eight_devices_share_the_matrices_out_and_match_one(fsdp):
    mesh = make_mesh(jax.devices(), fsdp)
    shardings = jax.tree.map(lambda like: like.sharding, with_shardings(GRADIENTS, mesh))
    found = directions(jax.device_put(GRADIENTS, shardings), mesh=mesh)
    for name, expected in directions(GRADIENTS).items():
        assert_close(found[name], expected, 1e-5)
