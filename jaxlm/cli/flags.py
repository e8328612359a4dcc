"""What the commands' flags have in common."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import tyro

from jaxlm.config.values import read_count
from jaxlm.errors import UserError
from jaxlm.parallel.environment import allocate_on_demand

if TYPE_CHECKING:
    from jaxlm.convert.stored import StoredModel

Flags = TypeVar("Flags")

_COUNT = tyro.constructors.PrimitiveConstructorSpec[int](
    nargs=1,
    metavar="INT",
    instance_from_str=lambda words: int(read_count(words[0])),
    is_instance=lambda value: isinstance(value, int),
    str_from_instance=lambda value: [str(value)],
)


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A run folder, its mirror's URL, a wandb:// artifact, a Hugging Face folder, a Hub id or a PyTorch file."""
    step: int | Literal["best"] | None = None
    """MODEL's checkpoint, if it is a run. None: the latest."""
    tokenizer: str | None = None
    """A tokenizer to use in place of the model's own. The model's rows follow their tokens."""
    set: Annotated[tuple[str, ...], tyro.conf.arg(metavar="FIELD=VALUE ...")] = ()
    """Fields of the model's config to supply or change."""
    adapter: Annotated[str | None, tyro.conf.arg(metavar="REF")] = None
    """A soft prompt or LoRA to apply: a run at its latest step, a PEFT folder or Hub id, or a soft_prompt.pt."""

    def open(self) -> "StoredModel":
        allocate_on_demand()

        from jaxlm.convert.references import open_model

        return open_model(self.model, self.step, self.tokenizer, assignments(self.set), self.adapter)


@dataclass(frozen=True, kw_only=True)
class RunningModelFlags(ModelFlags):
    device: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """The kind of device. auto: the best that JAX finds. cpu leaves a GPU to the run that is training on it."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the compute. auto: fp32 on a CPU, bf16 on an accelerator, and fp16 on a GPU without bf16."""

    def start_jax(self) -> None:
        """Comes before any other use of JAX."""
        allocate_on_demand()

        from jaxlm.parallel.devices import enable_compilation_cache, make_default

        enable_compilation_cache()
        make_default(self.device)


def parse(kind: type[Flags], name: str, arguments: list[str], **options: Any) -> Flags:
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda wanted: _COUNT if wanted.type is int else None)
    options |= {"config": (tyro.conf.FlagCreatePairsOff,), "registry": registry}
    return tyro.cli(kind, prog=f"jaxlm {name}", args=arguments, **options)


def assignments(pairs: tuple[str, ...]) -> dict[str, str]:
    if malformed := [pair for pair in pairs if "=" not in pair]:
        raise UserError(f"--set takes FIELD=VALUE, such as rope_theta=100000, and not {malformed[0]!r}.")
    return dict(pair.split("=", 1) for pair in pairs)
