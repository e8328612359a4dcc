"""Linear layers that share a matmul, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxlm.config import AdapterConfig
from jaxlm.errors import UserError
from jaxlm.models.adapters import LoraLinear, add_adapter
from jaxlm.models.building import build_model
from jaxlm.models.layers import Linear, fused_linear
from jaxlm.models.weights import weights_of, with_weights

MANY_ROWS = np.random.default_rng(0).standard_normal((2, 150, 8), np.float32)


class Doubled(Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


def with_random_weights(layers):
    rng = np.random.default_rng(1)
    layers = nnx.List(layers)
    weights = {name: rng.standard_normal(like.shape, np.float32) for name, like in weights_of(layers).items()}
    return with_weights(layers, jax.tree.map(jnp.asarray, weights)), weights


@pytest.mark.parametrize("adapted", [(), (1,), (0, 2), (0, 1, 2)])
def test_fused_layers_each_get_their_own_bias_and_lora_update(adapted):
    layers = [Linear(8, outputs, bias=True) for outputs in (6, 2, 4)]
    for index in adapted:
        layers[index] = LoraLinear(layers[index], rank=1 + index, scale=0.5)
    layers, weights = with_random_weights(layers)

    expected = []
    for index in range(3):
        matrix = weights[f"{index}.weight"]
        if index in adapted:
            matrix = matrix + 0.5 * weights[f"{index}.lora_B"] @ weights[f"{index}.lora_A"]
        expected.append(MANY_ROWS @ matrix.T + weights[f"{index}.bias"])
    np.testing.assert_allclose(fused_linear(layers, MANY_ROWS), np.concatenate(expected, -1), atol=1e-5)

    matmuls = str(jax.make_jaxpr(fused_linear)(layers, MANY_ROWS)).count("dot_general")
    assert matmuls == 1 + bool(adapted) + len(adapted)


def test_a_users_subclass_is_called_however_many_rows_there_are():
    layers, weights = with_random_weights([Linear(8, 6), Doubled(8, 2)])
    matrix = np.concatenate([weights["0.weight"], 2 * weights["1.weight"]])
    for x in (MANY_ROWS, MANY_ROWS[:, :3]):
        np.testing.assert_allclose(fused_linear(layers, x), x @ matrix.T, atol=1e-5)


def test_lora_refuses_to_replace_a_users_subclass(base_config):
    def adapt(targets):
        model = build_model(base_config.model)
        model.layers[0].mlp.up_proj = Doubled(base_config.model.hidden_size, base_config.model.intermediate_size)
        add_adapter(model, AdapterConfig(kind="lora", targets=targets))
        return model.layers[0].mlp

    with pytest.raises(UserError, match=r"cannot adapt up_proj.*Doubled"):
        adapt(("all-linear",))
    mlp = adapt(("down_proj",))
    assert (type(mlp.up_proj), type(mlp.down_proj)) == (Doubled, LoraLinear)
