import jax
import jax.numpy as jnp
import pytest

from jaxlm.models.execution import Execution
from jaxlm.models.layers import GatedGeluMLP, GatedMLP, GeluMLP
from jaxlm.models.remat import run_layer
from jaxlm.models.weights import fresh_weights, with_weights


@pytest.mark.parametrize(
    ("mlp", "projections"), [(GatedMLP(8, 24), 2), (GatedGeluMLP(8, 24), 2), (GeluMLP(8, 24, approximate=True), 1)]
)
def test_an_mlp_saves_its_projections_for_the_backward_pass_and_recomputes_its_activation(mlp, projections):
    def forward(weights, x):
        return run_layer(Execution(), 0, with_weights(mlp, weights), x)

    _, backward = jax.vjp(forward, fresh_weights(mlp, 0.1, 0), jnp.ones((3, 5, 8), jnp.bfloat16))
    saved = [x.dtype for x in jax.tree.leaves(backward) if x.shape == (3, 5, 24)]
    assert saved == [jnp.bfloat16] * projections
