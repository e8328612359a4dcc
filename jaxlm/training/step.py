"""The training step: one donated, jitted function over the mesh, with accumulation inside it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxlm.config import Config
from jaxlm.data.batch import Batch
from jaxlm.data.corpus import empty_batch
from jaxlm.errors import UserError
from jaxlm.kernels.attention import DETERMINISTIC
from jaxlm.losses.language_model import language_model_loss
from jaxlm.losses.routers import StepSums, imbalance, rebalance, sum_with_routers
from jaxlm.losses.sums import LossFunction
from jaxlm.models.adapters import PROMPT, PROMPT_START
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import partition
from jaxlm.models.weights import Weights, module_of, plan_gathering, roles_of, with_weights
from jaxlm.optimizers.builtin import make_optimizer
from jaxlm.optimizers.update import Optimizer, apply_gradients, global_norm
from jaxlm.parallel.fsdp import sum_over_devices
from jaxlm.parallel.mesh import by_rows, from_host, replicated, with_shardings
from jaxlm.training.loss_scale import Backward, LossScale, halve_until_finite, next_scale
from jaxlm.training.stage import DevicePlan

# The default schedule puts off the weights' gradients, which keeps a third more memory alive and gains no speed.
_CPU_OPTIONS: dict[str, object] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# XLA would merge the gate's matmul with the one beside it, and then copy the halves of the result apart.
_GPU_OPTIONS: dict[str, object] = {"xla_gpu_dot_merger_threshold_mb": 0}

Metrics = dict[str, Array]


class TrainState(NamedTuple):
    params: Weights
    buffers: Weights
    optimizer: PyTree
    base: Weights
    """The models under an adapter or beside an objective. They have no gradient, and are in no checkpoint."""
    loss_scale: LossScale | None = None
    """Only in fp16."""

    @property
    def weights(self) -> Weights:
        return self.params | self.buffers | self.base


class TrainStep:
    """`jitted(state, batch, lr)` gives the next state and the step's metrics.

    The rate is an argument, so that one compiled program serves every schedule and every length of run.
    A step whose loss or gradient is not finite returns the state that it was given.
    """

    def __init__(
        self,
        config: Config,
        plan: DevicePlan,
        objective: LossFunction | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        self._config, self.plan = config, plan
        self._own_code, dtype = (objective, optimizer), plan.model.execution.dtype
        self._objective = objective or language_model_loss
        self._optimizer = optimizer or make_optimizer(config.optimizer, roles_of(plan.model), dtype, plan.mesh)
        parts = partition(plan.model)
        self.trained, self._fixed = tuple(parts.trained), parts.frozen
        optimizer_state = jax.eval_shape(self._init_optimizer, parts.params)
        loss_scale = LossScale() if dtype == "float16" else None
        shapes = TrainState(parts.params, parts.buffers, optimizer_state, parts.base, loss_scale)
        self.shapes: TrainState = with_shardings(shapes, plan.mesh)
        self._shardings = jax.tree.map(lambda like: like.sharding, self.shapes)

        options = {"cpu": _CPU_OPTIONS, "gpu": _GPU_OPTIONS}.get(plan.mesh.devices.flat[0].platform, {})
        self.jitted = jax.jit(
            self.train_step,
            in_shardings=(self._shardings, by_rows(plan.mesh), replicated(plan.mesh)),
            out_shardings=(self._shardings, replicated(plan.mesh)),
            donate_argnums=0,
            compiler_options=options | (DETERMINISTIC if config.train.deterministic else {}) or None,
        )

    def with_plan(self, plan: DevicePlan) -> "TrainStep":
        return TrainStep(self._config, plan, *self._own_code)

    @functools.cached_property
    def smaller(self) -> "TrainStep | None":
        """The same step in less memory, if there is one. It takes the same state."""
        plan = self.plan.smaller()
        return None if plan is None else self.with_plan(plan)

    def make_state(
        self, weights: Weights, optimizer_state: PyTree = None, loss_scale: Sequence[ArrayLike] | None = None
    ) -> TrainState:
        """With no state for the optimizer or the loss scale, those start anew."""
        parts = (self.shapes.params, self.shapes.buffers, self.shapes.base)
        params, buffers, base = ({name: weights[name] for name in part} for part in parts)
        if optimizer_state is None:
            optimizer_state = jax.jit(self._init_optimizer, out_shardings=self._shardings.optimizer)(params)
        state = TrainState(params, buffers, optimizer_state, base)
        if self.shapes.loss_scale is None:
            return state

        def place(number: ArrayLike, like: jax.ShapeDtypeStruct) -> Array:
            return from_host(np.asarray(number, like.dtype), like.sharding)

        return state._replace(loss_scale=jax.tree.map(place, LossScale(*loss_scale or ()), self.shapes.loss_scale))

    def lower(self, batch: Batch | None = None) -> jax.stages.Lowered:
        """For a batch of these shapes, or else of those that the config's data has."""
        return self.jitted.lower(self.shapes, batch or batch_shapes(self._config, self.plan.model), np.float32(0))

    def train_step(self, state: TrainState, batch: Batch, lr: Array) -> tuple[TrainState, Metrics]:
        backward = functools.partial(self._backward, state.weights, batch)
        if state.loss_scale is None:
            scale = jnp.ones(())
            result = backward(scale)
        else:
            result, scale = halve_until_finite(backward, state.loss_scale)
            state = state._replace(loss_scale=next_scale(state.loss_scale, scale, result.finite))
        gradients, sums, finite = result.gradients, result.sums, result.finite
        count = jnp.where(sums.count > 0, sums.count, 1)
        divisor = count * scale  # of the gradients
        norm = result.norm / divisor
        with jax.named_scope("optimizer"):
            state = self._update(state, result, count, divisor, lr)

        statistics = {name: total / count for name, total in sums.metrics.items()}
        statistics |= {"grad_norm": norm} | imbalance(sums.loads)
        if state.loss_scale is not None:
            statistics["loss_scale"] = scale
        if PROMPT in state.params:
            statistics["prompt_distance"] = jnp.linalg.norm(state.params[PROMPT] - state.buffers[PROMPT_START])
        metrics = {f"train/{name}": value for name, value in statistics.items()}
        metrics |= {"finite": finite, "tokens": sums.tokens}
        if self._config.log.layer_norms:
            metrics |= {f"weight_norm/{name}": x for name, x in _norms_by_module(state.params).items()}
            metrics |= {f"grad_norm/{name}": x / divisor for name, x in _norms_by_module(gradients).items()}
        return state, metrics

    def loss(self, trained: Weights, others: Weights, batch: Batch, scale: ArrayLike) -> tuple[Array, StepSums]:
        model = with_weights(self.plan.model, trained | others)
        sums = sum_with_routers(self._objective, model, batch, self._config.router)
        return sums.loss * scale, sums

    def _backward(self, weights: Weights, batch: Batch, scale: ArrayLike) -> Backward:
        """The gradients of `scale` times the loss, summed over the batch."""
        model, accumulate = self.plan.model, functools.partial(self._accumulate, scale=scale)
        gathering = plan_gathering(model, model.execution)
        gradients, sums = sum_over_devices(accumulate, weights, batch, self.plan.mesh, gathering, self.trained)
        with jax.named_scope("optimizer"):
            return Backward(gradients, global_norm(gradients), sums)

    def _accumulate(self, weights: Weights, rows: Batch, scale: ArrayLike) -> tuple[Weights, StepSums]:
        """The gradients and the sums of one device's rows."""
        size = self.plan.micro_batch_size * self._config.data.sides
        trained = {name: weights[name] for name in self.trained}
        others = {name: weight for name, weight in weights.items() if name not in trained}
        gradient = jax.jit(jax.grad(functools.partial(self.loss, scale=scale), has_aux=True))
        if len(rows.tokens) == size:
            return gradient(trained, others, rows)

        def add_micro_batch(total: PyTree, micro_batch: Batch) -> tuple[PyTree, None]:
            return optax.tree.add(total, gradient(trained, others, micro_batch)), None

        micro_batches = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), rows)
        gradients, sums = gradient.eval_shape(trained, others, jax.tree.map(lambda x: x[0], micro_batches))
        zeros = optax.tree.zeros_like(gradients, jnp.float32), optax.tree.zeros_like(sums)
        return jax.lax.scan(add_micro_batch, zeros, micro_batches)[0]

    def _update(self, state: TrainState, result: Backward, count: Array, divisor: Array, lr: Array) -> TrainState:
        gradients, norm, sums = result.gradients, result.norm / divisor, result.sums
        clip_norm = self._config.optimizer.clip_norm

        def update(params: Weights, optimizer_state: PyTree, buffers: Weights) -> tuple[Weights, PyTree, Weights]:
            # The mean and the clipping are one factor, so that the gradients are read twice and never rewritten.
            factor = (jnp.minimum(1, clip_norm / norm) if clip_norm else 1) / divisor
            mean = optax.tree.scale(factor, optax.tree.cast(gradients, jnp.float32))
            stepped = apply_gradients(self._optimizer(lr), params, optimizer_state, mean, sums.loss / count)
            return *stepped, rebalance(buffers, sums.loads, self._config.router.bias_rate)

        trained = {name: state.params[name] for name in self.trained}
        moving = {name: buffer for name, buffer in state.buffers.items() if name not in self._fixed}
        trained, optimizer_state, moving = jax.lax.cond(
            result.finite, update, lambda *unchanged: unchanged, trained, state.optimizer, moving
        )
        return state._replace(params=state.params | trained, buffers=state.buffers | moving, optimizer=optimizer_state)

    def _init_optimizer(self, params: Weights) -> PyTree:
        transformation = self._optimizer(jnp.float32(self._config.optimizer.lr))
        if not (hasattr(transformation, "init") and hasattr(transformation, "update")):
            found = type(transformation).__name__
            raise UserError(f"The function given as optimizer= must return an optax transformation, and not a {found}.")
        return transformation.init({name: params[name] for name in self.trained})


def batch_shapes(config: Config, model: LanguageModel) -> Batch:
    row = empty_batch(config.data, config.model.causal, packed=model.separates_documents).with_seeds(0, 0)
    rows = config.train.batch_size * config.data.sides
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), row)


def _norms_by_module(tree: Weights) -> Metrics:
    modules: dict[str, list[Array]] = {}
    for name, array in tree.items():
        modules.setdefault(module_of(name), []).append(array.astype(jnp.float32))
    return {module: optax.tree.norm(arrays) for module, arrays in modules.items()}
