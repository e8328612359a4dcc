"""Muon's stacked iterations. tests/training/test_against_torch.py compares the whole optimizer with PyTorch's."""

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
MAGNITUDES = {"a": 1e-6, "b": 1e3}  # these two share a stack
GRADIENTS = {
    name: MAGNITUDES.get(name, 1) * np.random.default_rng(seed).standard_normal(shape, np.float32)
    for seed, (name, shape) in enumerate(SHAPES.items())
}


def directions(gradients, dtype="float32", mesh=None):
    function = functools.partial(muon_directions, CONFIG, dtype=dtype, mesh=mesh)
    found, _ = jax.jit(function)(gradients, jax.tree.map(jax.numpy.zeros_like, gradients))
    return found


@pytest.fixture(scope="module")
def on_one_device():
    return directions(GRADIENTS)


def test_a_matrix_in_a_stack_gets_the_direction_that_it_gets_alone(on_one_device):
    for name, gradient in GRADIENTS.items():
        assert_close(on_one_device[name], directions({"alone": gradient})["alone"], 1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_are_no_further_from_fp32_than_torchs_bf16(dtype):
    """This takes a hundred matrices, because the rounding errors of a single one are a matter of chance."""
    stack = 1e-6 * np.random.default_rng(0).standard_normal((100, 16, 32), np.float32)
    exact = np.asarray(directions({"stack": stack})["stack"])
    ours = np.asarray(directions({"stack": stack}, dtype)["stack"])
    theirs = [_zeropower_via_newtonschulz(x, (3.4445, -4.7750, 2.0315), 5, 1e-8) for x in torch.tensor(stack)]
    assert np.linalg.norm(ours - exact) < np.linalg.norm(torch.stack(theirs).float().numpy() - exact)


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [1, 4, 8])
def test_eight_devices_give_the_directions_of_one(on_one_device, fsdp):
    mesh = make_mesh(jax.devices(), fsdp)
    shardings = jax.tree.map(lambda like: like.sharding, with_shardings(GRADIENTS, mesh))
    found = directions(jax.device_put(GRADIENTS, shardings), mesh=mesh)
    for name, expected in on_one_device.items():
        assert_close(found[name], expected, 1e-5)
