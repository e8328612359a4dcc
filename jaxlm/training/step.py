"""The training step: one donated, jitted function over the mesh, with accumulation inside it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxlm.config import OptimizerConfig, RouterConfig
from jaxlm.data.batch import Batch
from jaxlm.kernels.selection import DETERMINISTIC
from jaxlm.models.adapters import PROMPT, PROMPT_START, partition
from jaxlm.models.base import LanguageModel
from jaxlm.models.weights import Weights, module_of, with_weights
from jaxlm.objectives.language_model import Sums, objective
from jaxlm.objectives.routers import imbalance, rebalance
from jaxlm.optimizers.builtin import Moments, apply_gradients, clipped_mean, under_adamw
from jaxlm.parallel.fsdp import sum_over_devices
from jaxlm.parallel.mesh import by_rows, replicated, with_shardings

# The default schedule puts off the weights' gradients, which keeps a third more memory alive and gains no speed.
_CPU_OPTIONS: dict[str, Any] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# XLA would merge the gate's matmul with the one beside it, and then copy the halves of the result apart.
_GPU_OPTIONS: dict[str, Any] = {"xla_gpu_dot_merger_threshold_mb": 0}


class TrainState(NamedTuple):
    params: Weights
    buffers: Weights
    optimizer: Moments
    frozen: Weights
    """Under an adapter, the model's own weights. They have no gradient, and are in no checkpoint."""

    @property
    def weights(self) -> Weights:
        return self.params | self.buffers | self.frozen


def state_shapes(model: LanguageModel, mesh: Mesh, optimizer: str = "adamw") -> TrainState:
    """The shape, dtype and sharding of everything that a step takes."""
    params, buffers, frozen = (with_shardings(part, mesh) for part in partition(model))
    updates: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated(mesh))
    return TrainState(params, buffers, Moments(updates, params, under_adamw(optimizer, params)), frozen)


def initial_state(shapes: TrainState, weights: Weights, moments: Moments | None = None) -> TrainState:
    params, buffers, frozen = (
        {name: weights[name] for name in x} for x in (shapes.params, shapes.buffers, shapes.frozen)
    )
    moments = moments or jax.tree.map(lambda like: jnp.zeros_like(like, device=like.sharding), shapes.optimizer)
    return TrainState(params, buffers, moments, frozen)


def make_step(
    model: LanguageModel,
    config: OptimizerConfig,
    router: RouterConfig,
    mesh: Mesh,
    micro_batch_size: int,
    *,
    layer_norms: bool = False,
    deterministic: bool = False,
) -> Any:
    """Returns the jitted `step(state, batch, lr) -> (state, metrics)`.

    The rate is an argument, so that one compiled program serves every schedule and every length of run.
    A step whose loss or gradient is not finite returns the state that it was given.
    """
    shapes, execution = state_shapes(model, mesh, config.kind), model.execution
    trained = tuple(shapes.params)

    def loss(params: Weights, others: Weights, batch: Batch) -> tuple[jax.Array, Sums]:
        sums = objective(with_weights(model, params | others), batch, router)
        return sums.loss, sums

    def accumulate(weights: Weights, rows: Batch) -> tuple[Weights, Sums]:
        params = {name: weights[name] for name in trained}
        others = {name: weight for name, weight in weights.items() if name not in params}
        gradient = jax.jit(jax.grad(loss, has_aux=True))
        if len(rows.tokens) == micro_batch_size:
            return gradient(params, others, rows)

        def add_micro_batch(total: tuple[Weights, Sums], micro_batch: Batch) -> tuple[tuple[Weights, Sums], None]:
            return optax.tree.add(total, gradient(params, others, micro_batch)), None

        micro_batches = jax.tree.map(lambda x: x.reshape(-1, micro_batch_size, *x.shape[1:]), rows)
        gradients, sums = gradient.eval_shape(params, others, jax.tree.map(lambda x: x[0], micro_batches))
        zeros = optax.tree.zeros_like(gradients, jnp.float32), optax.tree.zeros_like(sums)
        return jax.lax.scan(add_micro_batch, zeros, micro_batches)[0]

    def train_step(state: TrainState, batch: Batch, lr: jax.Array) -> tuple[TrainState, dict[str, jax.Array]]:
        gradients, sums = sum_over_devices(
            accumulate, state.weights, batch, mesh, execution.dtype, execution.gather_by_layer, trained
        )
        count = jnp.maximum(sums.divisor, 1)
        with jax.named_scope("optimizer"):
            mean, norm = clipped_mean(config, gradients, count)
            finite = jnp.isfinite(sums.loss) & jnp.isfinite(norm)
            params, moments = apply_gradients(config, state.params, state.optimizer, mean, lr, finite)
        buffers = rebalance(state.buffers, sums.loads, router.bias_rate)
        stepped = TrainState(params, optax.tree.where(finite, buffers, state.buffers), moments, state.frozen)

        statistics = {name: total / count for name, total in sums.statistics.items()}
        statistics |= {"grad_norm": norm} | imbalance(sums.loads)
        if PROMPT in params:
            statistics["prompt_distance"] = jnp.linalg.norm(params[PROMPT] - buffers[PROMPT_START])
        metrics = {f"train/{name}": value for name, value in statistics.items()}
        metrics |= {"finite": finite, "tokens": sums.tokens}
        if layer_norms:
            metrics |= {f"weight_norm/{name}": x for name, x in _norms(stepped.params).items()}
            metrics |= {f"grad_norm/{name}": x / count for name, x in _norms(gradients).items()}
        return stepped, metrics

    platform = mesh.devices.flat[0].platform
    options = {"cpu": _CPU_OPTIONS, "gpu": _GPU_OPTIONS}.get(platform, {}) | (DETERMINISTIC if deterministic else {})
    shardings = jax.tree.map(lambda like: like.sharding, shapes)
    return jax.jit(
        train_step,
        in_shardings=(shardings, by_rows(mesh), replicated(mesh)),
        out_shardings=(shardings, replicated(mesh)),
        donate_argnums=0,
        compiler_options=options or None,
    )


def _norms(tree: Weights) -> dict[str, jax.Array]:
    modules: dict[str, list[jax.Array]] = {}
    for name, array in tree.items():
        modules.setdefault(module_of(name), []).append(array)
    return {module: optax.tree.norm(arrays) for module, arrays in modules.items()}
