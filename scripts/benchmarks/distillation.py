"""A step of distillation, against TRL's."""

import functools
import os
import tempfile
from pathlib import Path
from typing import Literal

import numpy as np

from benchmarks import train
from benchmarks.processes import Contender, Work, in_fresh_process, race, require_torch
from benchmarks.table import Row
from jaxlm.config import Config, load_config, updated
from jaxlm.errors import UserError

_PEERS = ("eager", "compile", "compile+loss")


def compare(
    config: str = "smollm2_135m",
    batch_size: int = 2,
    seq_len: int = 512,
    turns: int = 2,
    peers: tuple[str, ...] = _PEERS,
    precision: Literal["auto", "fp32", "bf16"] = "auto",
) -> list[Row]:
    """Times a step on one device. The teacher has the model's sizes, and other weights.

    Args:
        config: A preset or a config file.
        batch_size: The rows in a step.
        seq_len: The tokens in a row.
        turns: The turns that each contender gets. A turn is one step that is not timed and two that are.
        peers: The ways to run TRL, each as options joined by +, such as compile+loss. eager compiles nothing. compile
            compiles the models, as TRL does. loss compiles the loss too, for which TRL has no setting. chunked takes
            DistillationTrainer's loss in place of GKDTrainer's. fp32 and hugepages are as for `train`.
        precision: The precision of both jaxlm and TRL.
    """
    require_torch()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
    changes = {
        "objective.kind": "distill",
        "data": {"task": "text", "seq_len": seq_len},
        "train": {"batch_size": batch_size, "precision": precision},
        "parallel.device_count": 1,
    }
    return _against(updated(load_config(config), changes), peers, turns)


def _against(config: Config, peers: tuple[str, ...], turns: int) -> list[Row]:
    with tempfile.TemporaryDirectory() as trained, tempfile.TemporaryDirectory() as frozen:
        in_fresh_process(train.prepare, updated(config, {"train.seed": 1}), Path(frozen))
        machine = in_fresh_process(train.prepare, config, Path(trained))
        shared = (config, Path(trained), Path(frozen), machine)
        contenders = {"jaxlm": Contender(functools.partial(_jaxlm, *shared), huge_pages=True)}
        for peer in peers:
            build = functools.partial(_trl, *shared, peer)
            contenders[f"TRL, {peer}"] = Contender(build, huge_pages="hugepages" in peer)
        timings = race(contenders, turns, together=machine.on_cpu and machine.copies_that_fit > len(contenders))
    losses = {name: laps[0].result for name, laps in timings.items()}
    if not np.allclose(list(losses.values()), losses["jaxlm"], rtol=0.03):
        raise UserError(f"The contenders do not do the same work. Their first losses are {losses}.")
    speeds = {name: train.tokens_per_second(config, laps) for name, laps in timings.items()}
    memory = {name: [laps[-1].peak_bytes / 1e9] for name, laps in timings.items()}
    work = f"{config.objective.kind}, {config.name}, {config.step_tokens:,} tokens, {machine.dtype}"
    return [Row(work, "tokens/s", speeds, {"TRL": 1.3}), Row(f"Peak memory, {work}", "GB", memory, {"TRL": 1})]


def _jaxlm(config: Config, trained: Path, frozen: Path, machine: train.Machine) -> Work:
    from jaxlm.convert.loading import place_weights
    from jaxlm.convert.references import open_model
    from jaxlm.launch.devices import plan_devices
    from jaxlm.models.building import FROZEN_MODELS, build_model
    from jaxlm.models.weights import Weights
    from jaxlm.objectives import builtin_objective
    from jaxlm.parallel.devices import peak_memory
    from jaxlm.runs.progress import Progress

    objective = builtin_objective(config.objective)
    role = objective.frozen_models[0].name
    model = build_model(config.model)
    model.frozen_models[role] = build_model(config.model)
    plan = plan_devices(config, Progress(micro_batch_size=machine.micro_batch_size), model)

    def read(shapes: Weights) -> Weights:
        prefix = f"{FROZEN_MODELS}{role}."
        frozen_shapes = {name.removeprefix(prefix): like for name, like in shapes.items() if name.startswith(prefix)}
        trained_shapes = {name: shapes[name] for name in frozen_shapes}
        weights = place_weights(open_model(trained).read(), trained_shapes)
        frozen_weights = place_weights(open_model(frozen).read(), frozen_shapes)
        return weights | {prefix + name: weight for name, weight in frozen_weights.items()}

    plan, step = train.make_step(config, plan, read, train.random_batch(config), objective)
    return Work(step, lambda: peak_memory(plan.mesh.devices.flat[0]))


def _trl(config: Config, trained: Path, frozen: Path, machine: train.Machine, options: str) -> Work:
    from benchmarks.trl_peer import TrlPeer

    peer = TrlPeer(config, trained, frozen, machine, options)
    batch = train.random_batch(config)
    return Work(lambda: peer.step(batch, train.LR), peer.peak_bytes)
