"""One training step of jaxlm against one of transformers, from the same weights and on the same batch."""

import dataclasses
import functools
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from benchmarks import limits
from benchmarks.processes import Contender, Lap, Work, in_fresh_process, race, require_torch, without_warmup
from benchmarks.table import Row
from jaxlm.config import Config, load_config, updated
from jaxlm.data.batch import Batch, pack
from jaxlm.errors import UserError

if TYPE_CHECKING:
    from jaxlm.losses.sums import LossFunction
    from jaxlm.models.weights import Weights
    from jaxlm.training.stage import DevicePlan

_PEER_OPTIONS = ("eager", "compile", "hugepages", "grouped_mm", "fp32")
_DENSE_PEERS = ("eager", "compile")
_EXPERT_PEERS = ("eager", "eager+grouped_mm", "compile+grouped_mm")
LR = 1e-4
_WARMUP_STEPS = 2
_TIMED_STEPS = 8


@dataclass(frozen=True)
class Machine:
    """What jaxlm's planner finds for this model on this device. The peers are set up to match it."""

    on_cpu: bool
    dtype: str
    micro_batch_size: int
    flops_per_token: int
    """On a CPU, this counts only the causal half of attention. On a GPU, it counts all of it, as MFU usually does."""
    peak_flops: float
    copies_that_fit: int
    """How many training processes the device's memory holds at once."""


def compare(
    config: str = "smollm2_135m",
    batch_size: int = 2,
    seq_len: int = 512,
    turns: int = 2,
    peers: tuple[str, ...] | None = None,
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
) -> list[Row]:
    """Times jaxlm's training step and transformers', with fused AdamW and clipping, on one device.

    Args:
        config: A preset or a config file.
        batch_size: The rows in a step.
        seq_len: The tokens in a row.
        turns: The turns that each contender gets. A turn is one step that is not timed and two that are.
        peers: The ways to run transformers, each as options joined by +, such as compile+hugepages. eager and compile
            choose whether to use `torch.compile`. hugepages sets the allocator as `jaxlm train` does. grouped_mm
            computes experts by grouped matmuls, in place of a loop. fp32 turns autocast off, even if jaxlm runs in 16
            bits. The default is eager and compile, and for experts eager, eager+grouped_mm and compile+grouped_mm.
        precision: The precision of both jaxlm and transformers.
    """
    settings = updated(load_config(config), {"train.batch_size": batch_size, "data.seq_len": seq_len})
    if peers is None:
        peers = _EXPERT_PEERS if settings.model.expert_layers else _DENSE_PEERS
    return against(updated(settings, {"train.precision": precision}), peers, turns)


def time_steps(config: Config) -> tuple["DevicePlan", list[float]]:
    """Times jaxlm alone, in this process and on one device. Returns its plan, and each step's tokens/s."""
    from jaxlm.launch.devices import plan_devices
    from jaxlm.models.weights import fresh_weights
    from jaxlm.runs.progress import Progress

    config = updated(config, {"parallel.device_count": 1})
    first_plan = plan_devices(config, Progress())
    std = config.model.initializer_range
    plan, step = make_step(config, first_plan, lambda shapes: fresh_weights(first_plan.model, std, 0, shapes))
    seconds = timeit.repeat(step, number=1, repeat=_WARMUP_STEPS + _TIMED_STEPS)[_WARMUP_STEPS:]
    return plan, [config.train.batch_size * config.data.seq_len / each for each in seconds]


def against(config: Config, peers: tuple[str, ...], turns: int) -> list[Row]:
    """Races jaxlm against the peers. Returns one row for speed and one for memory."""
    if peers:
        require_torch()
    for peer in peers:
        for option in peer.split("+"):
            if option not in _PEER_OPTIONS:
                raise UserError(f"--peers has no option {option}. Choose from {', '.join(_PEER_OPTIONS)}.")
    config = updated(config, {"parallel.device_count": 1})
    config.check()
    with tempfile.TemporaryDirectory() as folder:
        machine = in_fresh_process(prepare, config, Path(folder))
        shared = (config, Path(folder), machine)
        contenders = {"jaxlm": Contender(functools.partial(_jaxlm, *shared), huge_pages=True)}
        for peer in peers:
            build = functools.partial(transformers_work, *shared, peer)
            contenders[f"transformers, {peer}"] = Contender(build, huge_pages="hugepages" in peer)
        together = machine.on_cpu and machine.copies_that_fit >= len(contenders)
        if machine.on_cpu:
            contenders["limit"] = limits.matmul(machine.dtype)
        timings = race(contenders, turns, together)
    return _rows(config, machine, timings)


def tokens_per_second(config: Config, laps: list[Lap]) -> list[float]:
    return [config.step_tokens / lap.seconds for lap in without_warmup(laps)]


