"""Compiles the training step for a GPU on a machine that has none. `make compile-gpu` gives it its environment."""

import collections
import sys
from pathlib import Path
from typing import Annotated, Any

import jax
import tyro
from gpu_targets.cards import find_card
from gpu_targets.compiling import compile_decoding, compile_step, plan_step, resolve_config, set_up_process
from gpu_targets.programs import count_operations

from jaxlm.cli.flags import assignments
from jaxlm.console import listing
from jaxlm.errors import UserError
from jaxlm.launch.summary import plan_rows
from jaxlm.parallel.devices import compiled_bytes


def main(
    target: str,
    config: str,
    devices: int = 1,
    fsdp: int | None = None,
    dump: Path | None = None,
    settings: Annotated[tuple[str, ...], tyro.conf.arg(name="set", metavar="FIELD=VALUE ...")] = (),
) -> None:
    """Prints the plan that jaxlm would make, and the compiled step's peak memory, kernels and collectives.

    Nothing runs, so a fused kernel is used if it compiles. The status is 2 if the step does not compile or fit. For
    GRPO, the prefill and the decoding step are compiled too.

    Args:
        target: The card: t4, a100, l4, 3090, 4090, 5090, h100 or b200.
        config: A preset or a config file.
        devices: The number of cards, which are all in one host.
        fsdp: How many cards share one copy of the weights. The default is the config's.
        dump: A folder for XLA's dump of the step. An earlier step's dump in it is replaced.
        settings: Further settings, such as train.micro_batch_size=1.
    """
    card = find_card(target)
    changes: dict[str, Any] = {"parallel.device_count": devices, **assignments(settings)}
    if fsdp is not None:
        changes["parallel.fsdp"] = fsdp
    stage, step = plan_step(resolve_config(config, changes), card)
    try:
        step, program = compile_step(step, dump)
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"The step does not compile for the {card.name}: {error}") from error

    plan = step.plan
    peak = compiled_bytes(program)
    kernels, collectives = count_operations(program.as_text() or "")
    memory = f"{peak / 1e9:.1f} GB on each device, of {plan.free_bytes / 1e9:.1f}; planned {plan.step_bytes / 1e9:.1f}"
    rows = {"peak memory": memory, "kernels": _tally(kernels), "collectives": _tally(collectives)}
    if stage.data.samples_answers:
        shape, decoding_peak = compile_decoding(stage, plan, card)
        rows["decoding"] = f"{decoding_peak / 1e9:.1f} GB, for {shape.slots} answers of {shape.capacity:,} tokens"
    print(f"{listing(plan_rows(stage, plan))}\nCompiled for the {card.name}, and not run\n{listing(rows)}")
    if peak > plan.free_bytes:
        raise UserError(f"The step does not fit the {card.name}. Lower data.seq_len, or add devices with --fsdp.")


def _tally(counts: collections.Counter[str]) -> str:
    if not counts:
        return "none"
    each = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
    return f"{counts.total():,} in a step: {each}"


if __name__ == "__main__":
    set_up_process()
    try:
        tyro.cli(main)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
