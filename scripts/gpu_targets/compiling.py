"""Plans and compiles a config's step for a described card, by the code that `jaxlm train` runs."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from flax import nnx

from gpu_targets.cards import Card, make_devices
from jaxlm.config import Config, ModelConfig, load_config, updated
from jaxlm.console import show_logs
from jaxlm.hub import Unreachable
from jaxlm.inference.decoding import count_slots
from jaxlm.inference.slots import CacheShape, jit_prefill, jit_step, next_power_of_two
from jaxlm.kernels import choice
from jaxlm.launch import devices as device_plan
from jaxlm.launch.plan import assemble_model
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import ResolvedRun, resolve
from jaxlm.models.adapters import merge_lora
from jaxlm.models.building import cast_for_inference, with_execution
from jaxlm.parallel.devices import compiled_bytes
from jaxlm.parallel.environment import TRAINING_FRACTION
from jaxlm.parallel.mesh import make_mesh, replicated
from jaxlm.runs.progress import Progress
from jaxlm.training.out_of_memory import compile_to_fit
from jaxlm.training.stage import DevicePlan
from jaxlm.training.step import TrainStep

log = logging.getLogger("jaxlm")

# With this, cuDNN builds its plans for the described card or refuses, and its workspace counts in the peak.
_ASK_CUDNN: dict[str, Any] = {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_AUTO"}


def set_up_process() -> None:
    jax.config.update("jax_platforms", "cpu")  # the CUDA plugin only compiles
    jax.config.update("jax_enable_compilation_cache", False)  # a cached program is not dumped
    show_logs()


def resolve_config(name: str, changes: Mapping[str, Any]) -> ResolvedRun:
    """Only the model's settings are needed. If the Hub is out of reach, a config that has them itself still works."""
    config = updated(load_config(name), changes)
    with tempfile.TemporaryDirectory() as scratch:  # an empty run folder, so that no run is resumed
        changes = {**changes, "run_dir": scratch}
        try:
            return resolve(make_request(config, changes))
        except Unreachable:
            if config.model == ModelConfig():
                raise
            log.info("%s is out of reach, so the model is the config's own.", config.init_from[0])
            without_base = changes | {"from_scratch": False, "init_from": (), "adapter.kind": "none"}
            resolved = resolve(make_request(config, without_base))
            return dataclasses.replace(resolved, config=dataclasses.replace(resolved.config, adapter=config.adapter))


def plan_step(resolved: ResolvedRun, card: Card) -> tuple[Config, TrainStep]:
    """Returns the first stage's settings, and its step as planned for the memory that `jaxlm train` reserves."""
    stage = resolved.config.in_stage(0)
    with _pretend_to_have(card, stage.parallel.device_count or 1):
        model = assemble_model(resolved, stage)
        plan = device_plan.plan_devices(stage, Progress(), model, TRAINING_FRACTION * card.memory_bytes)
    return stage, TrainStep(stage, plan, resolved.objective)


def compile_step(step: TrainStep, dump: Path | None = None) -> tuple[TrainStep, jax.stages.Compiled]:
    """If the step does not fit, its plan is changed as in a run. `dump` gets XLA's dump of the last attempt."""
    # Pallas asks the default device about any card that is missing from its own table.
    with jax.default_device(step.plan.mesh.devices.flat[0]):
        return compile_to_fit(step, lambda attempt: attempt.lower().compile(_ASK_CUDNN | _dump_options(dump)))


def compile_decoding(config: Config, plan: DevicePlan, card: Card) -> tuple[CacheShape, int]:
    """Compiles a rollout's prefill and decoding step. Returns the cache's shape, and the peak memory."""
    with _pretend_to_have(card, 1):
        execution = plan.inference_execution
    model = with_execution(plan.model, execution)
    model.frozen_models = nnx.Dict()
    model = jax.eval_shape(lambda model: cast_for_inference(merge_lora(model)), model)
    answers = config.train.batch_size * config.objective.group_size
    capacity = min(next_power_of_two(config.row_length), model.context)
    shape = CacheShape(count_slots(model, capacity, answers, card.memory_bytes), capacity)
    mesh = make_mesh([plan.mesh.devices.flat[0]])

    def on_card(tree: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated(mesh)), tree)

    def ids(*sizes: int) -> jax.ShapeDtypeStruct:
        return on_card(jax.ShapeDtypeStruct(sizes, "int32"))

    arrays, structure = jax.tree.flatten(on_card(model))
    prefill = jit_prefill(execution.deterministic)
    with jax.default_device(mesh.devices.flat[0]):
        _, cache = prefill.trace(structure, arrays, ids(shape.slots, capacity), ids(shape.slots)).out_info
        lowered = [
            prefill.lower(structure, arrays, ids(1, config.data.seq_len), ids(1)),
            jit_step(execution.deterministic).lower(
                structure, arrays, ids(shape.slots), ids(shape.slots), on_card(cache)
            ),
        ]
        return shape, max(compiled_bytes(program.compile(_ASK_CUDNN)) for program in lowered)


@contextlib.contextmanager
def _pretend_to_have(card: Card, count: int) -> Iterator[None]:
    """Makes the planner see these cards. The kernels' self-checks then only compile, and compare no values."""
    devices = make_devices(card, count)
    mesh = make_mesh(devices[:1])
    compile_error = choice.compile_error

    def compile_for_card(kernel: Callable, inputs: Any, options: dict[str, Any] | None = None) -> str | None:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated(mesh)) for x in inputs]
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # Pallas asks it for the kind of device
            return compile_error(kernel, shapes, _ASK_CUDNN | (options or {}))

    def only_compile(kernel: Callable, _: Callable, inputs: dict[str, Any], *options: Any) -> str | None:
        return compile_for_card(kernel, inputs.values(), *options)

    with (
        mock.patch.object(device_plan, "select_devices", return_value=devices),
        mock.patch.object(choice, "compile_error", compile_for_card),
        mock.patch.object(choice, "disagreement", only_compile),
    ):
        yield


def _dump_options(folder: Path | None) -> dict[str, Any]:
    if folder is None:
        return {}
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in folder.glob("module_*.jit_train_step.*"):
        earlier.unlink()
    return {"xla_dump_to": str(folder.resolve()), "xla_dump_hlo_as_text": True}
