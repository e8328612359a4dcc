"""A step of DPO and of distillation, against TRL's."""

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
from jaxlm.data.batch import Batch
from jaxlm.errors import UserError

Kind = Literal["dpo", "distill"]

_PEERS = {"dpo": ("eager", "compile"), "distill": ("eager", "compile", "compile+loss")}


def compare(
    kinds: tuple[Kind, ...] = ("dpo", "distill"),
    config: str = "smollm2_135m",
    batch_size: int = 2,
    seq_len: int = 512,
    turns: int = 2,
    peers: tuple[str, ...] | None = None,
    precision: Literal["auto", "fp32", "bf16"] = "auto",
) -> list[Row]:
    """Times a step on one device. The reference or teacher has the model's sizes, and other weights.

    Args:
        kinds: The values of `objective.kind` to time.
        config: A preset or a config file.
        batch_size: The rows in a step, or the pairs.
        seq_len: The tokens in a row, or in both rows of a pair together. The second half of such a row is its answer.
        turns: The turns that each contender gets. A turn is one step that is not timed and two that are.
        peers: The ways to run TRL, each as options joined by +, such as compile+loss. eager compiles nothing. compile
            compiles the models, as TRL does. loss compiles the loss too, for which TRL has no setting. chunked takes
            DistillationTrainer's loss in place of GKDTrainer's. fp32 and hugepages are as for `train`. The default is
            eager and compile, and for distillation also compile+loss.
        precision: The precision of both jaxlm and TRL.
    """
    from jaxlm.objectives import OBJECTIVES

    require_torch()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
    rows = []
    for kind in kinds:
        settings = updated(load_config(config), {"data.task": OBJECTIVES[kind].tasks[0]})
        changes = {
            "objective.kind": kind,
            "data.seq_len": seq_len // settings.data.sides,
            "train": {"batch_size": batch_size, "precision": precision},
            "parallel.device_count": 1,
        }
        rows += _against(updated(settings, changes), _PEERS[kind] if peers is None else peers, turns)
    return rows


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


def _make_batch(config: Config) -> Batch:
    if config.data.task != "preference":
        return train.random_batch(config)
    batch = train.random_batch(updated(config, {"train.batch_size": 2 * config.train.batch_size}))
    half = config.data.seq_len // 2
    batch.tokens[1::2, :half] = batch.tokens[::2, :half]  # the two rows of a pair share their prompt
    batch.weights[:, :half] = 0
    batch.weights[:, -1] = 0  # TRL gets the input ids alone, which lack the last target
    return batch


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

    plan, step = train.make_step(config, plan, read, _make_batch(config), objective)
    return Work(step, lambda: peak_memory(plan.mesh.devices.flat[0]))


def _trl(config: Config, trained: Path, frozen: Path, machine: train.Machine, options: str) -> Work:
    from benchmarks.trl_peer import TrlPeer

    peer = TrlPeer(config, trained, frozen, machine, options)
    batch = _make_batch(config)
    return Work(lambda: peer.step(batch, train.LR), peer.peak_bytes)
