"""How much time sliding-window attention saves."""

import functools
import os

import numpy as np

from benchmarks.processes import Contender, Work, race, without_warmup
from benchmarks.table import Row
from jaxlm.config import Config, load_config, updated


def compare(config: str = "smollm2_135m", seq_len: int = 4096, window: int = 512, turns: int = 3) -> list[Row]:
    """Times the forward and backward pass of one attention layer, projections included, with and without a window.

    Args:
        config: A preset or a config file, for the widths and the heads.
        seq_len: The tokens in the only row.
        window: The number of positions that a token attends to.
        turns: The turns that each contender gets. A turn is one pass that is not timed and two that are.
    """
    model = {"model_type": "mistral", "num_hidden_layers": 1, "max_position_embeddings": seq_len}
    settings = updated(load_config(config), {"model": model, "data.seq_len": seq_len, "train.batch_size": 1})
    contenders = {}
    for name, size in {f"window of {window:,}": window, "full": None}.items():
        build = functools.partial(_build, updated(settings, {"model.sliding_window": size}))
        contenders[name] = Contender(build, huge_pages=True)
    times = {}
    for name, laps in race(contenders, turns).items():
        times[name] = [1000 * lap.seconds for lap in without_warmup(laps)]
    return [Row(f"An attention layer of {settings.name}, {seq_len:,} tokens", "ms", times, {"full": 2})]


def _build(config: Config) -> Work:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the contenders share a GPU
    import jax
    import jax.numpy as jnp

    from jaxlm.launch.devices import plan_devices
    from jaxlm.models.attention import GroupedQueryAttention
    from jaxlm.models.mixers import AttentionInputs
    from jaxlm.models.rope import make_rotation
    from jaxlm.models.weights import fresh_weights, with_weights
    from jaxlm.runs.progress import Progress

    model = config.model
    time = config.data.seq_len
    execution = plan_devices(updated(config, {"parallel.device_count": 1}), Progress()).model.execution
    shapes = GroupedQueryAttention(model)
    layer = with_weights(shapes, fresh_weights(shapes, 0.02, seed=0))
    x = jnp.asarray(np.random.default_rng(0).normal(size=(1, time, model.hidden_size)), execution.dtype)

    def loss(layer: GroupedQueryAttention, x: jax.Array) -> jax.Array:
        positions = jnp.arange(time)[None]
        rotate = make_rotation(model, positions, "global")
        inputs = AttentionInputs(positions, None, rotate, None, execution, model.sliding_window)
        output, _ = layer(x, inputs, None)
        return jnp.square(output).sum(dtype=jnp.float32)

    loss_and_grads = jax.jit(jax.value_and_grad(loss, argnums=(0, 1)))

    def step() -> float:
        value, _ = jax.block_until_ready(loss_and_grads(layer, x))
        return float(value)

    return Work(step)
