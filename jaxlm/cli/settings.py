"""Every config field as a flag."""

import argparse
import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import tyro

from jaxlm.cli.flags import assignments, parse
from jaxlm.config import Config, Stage, load_config
from jaxlm.config.values import flatten


@dataclass(frozen=True)
class Settings(Config):
    config: Annotated[str | None, tyro.conf.arg(metavar="FILE_OR_PRESET")] = None
    """A preset's name, or a Python, YAML or JSON file. A resume can do without."""
    stages: tyro.conf.Suppress[tuple[Stage, ...]] = ()
    step: int | Literal["best"] | None = None
    """Short for --from-step."""
    tokenizer: str | None = None
    """Short for --data.tokenizer."""
    set: Annotated[tuple[str, ...], tyro.conf.arg(metavar="FIELD=VALUE ...")] = ()
    """Short for --model.FIELD VALUE."""


Flags = TypeVar("Flags", bound=Settings)


def parse_settings(kind: type[Flags], name: str, arguments: list[str]) -> tuple[Flags, Config | None, dict[str, Any]]:
    """The flags, the config that `--config` names, and the settings that were typed, by dotted name."""
    early = argparse.ArgumentParser(prog=f"jaxlm {name}", add_help=False, allow_abbrev=False)
    early.add_argument("--config")
    file = early.parse_known_args(arguments)[0].config
    config = load_config(file) if file else None
    kind = _with_valued_switches(kind)
    defaults = kind(**{field.name: getattr(config or Config(), field.name) for field in dataclasses.fields(Config)})
    known = flatten(Config())
    flags = parse(kind, name, _with_boolean_values(arguments, known), default=defaults)

    typed = {_setting(argument) for argument in arguments}
    overrides: dict[str, Any] = {f"model.{key.removeprefix('model.')}": x for key, x in assignments(flags.set).items()}
    overrides |= {setting: value for setting, value in flatten(flags).items() if setting in typed & known.keys()}
    if flags.step is not None:
        overrides["from_step"] = flags.step
    if flags.tokenizer:
        overrides["data.tokenizer"] = flags.tokenizer
    return flags, config, overrides


def _setting(argument: str) -> str | None:
    return argument[2:].partition("=")[0].replace("-", "_") if argument.startswith("--") else None


def _with_boolean_values(arguments: list[str], defaults: dict[str, object]) -> list[str]:
    """A section's switch takes a value, so that it can be turned off. It may be in any case, or left out for True."""
    spelled, rest = [], arguments[::-1]
    while rest:
        argument = rest.pop()
        setting = _setting(argument) or ""
        if "." in setting and isinstance(defaults.get(setting), bool):
            option, _, value = argument.partition("=")
            value = value or (rest.pop() if rest and not rest[-1].startswith("--") else "True")
            argument = f"{option}={value.capitalize()}"
        spelled.append(argument)
    return spelled


def _with_valued_switches(kind: type[Flags]) -> type[Flags]:
    sections = [field for field in dataclasses.fields(Config) if dataclasses.is_dataclass(field.type)]
    marked = [(field.name, Annotated[field.type, tyro.conf.FlagConversionOff], None) for field in sections]
    return dataclasses.make_dataclass(
        kind.__name__, marked, bases=(kind,), frozen=True, namespace={"__doc__": kind.__doc__}
    )
