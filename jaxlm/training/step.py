"""The training step: the forward pass, the backward pass and the optimizer's update, compiled as one program.

`TrainStep.train_step` is what `loss.backward()`, `clip_grad_norm_` and `optimizer.step()` are in a PyTorch loop.
Gradient accumulation and the communication between devices happen inside it too.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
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
from jaxlm.models.building import Partition, partition
from jaxlm.models.weights import Weights, module_of, plan_gathering, roles_of, with_weights
from jaxlm.optimizers.builtin import is_decayed, make_optimizer
from jaxlm.optimizers.update import Optimizer, apply_gradients, global_norm
from jaxlm.parallel.fsdp import sum_over_devices
from jaxlm.parallel.mesh import AXES, by_rows, from_host, replicated, with_shardings
from jaxlm.training.loss_scale import Backward, LossScale, halve_until_finite, next_scale
from jaxlm.training.stacks import Stacks, plan_stacks
from jaxlm.training.stage import DevicePlan

Metrics = dict[str, Array]
"""What a step reports. All but `finite` and `tokens` are logged under their names, such as `train/loss`."""


class TrainState(NamedTuple):
    """All the arrays that a step reads or updates. Weights are flat dicts by name, like PyTorch's `state_dict`."""

    params: Weights
    buffers: Weights
    optimizer: PyTree
    frozen: Weights
    """The weights of an adapter's base model, a teacher or a reference model. Checkpoints do not include them."""
    loss_scale: LossScale | None = None
    """This is None unless the precision is fp16."""
    stacks: Stacks = Stacks()
    """Which weights and moments are stacked at present."""

    @property
    def arrays(self) -> Weights:
        """All weights, whether they are stacked or not."""
        return self.params | self.buffers | self.frozen

    @property
    def weights(self) -> Weights:
        """All weights, each under its own name. The state has to be unstacked."""
        assert not self.stacks.groups, "call unstacked() first"
        return self.arrays

    def stacked_as(self, stacks: Stacks) -> "TrainState":
        """Returns the state with these stacks. As after a step, the old state must not be read again."""
        if stacks == self.stacks:
            return self
        return stacks.stack(self.stacks.unstack(self))._replace(stacks=stacks)

    def unstacked(self) -> "TrainState":
        return self.stacked_as(Stacks())


