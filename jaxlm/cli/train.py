"""`jaxlm train`"""

from dataclasses import dataclass
from pathlib import Path

from jaxlm.cli.settings import Settings, parse_settings
from jaxlm.config import Config
from jaxlm.errors import UserError
from jaxlm.parallel.environment import configure_for_training


@dataclass(frozen=True)
class Flags(Settings):
    """Trains a model. On an existing run folder, resumes it."""

    fresh: bool = False
    """Rename an existing run folder and start again."""
    allow_changes: bool = False
    """Let a resume change the optimizer, the schedule, the batch size or the seed."""
    smoke: bool = False
    """Take one step of each stage, validate, sample and save, all in a temporary folder."""
    dry_run: bool = False
    """Print the run's tokens and passes over the data, and the memory that each device needs. Nothing is trained."""
    time_steps: int = 0
    """With --dry-run: time this many real steps, to give the run's hours."""


def run(arguments: list[str]) -> None:
    flags, config, overrides = parse_settings(Flags, "train", arguments)
    configure_for_training()

    if flags.time_steps and not (flags.dry_run and 0 < flags.time_steps <= 10_000):
        raise UserError(f"--time-steps {flags.time_steps} needs --dry-run, and a number of steps from 1 to 10,000.")
    if flags.dry_run:
        from jaxlm.launch.dry_run import dry_run

        print(dry_run(config, overrides, flags.time_steps))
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
        raise type(error)(
            f"{error}\nThis works here, and takes minutes:\n  {_without_the_hub(flags, config)}"
        ) from error
    if is_leader():
        print("The smoke run passed." if flags.smoke else f"Export it with:\n  {_export_command(folder)}")


def _export_command(folder: Path) -> str:
    from jaxlm.console import command
    from jaxlm.convert.exporting import usual_arguments
    from jaxlm.runs.folder import RunFolder

    return command("export", folder, *usual_arguments(RunFolder(folder).config(), f"exports/{folder.resolve().name}"))


def _without_the_hub(flags: Flags, config: Config | None) -> str:
    """A short run of the same config on `builtin`, or of `tiny` if that needs the Hub for more than its data."""
    from jaxlm.console import command
    from jaxlm.parallel.devices import select_devices

    if config is None or config.init_from or not _tokenizer_at_hand(config.data.tokenizer):
        return command("train", "--config", "tiny")
    arguments = ["--config", flags.config, "--run-dir", f"runs/{config.name}_builtin", "--data.train", "builtin"]
    arguments += ["--data.validation"] if config.data.validation else []
    devices = select_devices(config.parallel)
    if devices[0].platform != "cpu":
        return command("train", *arguments, "--train.steps", 100)
    small = ["--data.seq-len", min(256, config.data.seq_len), "--train.batch-size", len(devices)]
    return command("train", *arguments, *small, "--train.steps", 20, "--validation.batches", 4)


def _tokenizer_at_hand(ref: str) -> bool:
    from jaxlm.tokenizer.loading import load_tokenizer

    try:
        return ref == "bpe" or bool(load_tokenizer(ref))
    except UserError:
        return False
