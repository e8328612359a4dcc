"""The public interface, one promise a line. After adding to it, run `python -m tests.promises.interface`."""

import contextlib
import dataclasses
import functools
import inspect
import io
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import bridge
import jaxlm
import jaxlm.config
from jaxlm.cli import COMMANDS, main
from jaxlm.config.loading import presets
from jaxlm.config.sampling import Sampling
from jaxlm.kernels import attention, grouped_matmul
from jaxlm.models.base import LanguageModel
from jaxlm.tokenizer.base import Tokenizer

FILE = Path(__file__).with_name("interface.txt")


@functools.cache
def flags():
    found = {}
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
            main([command, "--help"])
        found[command] = sorted(set(re.findall(r"(?m)^\W (?:-h, )?(--[\w.-]+)", output.getvalue())))
    return found


def promises():
    public = {f"{x.__name__}.{name}": getattr(x, name) for x in (jaxlm, jaxlm.config, bridge) for name in x.__all__}
    public |= {"model": LanguageModel.__call__, "sampling": Sampling}
    public |= {"tokenizer.encode": Tokenizer.encode, "tokenizer.decode": Tokenizer.decode}
    lines = [f"jaxlm {command} {flag}" for command, own in flags().items() for flag in own]
    lines += [f"preset {name}" for name in presets()]
    for field, kernels in (("attention", attention.KERNELS), ("experts", grouped_matmul.KERNELS)):
        lines += [f"jaxlm.config.KernelConfig {field} may be {name}" for name in ("auto", *kernels)]
    for name, value in public.items():
        lines.append(name)
        if not (isinstance(value, type) and issubclass(value, Exception)):
            lines += [f"{name} {line}" for line in _parameters(value)]
    return sorted(lines)


def _parameters(function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name.startswith("_"):
            continue
        where = f"#{place} " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield where + str(parameter.replace(annotation=parameter.empty))
        if dataclasses.is_dataclass(function) and get_origin(parameter.annotation) is Literal:
            yield from (f"{parameter.name} may be {choice}" for choice in get_args(parameter.annotation))


if __name__ == "__main__":  # it only adds: a released line never goes
    FILE.write_text("\n".join(sorted({*FILE.read_text().splitlines(), *promises()})) + "\n")