def _rows(config: Config, machine: Machine, timings: dict[str, list[Lap]]) -> list[Row]:
    if machine.on_cpu:
        peak_flops = [lap.result for lap in timings.pop("limit")]
        lead = 1.3 if config.model.expert_layers else 1.4
        if config.model.has_state:
            lead = 1.5
        elif machine.dtype == "float32":
            lead = 1.1
        speed_targets = {"transformers": lead}
        memory_targets = {"transformers": 1.0}
    else:
        peak_flops = [machine.peak_flops]
        speed_targets = {"transformers": 1.15, "matmul": 0.45}
        memory_targets = {}

    losses = {name: [laps[0].result, laps[1].result] for name, laps in timings.items()}
    if not np.allclose(list(losses.values()), losses["jaxlm"], rtol=0.01):
        raise UserError(f"The contenders do not do the same work. Their first losses are {losses}.")
    speeds = {name: tokens_per_second(config, laps) for name, laps in timings.items()}
    speeds["matmul limit"] = [flops / machine.flops_per_token for flops in peak_flops]
    memory = {name: [laps[-1].peak_bytes / 1e9] for name, laps in timings.items()}
    work = f"{config.name}, {config.train.batch_size} x {config.data.seq_len:,}, {machine.dtype}"
    return [
        Row(f"Training {work}", "tokens/s", speeds, speed_targets),
        Row(f"Peak memory, {work}", "GB", memory, memory_targets),
    ]


def random_batch(config: Config) -> Batch:
    seq_len = config.data.seq_len
    ids = np.random.default_rng(0).integers(config.model.vocab_size, size=(config.train.batch_size, seq_len + 1))
    return pack(list(ids), seq_len, 0, config.data.mask_documents)


def prepare(config: Config, folder: Path) -> Machine:
    """Writes a model with random weights for all contenders to load, and plans its step."""
    import bridge
    from jaxlm.files import json_bytes
    from jaxlm.launch.costs import training_flops_per_token
    from jaxlm.launch.devices import plan_devices
    from jaxlm.models.weights import fresh_weights
    from jaxlm.parallel.devices import free_memory
    from jaxlm.runs.progress import Progress

    plan = plan_devices(config, Progress())
    std = config.model.initializer_range
    weights = fresh_weights(plan.model, std, config.train.seed, None, config.train.zero_init_outputs)
    arrays = {name: np.asarray(weight) for name, weight in weights.items()}
    model_settings = dataclasses.asdict(config.model)
    bridge.write_safetensors(bridge.tensors_to_hf(arrays, model_settings), folder)
    (folder / "config.json").write_bytes(json_bytes(bridge.config_to_hf(model_settings, "float32")))

    seq_len = config.data.seq_len
    device = plan.mesh.devices.flat[0]
    on_cpu = device.platform == "cpu"
    flops = training_flops_per_token(plan.model, seq_len // 2 if on_cpu else seq_len)
    copies = free_memory([device]) // plan.step_bytes
    return Machine(on_cpu, plan.model.execution.dtype, plan.micro_batch_size, flops, plan.peak_flops, copies)


def _jaxlm(config: Config, folder: Path, machine: Machine) -> Work:
    from jaxlm.convert.loading import place_weights
    from jaxlm.convert.references import open_model
    from jaxlm.launch.devices import plan_devices
    from jaxlm.parallel.devices import peak_memory
    from jaxlm.runs.progress import Progress

    plan = plan_devices(config, Progress(micro_batch_size=machine.micro_batch_size))
    plan, step = make_step(config, plan, lambda shapes: place_weights(open_model(folder).read(), shapes))
    return Work(step, lambda: peak_memory(plan.mesh.devices.flat[0]))


def make_step(
    config: Config,
    plan: "DevicePlan",
    make_weights: Callable[["Weights"], "Weights"],
    batch: Batch | None = None,
    objective: "LossFunction | None" = None,
) -> tuple["DevicePlan", Callable[[], float]]:
    """Returns the plan, and a function that takes one step and returns its loss.

    If the step does not fit in memory, the plan is changed as it would be in a run.
    """
    from jaxlm.parallel.devices import enable_compilation_cache
    from jaxlm.training.out_of_memory import compile_to_fit
    from jaxlm.training.step import TrainStep
    from jaxlm.training.trainer import compile_step

    enable_compilation_cache()
    if batch is None:
        batch = random_batch(config)
    batch = batch.with_seeds(0, 0)
    train_step = TrainStep(config, plan, objective)
    train_step, compiled = compile_to_fit(train_step, lambda attempt: compile_step(attempt.lower()))
    state = train_step.make_state(make_weights(train_step.shapes.weights))

    def step() -> float:
        nonlocal state
        state, metrics = compiled(state, batch, np.float32(LR))
        return float(metrics["train/loss"])

    return train_step.plan, step


def transformers_work(config: Config, folder: Path, machine: Machine, options: str) -> Work:
    from benchmarks.peer import Peer

    peer = Peer(config, folder, machine, options)
    batch = random_batch(config)
    return Work(lambda: peer.step(batch, LR), peer.peak_bytes)
