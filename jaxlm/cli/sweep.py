"""`jaxlm sweep`: the flags of `jaxlm train`, and `--vary` for the settings that take several values."""

import itertools
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated

import tyro

from jaxlm.cli.reports import print_comparison
from jaxlm.cli.train import SHORT_FORMS, TrainFlags, check_time_steps, parse_config_flags
from jaxlm.config.run import DEFAULT_CONFIG
from jaxlm.config.values import flatten
from jaxlm.console import printable
from jaxlm.errors import UserError
from jaxlm.parallel.environment import configure_for_training

_RepeatedAxes = Annotated[list[list[str]], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="FIELD=A,B ...")]
_ADAPTER_KIND_OF_LORA = {"true": "lora", "false": "none"}


@dataclass(frozen=True)
class SweepFlags(TrainFlags):
    """Trains a run for each combination of the values in --vary, and compares the runs. A second call resumes them."""

    vary: _RepeatedAxes = field(default_factory=list)
    """Settings and their values, as in lr=1e-3,3e-3 train.seed=0,1. The runs' folders lie in --run-dir."""
    json: bool = False
    """Print the comparison as JSON."""


def run_sweep(arguments: list[str]) -> None:
    flags, config, overrides = parse_config_flags(SweepFlags, "sweep", arguments)
    grid = parse_grid(itertools.chain.from_iterable(flags.vary))
    check_time_steps(flags)
    if flags.json and (flags.dry_run or flags.smoke):
        raise UserError("--json prints the comparison, which --dry-run and --smoke do not make. Leave it out.")
    configure_for_training()

    from jaxlm.launch.dry_run import dry_run
    from jaxlm.launch.sweep import Sweep, require_success
    from jaxlm.parallel.devices import enable_compilation_cache
    from jaxlm.parallel.hosts import is_leader

    sweep = Sweep(config, overrides, grid, fresh=flags.fresh, allow_changes=flags.allow_changes, smoke=flags.smoke)
    if flags.dry_run:
        for trial in sweep.trials:
            with trial.naming_errors():
                report = dry_run(
                    config, trial.overrides, flags.time_steps, fresh=flags.fresh, allow_changes=flags.allow_changes
                )
            print(f"{printable(str(trial.folder))}\n{report}\n")
        return

    enable_compilation_cache()
    sweep.check()
    failures = sweep.train()
    if is_leader() and not flags.smoke:
        results = sweep.read_results(failures)
        if results:
            print_comparison(results, as_json=flags.json)
    require_success(sweep.trials, failures)
    if is_leader() and flags.smoke:
        print("The smoke runs passed.")


def parse_grid(axes: Iterable[str]) -> dict[str, list[object]]:
    """Turns `lr=1e-3,3e-3` into `{"optimizer.lr": ["1e-3", "3e-3"]}`. The config converts and checks the values."""
    grid: dict[str, list[object]] = {}
    for axis in axes:
        typed_name, _, typed_values = axis.partition("=")
        values = [value.strip() for value in typed_values.split(",")]
        if not typed_name or "" in values:
            raise UserError(f"--vary takes FIELD=A,B with no spaces, such as lr=1e-3,3e-3, not {axis!r}.")
        name = typed_name.replace("-", "_")
        if name == "lora":
            name = "adapter.kind"
            values = [_ADAPTER_KIND_OF_LORA.get(value.lower(), value) for value in values]
        name = SHORT_FORMS.get(name, name)
        if name in grid:
            raise UserError(f"--vary names {name} twice. Give all of its values at once, with commas between them.")
        grid[name] = [_parse_value(name, value) for value in values]
    if not grid:
        raise UserError("There is nothing to vary. Add a setting and its values, such as --vary lr=1e-3,3e-3.")
    return grid


def _parse_value(name: str, value: str) -> object:
    """Splits the value of a setting that is a list, such as `q_proj v_proj`, as a shell would after its flag."""
    is_list = isinstance(flatten(DEFAULT_CONFIG).get(name), tuple)
    if not is_list:
        return value
    try:
        return shlex.split(value)
    except ValueError as error:
        raise UserError(f"--vary {name} cannot be {value!r}: {error}. Put a backslash before the quote.") from error
