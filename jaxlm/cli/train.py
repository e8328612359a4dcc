"""The commands that take a run's config: `jaxlm train` and `jaxlm prepare`.

Every field of the config is a flag, such as `--train.batch-size`. `parse_config_flags` returns the config that
`--config` names separately from the flags that were typed, because a resume applies only those to its stored config.
"""

import argparse
import dataclasses
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import tyro

from jaxlm.cli.flags import assignments, parse
from jaxlm.cli.short_help import format_short_help
from jaxlm.config import Config, Stage, load_config
from jaxlm.config.values import flag, flatten
from jaxlm.console import command, printable
from jaxlm.errors import UserError
from jaxlm.parallel.environment import configure_for_training

SHORT_FORMS = {"step": "from_step", "tokenizer": "data.tokenizer", "lr": "optimizer.lr", "epochs": "train.epochs"}
"""The setting that each of these flags stands for."""


@dataclass(frozen=True)
class ConfigFlags(Config):
    """The fields of `Config`, with `--config` and a few abbreviations."""

    config: Annotated[str | None, tyro.conf.arg(metavar="FILE_OR_PRESET")] = None
    """A preset's name, or a Python, YAML or JSON file. A resume does not need it."""
    stages: tyro.conf.Suppress[tuple[Stage, ...]] = ()
    step: int | Literal["best"] | None = None
    """Short for --from-step."""
    tokenizer: str | None = None
    """Short for --data.tokenizer."""
    set: Annotated[tuple[str, ...], tyro.conf.arg(metavar="FIELD=VALUE ...")] = ()
    """Short for --model.FIELD VALUE."""
    lora: bool = False
    """Short for --adapter.kind lora."""
    lr: float | None = None
    """Short for --optimizer.lr."""
    epochs: float | None = None
    """Short for --train.epochs."""


@dataclass(frozen=True)
class TrainFlags(ConfigFlags):
    """Trains a model. If the run folder already holds a run, that run is resumed."""

    fresh: bool = False
    """Move an existing run folder aside, and start again."""
    allow_changes: bool = False
    """Let a resume change the optimizer, the objective, the schedule, the batch size or the seed."""
    smoke: bool = False
    """Test the setup in a temporary folder: take one step of each stage, then validate, sample and save."""
    dry_run: bool = False
    """Without training, print the run's tokens, its passes over the data, and the memory that each device needs."""
    time_steps: int = 0
    """With --dry-run, time this many real steps to estimate how long the run takes."""


def run_train(arguments: list[str]) -> None:
    flags, config, overrides = parse_config_flags(TrainFlags, "train", arguments)
    configure_for_training()

    check_time_steps(flags)
    if flags.dry_run:
        from jaxlm.launch.dry_run import dry_run

        print(dry_run(config, overrides, flags.time_steps, fresh=flags.fresh, allow_changes=flags.allow_changes))
        return

    from jaxlm import hub
    from jaxlm.launch.train import train
    from jaxlm.parallel.devices import enable_compilation_cache
    from jaxlm.parallel.hosts import is_leader

    enable_compilation_cache()
    try:
        folder = train(
            config,
            overrides,
            fresh=flags.fresh,
            allow_changes=flags.allow_changes,
            smoke=flags.smoke,
            configure_process=False,
        )
    except hub.Unreachable as error:
        hint = f"This command works without the Hub, and takes minutes:\n  {_offline_command(flags, config)}"
        raise type(error)(f"{error}\n{hint}") from error  # the type decides the exit status
    if is_leader():
        print("The smoke run passed." if flags.smoke else f"Export it with:\n  {_export_command(folder)}")


def check_time_steps(flags: TrainFlags) -> None:
    if flags.time_steps and not (flags.dry_run and 0 < flags.time_steps <= 10_000):
        raise UserError(f"--time-steps {flags.time_steps} needs --dry-run, and a number of steps from 1 to 10,000.")


def _export_command(folder: Path) -> str:
    from jaxlm.convert.exporting import usual_arguments
    from jaxlm.runs.folder import RunFolder

    out = f"exports/{folder.resolve().name}"
    return command("export", folder, *usual_arguments(RunFolder(folder).config(), out))


def _offline_command(flags: TrainFlags, config: Config | None) -> str:
    """Returns a command for a short run of the same config on the built-in data.

    If the config also needs the Hub for its weights or its tokenizer, the command trains the preset `tiny` instead.
    """
    from jaxlm.parallel.devices import select_devices

    if config is None or config.init_from or not _is_tokenizer_available(config.data.tokenizer):
        return command("train", "--config", "tiny")
    arguments: list[object] = ["--config", flags.config, "--run-dir", f"runs/{config.name}_builtin"]
    arguments += ["--data.train", "builtin"]
    if config.data.validation:
        arguments += ["--data.validation"]  # with no value, this flag clears the list
    devices = select_devices(config.parallel)
    if devices[0].platform == "cpu":
        arguments += ["--data.seq-len", min(256, config.data.seq_len), "--train.batch-size", len(devices)]
        arguments += ["--train.steps", 20, "--validation.batches", 4]
    else:
        arguments += ["--train.steps", 100]
    return command("train", *arguments)


