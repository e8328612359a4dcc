"""Parses a command line into a dataclass with tyro, and defines the flags of every command that opens a model.

The docstring under each field is that flag's text in `--help`.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import tyro

from jaxlm.config.values import expand_exponent
from jaxlm.errors import UserError
from jaxlm.parallel.environment import allocate_on_demand

if TYPE_CHECKING:
    from jaxlm.convert.stored import StoredModel

Flags = TypeVar("Flags")

# Lets every integer flag take a number such as 1e4.
_INT_WITH_EXPONENT = tyro.constructors.PrimitiveConstructorSpec[int](
    nargs=1,
    metavar="INT",
    instance_from_str=lambda words: int(expand_exponent(words[0])),
    is_instance=lambda value: isinstance(value, int),
    str_from_instance=lambda value: [str(value)],
)


def parse(flags_class: type[Flags], command: str, arguments: list[str], **tyro_options: Any) -> Flags:
    """Parses the arguments of `jaxlm COMMAND`. It exits the process after `--help`, or if a flag is wrong."""
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda field: _INT_WITH_EXPONENT if field.type is int else None)
    return tyro.cli(
        flags_class,
        prog=f"jaxlm {command}",
        args=arguments,
        config=(tyro.conf.FlagCreatePairsOff,),  # no --no-json beside --json
        registry=registry,
        **tyro_options,
    )


def assignments(pairs: tuple[str, ...]) -> dict[str, str]:
    """Turns the values of `--set`, such as `rope_theta=100000`, into a dict."""
    values = {}
    for pair in pairs:
        if "=" not in pair:
            raise UserError(f"--set takes FIELD=VALUE, such as rope_theta=100000, not {pair!r}.")
        field, value = pair.split("=", 1)
        values[field] = value
    return values


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """The flags that name a model."""

    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A run folder, its mirror's URL, a wandb:// artifact, a Hugging Face folder, a Hub id or a PyTorch file."""
    step: int | Literal["best"] | None = None
    """The checkpoint to use if MODEL is a run. The default is the latest."""
    tokenizer: str | None = None
    """A tokenizer to use instead of the model's own. The embedding's rows are rearranged to match it."""
    set: Annotated[tuple[str, ...], tyro.conf.arg(metavar="FIELD=VALUE ...")] = ()
    """Supply or change fields of the model's config, as in rope_theta=100000."""
    adapter: Annotated[str | None, tyro.conf.arg(metavar="REF")] = None
    """A LoRA or soft prompt to apply: a run (at its latest step), a PEFT folder or Hub id, or a soft_prompt.pt."""

    def open(self) -> "StoredModel":
        """Opens the model's config and tokenizer. Its weights are read later."""
        allocate_on_demand()

        from jaxlm.convert.references import open_model

        return open_model(self.model, self.step, self.tokenizer, assignments(self.set), self.adapter)
