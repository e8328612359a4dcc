"""One training step of jaxlm against one of transformers, from the same weights and on the same batch."""

import dataclasses
import functools
import importlib.util
import os
import resource
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rich.console
import rich.table

from benchmarks.processes import Contender, Lap, Work, in_fresh_process, race, steady
from jaxlm.config import Config, load_config, updated
from jaxlm.data.batch import Batch, pack
from jaxlm.errors import UserError

_PEER_OPTIONS = ("eager", "compile", "hugepages", "grouped_mm")
_LR = 1e-4


@dataclass(frozen=True)
class Machine:
    device: str
    on_cpu: bool
    dtype: str
    micro_batch_size: int
    flops_per_token: int
    peak_flops: float
    copies_that_fit: int


def compare(
    config: str = "smollm2_135m",
    batch_size: int = 2,
    seq_len: int = 512,
    turns: int = 4,
    peers: tuple[str, ...] | None = None,
) -> None:
    """Times jaxlm's training step and transformers', with fused AdamW and clipping, on one device.

    Args:
        config: A preset or a config file.
        batch_size: Rows in a step.
        seq_len: Tokens in a row.
        turns: Of each contender. A turn is one step that is not timed and two that are.
        peers: Ways to run transformers, each of options joined by +. eager or compile. hugepages: the allocator
            setting of `jaxlm train`. grouped_mm: that path for experts, in place of the loop. None: the usual ones.
    """
    if peers != () and importlib.util.find_spec("torch") is None:
        raise UserError("The peers need PyTorch. Install it with: pip install '.[torch]'")
    changes = {"train.batch_size": batch_size, "data.seq_len": seq_len, "parallel.device_count": 1}
    settings = updated(load_config(config), changes)
    settings.check()
    if peers is None:
        peers = ("eager", "eager+grouped_mm" if settings.model.expert_layers else "compile", "eager+hugepages")
    if unknown := {option for peer in peers for option in peer.split("+")} - set(_PEER_OPTIONS):
        raise UserError(f"{unknown.pop()} is not among the peers' options: {', '.join(_PEER_OPTIONS)}.")
    with tempfile.TemporaryDirectory() as folder:
        machine = in_fresh_process(_prepare, settings, Path(folder))
        shared = (settings, Path(folder), machine)
        contenders = {"jaxlm": Contender(functools.partial(_jaxlm, *shared), huge_pages=True)}
        for peer in peers:
            build = functools.partial(_transformers, *shared, peer)
            contenders[f"transformers, {peer}"] = Contender(build, huge_pages="hugepages" in peer)
        timings = race(contenders, turns, together=machine.on_cpu and machine.copies_that_fit >= len(contenders))
    _report(settings, machine, timings)


def _report(config: Config, machine: Machine, timings: dict[str, list[Lap]]) -> None:
    tokens = config.train.batch_size * config.data.seq_len
    speeds = {name: [tokens / lap.seconds for lap in steady(laps)] for name, laps in timings.items()}
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    table = rich.table.Table(
        *("", "tokens/s", "range", "MFU", "peak GB", "compile s", "loss 1, 2", "jaxlm / this"),
        title=f"{config.name}, {config.train.batch_size} x {config.data.seq_len}, {machine.dtype}, {machine.device}",
        caption=f"MFU: {machine.flops_per_token / 1e9:.3g} GFLOP a token (6N + 12LdT) against "
        f"{machine.peak_flops / 1e12:.3g} TFLOP/s. Compile: the first step less a typical one, with cold caches.",
    )
    for name, laps in timings.items():
        table.add_row(
            name,
            f"{medians[name]:,.0f}",
            f"{min(speeds[name]):,.0f}-{max(speeds[name]):,.0f}",
            f"{medians[name] * machine.flops_per_token / machine.peak_flops:.0%}",
            f"{laps[-1].peak_bytes / 1e9:.2f}",
            f"{max(laps[0].seconds - tokens / medians[name], 0):.0f}",
            ", ".join(f"{lap.result:.4f}" for lap in laps[:2]),
            f"{medians['jaxlm'] / medians[name]:.2f}",
        )
    rich.console.Console(width=125).print(table)


