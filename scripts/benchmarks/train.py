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
from benchmarks.processes import Contender, Lap, Work, in_fresh_process, race, require_torch, steady
from benchmarks.table import Row
from jaxlm.config import Config, load_config, updated
from jaxlm.data.batch import Batch, pack
from jaxlm.errors import UserError

if TYPE_CHECKING:
    from jaxlm.losses.sums import LossFunction
    from jaxlm.models.weights import Weights
    from jaxlm.training.stage import DevicePlan

_PEER_OPTIONS = ("eager", "compile", "hugepages", "grouped_mm", "fp32")
LR = 1e-4
_TIMED_STEPS = 8


@dataclass(frozen=True)
class Machine:
    on_cpu: bool
    dtype: str
    micro_batch_size: int
    flops_per_token: int
    """On a CPU, with attention's causal half, which is the work to do. On a GPU, by the convention of MFU."""
    peak_flops: float
    copies_that_fit: int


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
        batch_size: Rows in a step.
        seq_len: Tokens in a row.
        turns: Of each contender. A turn is one step that is not timed and two that are.
        peers: Ways to run transformers, each of options joined by +. eager or compile. hugepages: the allocator
            setting of `jaxlm train`. grouped_mm: that path for experts, in place of the loop. fp32: no autocast,
            although jaxlm runs in 16 bits. None: the usual ones.
        precision: Of both sides.
    """
    settings = updated(load_config(config), {"train.batch_size": batch_size, "data.seq_len": seq_len})
    usual = (
        ("eager", "eager+grouped_mm", "compile+grouped_mm") if settings.model.expert_layers else ("eager", "compile")
    )
    return against(updated(settings, {"train.precision": precision}), usual if peers is None else peers, turns)


def time_steps(config: Config) -> tuple["DevicePlan", list[float]]:
    """jaxlm alone, in this process and from fresh weights: its plan for one device, and each step's tokens/s."""
    from jaxlm.launch.devices import plan_devices
    from jaxlm.models.weights import fresh_weights
    from jaxlm.runs.progress import Progress

    config = updated(config, {"parallel.device_count": 1})
    first, std = plan_devices(config, Progress()), config.model.initializer_range
    plan, step = make_step(config, first, lambda shapes: fresh_weights(first.model, std, 0, shapes))
    seconds = timeit.repeat(step, number=1, repeat=2 + _TIMED_STEPS)[2:]
    return plan, [config.train.batch_size * config.data.seq_len / each for each in seconds]


def against(config: Config, peers: tuple[str, ...], turns: int) -> list[Row]:
    """The rows for speed and for memory."""
    if peers:
        require_torch()
    if unknown := {option for peer in peers for option in peer.split("+")} - set(_PEER_OPTIONS):
        raise UserError(f"{unknown.pop()} is not among the peers' options: {', '.join(_PEER_OPTIONS)}.")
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
        limit = {"limit": limits.matmul(machine.dtype)} if machine.on_cpu else {}
        timings = race(contenders | limit, turns, together)
    return _rows(config, machine, timings)


def _rows(config: Config, machine: Machine, timings: dict[str, list[Lap]]) -> list[Row]:
    limit = [lap.result for lap in timings.pop("limit")] if machine.on_cpu else [machine.peak_flops]
    losses = {name: [lap.result for lap in laps[:2]] for name, laps in timings.items()}
    if not np.allclose(list(losses.values()), losses["jaxlm"], rtol=0.01):
        raise UserError(f"The contenders do not do the same work. Their first losses are {losses}.")
    tokens = config.train.batch_size * config.data.seq_len
    speeds = {name: [tokens / lap.seconds for lap in steady(laps)] for name, laps in timings.items()}
    speeds["matmul limit"] = [flops / machine.flops_per_token for flops in limit]
    memory = {name: [laps[-1].peak_bytes / 1e9] for name, laps in timings.items()}
    if not machine.on_cpu:
        targets = {"transformers": 1.15, "matmul": 0.45}
    else:
        targets = {"transformers": 1.3 if config.model.expert_layers or machine.dtype == "float32" else 1.4}
    work = f"{config.name}, {config.train.batch_size} x {config.data.seq_len:,}, {machine.dtype}"
    return [
        Row(f"Training {work}", "tokens/s", speeds, targets),
        Row(f"Peak memory, {work}", "GB", memory, {"transformers": 1} if machine.on_cpu else {}),
    ]


def random_batch(config: Config) -> Batch:
    shape = (config.train.batch_size, config.data.seq_len + 1)
    masked = config.data.mask_documents
    return pack(list(np.random.default_rng(0).integers(config.model.vocab_size, size=shape)), shape[1] - 1, 0, masked)


def prepare(config: Config, folder: Path) -> Machine:
    """Writes the fresh model that all contenders load."""
    import bridge
    from jaxlm.files import json_bytes
    from jaxlm.launch.costs import training_flops_per_token
    from jaxlm.launch.devices import plan_devices
    from jaxlm.models.weights import fresh_weights
    from jaxlm.parallel.devices import free_memory
    from jaxlm.runs.progress import Progress

    plan, plain, seq_len = plan_devices(config, Progress()), dataclasses.asdict(config.model), config.data.seq_len
    std, train = config.model.initializer_range, config.train
    weights = fresh_weights(plan.model, std, train.seed, None, train.zero_init_outputs)
    bridge.write_safetensors(bridge.tensors_to_hf({name: np.asarray(x) for name, x in weights.items()}, plain), folder)
    (folder / "config.json").write_bytes(json_bytes(bridge.config_to_hf(plain, "float32")))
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
    """The plan, stepped down as a run's would be, and a function that takes one step and returns its loss."""
    from jaxlm.parallel.devices import enable_compilation_cache
    from jaxlm.training.out_of_memory import compile_to_fit
    from jaxlm.training.step import TrainStep
    from jaxlm.training.trainer import compile_step

    enable_compilation_cache()
    described, batch = TrainStep(config, plan, objective), (batch or random_batch(config)).with_seeds(0, 0)
    state = described.make_state(make_weights(described.shapes.weights))
    described, train_step = compile_to_fit(described, lambda attempt: compile_step(attempt.lower()))

    def step() -> float:
        nonlocal state
        state, metrics = train_step(state, batch, np.float32(LR))
        return float(metrics["train/loss"])

    return described.plan, step


def transformers_work(config: Config, folder: Path, machine: Machine, options: str) -> Work:
    from benchmarks.peer import Peer

    peer, batch = Peer(config, folder, machine, options), random_batch(config)
    return Work(lambda: peer.step(batch, LR), peer.peak_bytes)