def _is_tokenizer_available(ref: str) -> bool:
    from jaxlm.tokenizer.loading import load_tokenizer

    if ref == "bpe":  # the run trains its own
        return True
    try:
        load_tokenizer(ref)
    except UserError:
        return False
    return True


@dataclass(frozen=True)
class PrepareFlags(ConfigFlags):
    """Tokenizes the data of a run with these settings into the cache. Training would otherwise do that as it goes."""

    shards: int = 1
    """Number of processes that share the work."""
    shard: int = 0
    """The index of this process among them, from 0."""
    show: int = 0
    """Print this many training examples as the model sees them, with the supervised tokens marked."""
    json: bool = False
    """Print the counts as JSON."""


def run_prepare(arguments: list[str]) -> None:
    flags, config, overrides = parse_config_flags(PrepareFlags, "prepare", arguments)

    from jaxlm.data.preview import LEGEND
    from jaxlm.launch.prepare import prepare

    counts, examples = prepare(config, overrides, flags.shard, flags.shards, flags.show)
    if flags.json:
        report: dict[str, object] = dict(counts)
        if examples:
            report["examples"] = examples
        print(json.dumps(report))
        return
    if examples:
        print(f"{LEGEND}\n")
    for number, example in enumerate(examples, start=1):
        print(printable(f"Example {number}: {example}\n"))
    for name, totals in counts.items():
        summary = ", ".join(f"{count:,} {unit}" for unit, count in totals.items())
        print(printable(f"{name}: {summary}"))


# Parsing the config's flags

Flags = TypeVar("Flags", bound=ConfigFlags)


def parse_config_flags(
    flags_class: type[Flags], command_name: str, arguments: list[str]
) -> tuple[Flags, Config | None, dict[str, Any]]:
    """Returns the parsed flags, the config that `--config` names, and the typed settings by dotted name."""
    # --config is read first, so that --help shows that config's values as the defaults.
    config_parser = argparse.ArgumentParser(prog=f"jaxlm {command_name}", add_help=False, allow_abbrev=False)
    config_parser.add_argument("--config")
    config_name = config_parser.parse_known_args(arguments)[0].config
    config = load_config(config_name) if config_name else None
    base = config or Config()

    if "--help-all" in arguments:
        arguments = ["--help"]  # tyro's help lists every flag
    elif "--help" in arguments or "-h" in arguments:
        print(format_short_help(command_name, flags_class, base), end="")
        sys.exit(0)

    flags_class = _with_boolean_values_in_sections(flags_class)
    defaults = flags_class(**{field.name: getattr(base, field.name) for field in dataclasses.fields(Config)})
    flags = parse(flags_class, command_name, _spell_out_booleans(arguments), default=defaults)
    return flags, config, _typed_settings(flags, arguments)


def _typed_settings(flags: ConfigFlags, arguments: list[str]) -> dict[str, Any]:
    """Returns the settings whose flags appear in `arguments`, even if they were given their default values."""
    typed = {_setting_name(argument) for argument in arguments}
    values = flatten(flags)
    overrides = {name: values[name] for name in flatten(Config()) if name in typed}

    short_forms: dict[str, Any] = {}
    for field, value in assignments(flags.set).items():
        short_forms[f"model.{field.removeprefix('model.')}"] = value
    for short_name, name in SHORT_FORMS.items():
        if values[short_name] not in (None, ""):
            short_forms[name] = values[short_name]
    if flags.lora:
        short_forms["adapter.kind"] = "lora"
    for name, value in short_forms.items():
        if name in overrides and str(overrides[name]) != str(value):
            raise UserError(f"{flag(name)} is {overrides[name]}, but its short form says {value}. Give one of them.")
    return overrides | short_forms


def _setting_name(argument: str) -> str | None:
    """Returns `train.batch_size` for `--train.batch-size=8`, and None for an argument that is not a flag."""
    if not argument.startswith("--"):
        return None
    return argument.removeprefix("--").partition("=")[0].replace("-", "_")


def _with_boolean_values_in_sections(flags_class: type[Flags]) -> type[Flags]:
    """Returns a subclass in which a section's boolean takes True or False, so that a flag can also turn it off."""
    sections = [field for field in dataclasses.fields(Config) if dataclasses.is_dataclass(field.type)]
    fields = [(field.name, Annotated[field.type, tyro.conf.FlagConversionOff], None) for field in sections]
    return dataclasses.make_dataclass(
        flags_class.__name__, fields, bases=(flags_class,), frozen=True, namespace={"__doc__": flags_class.__doc__}
    )


def _spell_out_booleans(arguments: list[str]) -> list[str]:
    """Rewrites the booleans of sections as tyro needs them.

    `--model.mlp-bias` becomes `--model.mlp-bias=True`, and `--model.mlp-bias false` becomes `--model.mlp-bias=False`.
    """
    booleans = {name for name, value in flatten(Config()).items() if "." in name and isinstance(value, bool)}
    remaining = list(arguments)
    rewritten = []
    while remaining:
        argument = remaining.pop(0)
        if _setting_name(argument) in booleans:
            flag, _, value = argument.partition("=")
            if not value:
                has_separate_value = remaining and not remaining[0].startswith("--")
                value = remaining.pop(0) if has_separate_value else "True"
            argument = f"{flag}={value.capitalize()}"
        rewritten.append(argument)
    return rewritten