def _batch(config: Config) -> Batch:
    shape = (config.train.batch_size, config.data.seq_len + 1)
    return pack(list(np.random.default_rng(0).integers(config.model.vocab_size, size=shape)), shape[1] - 1, 0, False)


def _prepare(config: Config, folder: Path) -> Machine:
    """Writes the fresh model that all contenders load."""
    import bridge
    from jaxlm.checkpoints.progress import Progress
    from jaxlm.files import json_bytes
    from jaxlm.models.weights import fresh_weights, weights_of
    from jaxlm.parallel.devices import free_memory
    from jaxlm.training.plan import make_plan, step_bytes

    plan, plain = make_plan(config, Progress()), dataclasses.asdict(config.model)
    weights = fresh_weights(weights_of(plan.model), config.model.initializer_range, seed=0)
    bridge.write_safetensors(bridge.tensors_to_hf({name: np.asarray(x) for name, x in weights.items()}, plain), folder)
    (folder / "config.json").write_bytes(json_bytes(bridge.config_to_hf(plain, "float32")))
    device, dtype = plan.mesh.devices.flat[0], plan.model.execution.dtype
    on_cpu = device.platform == "cpu"
    copies = free_memory([device]) // step_bytes(plan.model, plan.micro_batch_size, config.data.seq_len, 1, True)
    return Machine(
        device.device_kind, on_cpu, dtype, plan.micro_batch_size, plan.flops_per_token, plan.peak_flops, copies
    )


def _jaxlm(config: Config, folder: Path, machine: Machine) -> Work:
    from jaxlm.checkpoints.loading import place_weights
    from jaxlm.checkpoints.progress import Progress
    from jaxlm.checkpoints.references import open_model
    from jaxlm.parallel.devices import peak_memory
    from jaxlm.training.plan import make_plan
    from jaxlm.training.step import initial_state, make_step, state_shapes

    plan = make_plan(config, Progress(micro_batch_size=machine.micro_batch_size))
    shapes, batch = state_shapes(plan.model, plan.mesh), _batch(config)
    state = initial_state(shapes, place_weights(open_model(folder).read(), shapes.weights))
    train_step = make_step(plan.model, config.optimizer, config.router, plan.mesh, plan.micro_batch_size)

    def step() -> float:
        nonlocal state
        state, metrics = train_step(state, batch, np.float32(_LR))
        return float(metrics["train/loss"])

    return Work(step, lambda: peak_memory(plan.mesh.devices.flat[0]))


def _transformers(config: Config, folder: Path, machine: Machine, options: str) -> Work:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
    import torch
    import transformers

    if not machine.on_cpu and not torch.cuda.is_available():
        raise UserError("jaxlm runs on a GPU that this PyTorch cannot use. Install a CUDA build of torch.")
    transformers.logging.disable_progress_bar()
    device, adam = "cpu" if machine.on_cpu else "cuda", config.optimizer
    experts = "grouped_mm" if "grouped_mm" in options else "eager"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_cache=False, experts_implementation=experts)
    model.to(device).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": adam.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, _LR, (adam.beta1, adam.beta2), adam.eps, fused=True)
    batch = _batch(config)
    tokens, targets = (torch.tensor(x, device=device).long().split(machine.micro_batch_size) for x in batch[:2])

    def loss_of(ids: Any, labels: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=machine.dtype == "bfloat16"):
            return torch.nn.functional.cross_entropy(model(ids).logits.flatten(0, 1), labels.flatten()) / len(tokens)

    forward = torch.compile(loss_of) if "compile" in options else loss_of

    def step() -> float:
        total = torch.zeros((), device=device)
        for ids, labels in zip(tokens, targets, strict=True):
            loss = forward(ids, labels)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), adam.clip_norm or float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    def peak_bytes() -> int:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return resident if machine.on_cpu else torch.cuda.max_memory_allocated()

    return Work(step, peak_bytes)
