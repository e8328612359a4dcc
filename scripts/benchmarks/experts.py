"""How the cost of the expert layer grows with the number of experts, at a fixed number of routed rows."""

import functools
import os
import statistics
from typing import Any

import numpy as np
import rich.console
import rich.table

from benchmarks.processes import Contender, Work, race, without_warmup

_TOP_K = 2


def compare(
    counts: tuple[int, ...] = (8, 64), rows: int = 2048, width: int = 576, inner: int = 512, turns: int = 3
) -> None:
    """Times the forward and backward pass of the routed experts, dispatch included, beside `jax.lax.ragged_dot`.

    Args:
        counts: The numbers of experts to try.
        rows: The number of pairs of a token and an expert. Each token goes to two experts, at random.
        width: The hidden size.
        inner: The intermediate size of an expert.
        turns: The turns that each contender gets. A turn is one pass that is not timed and two that are.
    """
    table = rich.table.Table("", *(f"{count} experts, ms" for count in counts), "last / first")
    for name in ("jaxlm", "ragged_dot"):
        contenders = {}
        for count in counts:
            build = functools.partial(_build, name, count, rows // _TOP_K, width, inner)
            contenders[f"{name}, {count}"] = Contender(build, huge_pages=True)
        medians = []
        for laps in race(contenders, turns).values():
            medians.append(1000 * statistics.median(lap.seconds for lap in without_warmup(laps)))
        table.add_row(name, *(f"{median:,.0f}" for median in medians), f"{medians[-1] / medians[0]:.2f}")
    rich.console.Console().print(table)


def _build(name: str, count: int, tokens: int, width: int, inner: int) -> Work:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the contenders share a GPU
    import jax
    import jax.numpy as jnp

    from jaxlm.models.layers import swiglu
    from jaxlm.models.moe import Experts
    from jaxlm.models.weights import fresh_weights, with_weights
    from jaxlm.parallel.devices import peak_memory

    random = np.random.default_rng(0)
    device = jax.devices()[0]
    shapes = Experts(count, width, inner)
    kernel = "loop" if device.platform == "cpu" else "batched"
    layer = with_weights(shapes, fresh_weights(shapes, 0.02, seed=0))
    x = jnp.asarray(random.normal(size=(tokens, width)), jnp.float32)
    chosen = jnp.asarray(random.random((tokens, count)).argsort(1)[:, :_TOP_K])

    def ours(layer: Experts, x: Any, chosen: Any) -> Any:
        return layer(x, chosen, jnp.ones(chosen.shape), kernel)

    def ragged(layer: Experts, x: Any, chosen: Any) -> Any:
        sizes = jnp.bincount(chosen.ravel(), length=count)
        rows = x[jnp.argsort(chosen.ravel()) // _TOP_K]
        gate = jax.lax.ragged_dot(rows, layer.gate_proj.weight[...].mT, sizes)
        up = jax.lax.ragged_dot(rows, layer.up_proj.weight[...].mT, sizes)
        return jax.lax.ragged_dot(swiglu(gate, up), layer.down_proj.weight[...].mT, sizes)

    forward = ours if name == "jaxlm" else ragged
    loss_and_grads = jax.jit(jax.value_and_grad(lambda *inputs: jnp.square(forward(*inputs)).sum(), argnums=(0, 1)))

    def step() -> float:
        loss, _ = jax.block_until_ready(loss_and_grads(layer, x, chosen))
        return float(loss)

    return Work(step, lambda: peak_memory(device))