class TrainStep:
    """Builds the jitted step for a config and a device plan: `state, metrics = step.jitted(state, batch, lr)`.

    The state has to be stacked as `step.stacks` says.
    The old state is donated: its arrays are reused for the new one, and must not be read again.
    The learning rate is an argument, so that one compiled program serves every schedule and every length of run.
    If the loss or the gradient is not finite, the step is skipped, and returns the state unchanged.
    """

    def __init__(
        self,
        config: Config,
        plan: DevicePlan,
        objective: LossFunction | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        dtype = plan.model.execution.dtype
        self.plan = plan
        self._config = config
        self._objective = objective or language_model_loss
        self._user_optimizer = optimizer
        self._optimizer = optimizer or make_optimizer(config.optimizer, roles_of(plan.model), dtype, plan.mesh)

        parts = partition(plan.model)
        self.stacks = self._plan_stacks(parts)
        self.trained = tuple(self.stacks.stack_shapes(parts.trained))
        """The names of the parameters, or of their stacks, that get gradients."""
        self._frozen_names = parts.frozen

        optimizer_state = jax.eval_shape(self._init_optimizer, parts.params)
        loss_scale = LossScale() if dtype == "float16" else None
        shapes = TrainState(parts.params, parts.buffers, optimizer_state, parts.base, loss_scale)
        self.shapes: TrainState = with_shardings(shapes, plan.mesh)
        """The unstacked state, with a shape, a dtype and a sharding in place of each array."""
        self.stacked_shapes = with_shardings(self.stacks.stack_shapes(shapes), plan.mesh)._replace(stacks=self.stacks)
        """The same, in the form that the step takes."""

        self.jitted = jax.jit(
            self.train_step,
            in_shardings=(_shardings_of(self.stacked_shapes), by_rows(plan.mesh), replicated(plan.mesh)),
            out_shardings=(_shardings_of(self.stacked_shapes), replicated(plan.mesh)),
            donate_argnums=0,
            compiler_options=compiler_options(plan.mesh.devices.flat[0].platform, config.train.deterministic),
        )

    def _plan_stacks(self, parts: Partition) -> Stacks:
        """Nothing is stacked for a user's optimizer, which expects every name, or for FSDP, which shards by shape."""
        model = self.plan.model
        if not model.execution.scan_layers or self._user_optimizer or self.plan.mesh.shape["fsdp"] > 1:
            return Stacks()
        roles = roles_of(model)
        treatments: dict[str, Hashable] = dict.fromkeys(parts.base, "base")
        for name in parts.params:
            treatments[name] = (name in parts.frozen, is_decayed(self._config.optimizer, name, roles[name]))
        return plan_stacks(model, treatments)

    def train_step(self, state: TrainState, batch: Batch, lr: Array) -> tuple[TrainState, Metrics]:
        backward = functools.partial(self._backward, state.arrays, batch)
        if state.loss_scale is None:
            scale = jnp.ones(())
            result = backward(scale)
        else:
            result, scale = halve_until_finite(backward, state.loss_scale)
            state = state._replace(loss_scale=next_scale(state.loss_scale, scale, result.finite))
        finite = result.finite

        # The loss and the gradients are sums over the batch. `count` is how many terms they have, such as tokens.
        count = jnp.where(result.sums.count > 0, result.sums.count, 1)
        divisor = count * scale  # turns the scaled sum of the gradients into their mean
        grad_norm = result.norm / divisor
        with jax.named_scope("optimizer"):
            state = self._update(state, result, count, divisor, lr)

        metrics = {f"train/{name}": total / count for name, total in result.sums.metrics.items()}
        metrics["train/grad_norm"] = grad_norm
        metrics |= {f"train/{name}": value for name, value in imbalance(result.sums.loads).items()}
        if state.loss_scale is not None:
            metrics["train/loss_scale"] = scale
        if PROMPT in state.params:
            metrics["train/prompt_distance"] = jnp.linalg.norm(state.params[PROMPT] - state.buffers[PROMPT_START])
        if self._config.log.layer_norms:
            for module, norm in self._norms_by_module(state.params).items():
                metrics[f"weight_norm/{module}"] = norm
            for module, norm in self._norms_by_module(result.gradients).items():
                metrics[f"grad_norm/{module}"] = norm / divisor
        metrics["finite"] = finite
        metrics["tokens"] = result.sums.tokens
        return state, metrics

    def _backward(self, weights: Weights, batch: Batch, scale: ArrayLike) -> Backward:
        """Computes the gradients of `scale` times the loss, summed over the rows of all devices."""
        model = self.plan.model
        accumulate = functools.partial(self._accumulate, scale=scale)
        gathering = plan_gathering(model, model.execution)
        gradients, sums = sum_over_devices(accumulate, weights, batch, self.plan.mesh, gathering, self.trained)
        with jax.named_scope("optimizer"):
            return Backward(gradients, global_norm(gradients), sums)

    def _accumulate(self, weights: Weights, rows: Batch, scale: ArrayLike) -> tuple[Weights, StepSums]:
        """Sums the gradients and the losses over one device's rows, one micro-batch at a time."""
        trained = {name: weights[name] for name in self.trained}
        others = {name: weight for name, weight in weights.items() if name not in trained}
        grad_fn = jax.jit(jax.grad(functools.partial(self.loss, scale=scale), has_aux=True))
        packer = self.plan.packer
        is_packed = rows.tokens.ndim == 3
        if is_packed:
            assert packer is not None
            micro_batches = _split_to_fit(rows, max_tokens=self.plan.micro_batch_size * packer.widest)
        else:
            micro_batch_rows = self.plan.micro_batch_size * self._config.data.sides  # a preference pair has two sides
            micro_batches = jax.tree.map(lambda x: x.reshape(-1, micro_batch_rows, *x.shape[1:]), rows)
        first_micro_batch = jax.tree.map(lambda x: x[0], micro_batches)
        if len(micro_batches.tokens) == 1:
            return grad_fn(trained, others, first_micro_batch)

        def add_micro_batch(index: Array, total: PyTree) -> PyTree:
            return optax.tree.add(total, grad_fn(trained, others, jax.tree.map(lambda x: x[index], micro_batches)))

        count: int | Array = len(micro_batches.tokens)
        if is_packed:
            # Empty micro-batches are skipped. All devices run the same number, since FSDP may all-gather in each.
            count = jax.lax.pmax(micro_batches.segment_ids.any((1, 2)).sum(), AXES)
        gradient_shapes, sum_shapes = grad_fn.eval_shape(trained, others, first_micro_batch)
        zeros = (optax.tree.zeros_like(gradient_shapes, jnp.float32), optax.tree.zeros_like(sum_shapes))
        return jax.lax.fori_loop(0, count, add_micro_batch, zeros)

    def loss(self, trained: Weights, others: Weights, batch: Batch, scale: ArrayLike) -> tuple[Array, StepSums]:
        """Runs the forward pass. Returns the scaled loss, to differentiate with respect to `trained`, and the sums."""
        with self.stacks.by_name(trained | others) as weights:
            model = with_weights(self.plan.model, weights)
            sums = sum_with_routers(self._objective, model, batch, self._config.router)
        return sums.loss * scale, sums

    def _norms_by_module(self, arrays: Weights) -> Metrics:
        weights_by_module: dict[str, list[Array]] = {}
        with self.stacks.by_name(arrays) as weights:
            for name, weight in weights.items():
                weights_by_module.setdefault(module_of(name), []).append(weight.astype(jnp.float32))
        return {module: optax.tree.norm(weights) for module, weights in weights_by_module.items()}

    def _update(self, state: TrainState, result: Backward, count: Array, divisor: Array, lr: Array) -> TrainState:
        """Clips the gradients, applies the optimizer and updates the routers' biases, unless the step is not finite."""
        grad_norm = result.norm / divisor
        max_norm = self._config.optimizer.clip_norm

        def update(params: Weights, optimizer_state: PyTree, buffers: Weights) -> tuple[Weights, PyTree, Weights]:
            clipping = jnp.minimum(1, max_norm / grad_norm) if max_norm else 1
            # One factor both averages and clips. So the gradients are read twice, for their norm and here, and are
            # never written back to memory.
            factor = clipping / divisor
            gradients = optax.tree.scale(factor, optax.tree.cast(result.gradients, jnp.float32))
            params, optimizer_state = apply_gradients(
                self._optimizer(lr), params, optimizer_state, gradients, result.sums.loss / count
            )
            buffers = rebalance(buffers, result.sums.loads, self._config.router.bias_rate)
            return params, optimizer_state, buffers

        def skip(params: Weights, optimizer_state: PyTree, buffers: Weights) -> tuple[Weights, PyTree, Weights]:
            return params, optimizer_state, buffers

        params = {name: state.params[name] for name in self.trained}
        buffers = {name: buffer for name, buffer in state.buffers.items() if name not in self._frozen_names}
        params, optimizer_state, buffers = jax.lax.cond(result.finite, update, skip, params, state.optimizer, buffers)
        return state._replace(params=state.params | params, buffers=state.buffers | buffers, optimizer=optimizer_state)

    def make_state(
        self, weights: Weights, optimizer_state: PyTree = None, loss_scale: Sequence[ArrayLike] | None = None
    ) -> TrainState:
        """Builds the state from unstacked arrays, which must not be read again. What is not given starts afresh."""
        params = {name: weights[name] for name in self.shapes.params}
        buffers = {name: weights[name] for name in self.shapes.buffers}
        frozen = {name: weights[name] for name in self.shapes.frozen}
        state = TrainState(params, buffers, optimizer_state, frozen).stacked_as(self.stacks)
        if optimizer_state is None:
            init = jax.jit(self._init_optimizer, out_shardings=_shardings_of(self.stacked_shapes.optimizer))
            state = state._replace(optimizer=init(state.params))
        if self.shapes.loss_scale is None:
            return state

        def to_device(number: ArrayLike, like: jax.ShapeDtypeStruct) -> Array:
            return from_host(np.asarray(number, like.dtype), like.sharding)

        scale = LossScale(*loss_scale) if loss_scale else LossScale()
        return state._replace(loss_scale=jax.tree.map(to_device, scale, self.shapes.loss_scale))

    def _init_optimizer(self, params: Weights) -> PyTree:
        transformation = self._optimizer(jnp.float32(self._config.optimizer.lr))
        if not (hasattr(transformation, "init") and hasattr(transformation, "update")):
            found = type(transformation).__name__
            raise UserError(f"The function given as optimizer= must return an optax transformation, and not a {found}.")
        return transformation.init({name: param for name, param in params.items() if name not in self._frozen_names})

    def lower(self, batch: Batch | None = None) -> jax.stages.Lowered:
        """Traces the step without compiling it, for the shapes of `batch` or else those that the config implies."""
        if batch is None:
            batch = self._largest_batch()
        return self.jitted.lower(self.stacked_shapes, batch, np.float32(0))

    def _largest_batch(self) -> Batch:
        batch = batch_shapes(self._config, self.plan.model)
        if getattr(self._objective, "reference_function", None):
            batch = batch._replace(extras=batch.weights)
        if self.plan.packer is None:
            return batch
        return self.plan.packer.pack(zeros_like(batch))

    def with_plan(self, plan: DevicePlan) -> "TrainStep":
        """Returns the same step for another device plan."""
        return TrainStep(self._config, plan, self._objective, self._user_optimizer)

    @functools.cached_property
    def smaller(self) -> "TrainStep | None":
        """A step for the same weights and moments that needs less memory, or None if there is no such step."""
        plan = self.plan.smaller()
        return None if plan is None else self.with_plan(plan)


def batch_shapes(config: Config, model: LanguageModel) -> Batch:
    """Returns the shapes and dtypes of a global batch before any packing, without reading any data."""
    data = dataclasses.replace(config.data, seq_len=config.row_length)
    example = empty_batch(data, config.model.causal, packed=model.separates_documents).with_seeds(0, 0)
    if data.samples_answers:  # each token comes with its advantage
        example = example._replace(extras=example.weights)
    rows = config.train.batch_size * config.rows_per_record
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), example)


def zeros_like(shapes: Batch) -> Batch:
    return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)


def _split_to_fit(packed: Batch, max_tokens: int) -> Batch:
    """Splits packed micro-batches that have more tokens than the plan has memory for."""
    _, rows, width = packed.tokens.shape
    size = max(size for size in range(1, rows + 1) if size == 1 or (rows % size == 0 and size * width <= max_tokens))
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[2:]), packed)


def compiler_options(platform: str, deterministic: bool) -> dict[str, object] | None:
    options: dict[str, object] = {}
    if platform == "cpu":
        # The default scheduler delays the weights' gradients, which takes a third more memory and is no faster.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        # XLA then optimizes a function once, before it inlines the calls. So identical layers are optimized only once.
        options["xla_cpu_opt_preset"] = "CPU_OPT_PRESET_FAST_COMPILE"
        # This pass drops `jax.checkpoint`'s barriers. XLA would then keep much of what is meant to be recomputed.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    if platform == "gpu":
        # XLA would merge the MLP's gate and up projections into one matmul, and then copy the two halves apart.
        options["xla_gpu_dot_merger_threshold_mb"] = 0
    if deterministic:
        options |= DETERMINISTIC
    return options or None


def _shardings_of(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda like: like.sharding, shapes)
