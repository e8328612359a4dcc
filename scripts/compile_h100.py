"""Compiles the training step for H100s on a machine that has none. `make compile-h100` gives it its environment."""

import collections
import functools
import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import tyro

os.environ["JAX_PLATFORMS"] = "cpu"  # the CUDA plugin only compiles

import jax
from h100_target import MEMORY_BYTES, count_operations, describe_h100s

from jaxlm.cli.flags import assignments
from jaxlm.cli.gpu_memory import TRAINING_FRACTION
from jaxlm.config import ModelConfig, load_config, updated
from jaxlm.console import listing, show_logs
from jaxlm.errors import UserError
from jaxlm.hub import Unreachable
from jaxlm.kernels import attention
from jaxlm.launch.plan import devices as device_plan
from jaxlm.launch.plan import kernels as kernel_plan
from jaxlm.launch.plan.stages import assemble_model
from jaxlm.launch.plan.summary import plan_rows
from jaxlm.launch.settings.resolve import resolve
from jaxlm.launch.start.request import make_request
from jaxlm.parallel.memory import compiled_bytes
from jaxlm.runs.progress import Progress
from jaxlm.training.step import TrainStep


def main(
    config: str,
    devices: int = 1,
    fsdp: int | None = None,
    dump: Path | None = None,
    settings: Annotated[tuple[str, ...], tyro.conf.arg(name="set", metavar="FIELD=VALUE ...")] = (),
) -> None:
    """Prints the plan that jaxlm would make, and the compiled step's peak memory, kernels and collectives.

    Nothing runs, so cuDNN's attention is taken to pass its self-check.

    Args:
        config: A preset or a config file.
        devices: H100s, in one host.
        fsdp: Of those, how many share a copy of the weights. None: as in the config.
        dump: A folder for XLA's dump of the step. An earlier step's dump in it is replaced.
        settings: Further settings, such as train.micro_batch_size=1.
    """
    changes: dict[str, Any] = {"parallel.device_count": devices, **assignments(settings)}
    wanted = updated(load_config(config), changes | ({} if fsdp is None else {"parallel.fsdp": fsdp}))
    with tempfile.TemporaryDirectory() as scratch:  # nothing is written; this is only where no run is
        changes["run_dir"] = scratch
        try:
            resolved = resolve(make_request(wanted, changes))
        except Unreachable:
            if wanted.model == ModelConfig():
                raise
            print(f"{wanted.init_from[0]} is out of reach, so the model is the config's own.", file=sys.stderr)
            resolved = resolve(make_request(wanted, changes | {"from_scratch": False, "init_from": ()}))
    stage = resolved.config.in_stage(0)
    model = assemble_model(resolved, stage)
    with (
        mock.patch.object(device_plan, "select_devices", return_value=describe_h100s(devices)),
        mock.patch.object(kernel_plan, "self_check", _trace_only),
    ):
        plan = device_plan.plan_devices(stage, Progress(), model, room=int(TRAINING_FRACTION * MEMORY_BYTES))
    print(listing(plan_rows(stage, plan)), flush=True)

    step = TrainStep(stage, plan).lower().compile(_dump_options(dump))
    kernels, collectives = count_operations(step.as_text() or "")
    rows = {
        "peak memory": f"{compiled_bytes(step) / 1e9:.1f} GB on each device; planned {plan.step_bytes / 1e9:.1f} GB",
        "kernels": _tally(kernels),
        "collectives": _tally(collectives),
    }
    print(f"Compiled for an H100, and not run\n{listing(rows)}")


def _trace_only(name: str, dtype: Any, model: ModelConfig, time: int, masked: bool, *_: Any) -> str | None:
    """What can be known of the self-check with no GPU: whether JAX takes heads of this shape."""
    heads = [(model.num_attention_heads, model.head_size), (model.kv_heads, model.head_size)]
    qkv = [jax.ShapeDtypeStruct((1, time, *shape), dtype) for shape in (*heads, (model.kv_heads, model.value_size))]
    segment_ids = jax.ShapeDtypeStruct((1, time), "int32") if masked else None
    try:
        jax.eval_shape(functools.partial(attention.KERNELS[name], scale=1.0), *qkv, segment_ids)
    except NotImplementedError as error:
        return f"JAX refuses it ({error})"
    return None


def _dump_options(folder: Path | None) -> dict[str, Any]:
    if folder is None:
        return {}
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in folder.glob("module_*.jit_train_step.*"):
        earlier.unlink()
    return {"xla_dump_to": str(folder.resolve()), "xla_dump_hlo_as_text": True}


def _tally(counts: collections.Counter[str]) -> str:
    each = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
    return f"{counts.total():,} in a step: {each}" if counts else "none"


if __name__ == "__main__":
    show_logs()
    kernel_plan.log.setLevel(logging.WARNING)  # it would say that a check has passed
    jax.config.update("jax_enable_compilation_cache", False)  # a cached program is not dumped
    try:
        tyro.cli(main)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
