import jax
import numpy as np
import pytest

from jaxlm.config import OptimizerConfig
from jaxlm.optimizers.builtin import make_optimizer

ROLES = {"embed_tokens.weight": "embedding", "up.weight": "matrix", "up.bias": "bias", "norm.weight": "norm"}


@pytest.mark.parametrize(
    ("settings", "decayed"),
    [
        ({}, {"embed_tokens.weight", "up.weight"}),
        ({"no_decay": ("embed_*",)}, {"up.weight"}),
        ({"decay_norms_and_biases": True}, set(ROLES)),
        ({"decay_norms_and_biases": True, "no_decay": ("up.*",)}, {"embed_tokens.weight", "norm.weight"}),
    ],
)
def test_with_no_gradient_only_the_decayed_parameters_move(settings, decayed):
    params = {name: np.ones(2, np.float32) for name in ROLES}
    gradients = jax.tree.map(np.zeros_like, params)
    optimizer = make_optimizer(OptimizerConfig(weight_decay=0.25, **settings), ROLES)(0.5)
    updates, _ = optimizer.update(gradients, optimizer.init(params), params)
    for name, update in updates.items():
        np.testing.assert_array_equal(update, -0.5 * 0.25 if name in decayed else 0, err_msg=name)
