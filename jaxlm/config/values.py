"""Configs to and from plain values, with every name, type and range checked.

Number types that carry their allowed range.
"""

import dataclasses
import difflib
import functools
import json
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, TypeVar, get_args, get_origin

from annotated_types import Ge, Gt, Le, Lt, Predicate

from jaxlm.errors import UserError
from jaxlm.urls import hide_secrets


def read_count(value: Any) -> Any:
    """A whole number that is written as rates are, such as 1e4 or 2.6e9. Anything else comes back as it is."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,2}", value):
        numerator, denominator = Decimal(value).as_integer_ratio()
        return numerator if denominator == 1 else value
    return value


class _WithExponent:
    """Has pydantic use `read_count`, without importing pydantic before it is needed."""

    def __get_pydantic_core_schema__(self, kind: object, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(read_count, handler(kind))


_EXPONENT = _WithExponent()

Count = Annotated[int, Ge(1), Le(10**15), _EXPONENT]
Natural = Annotated[int, Ge(0), Le(10**15), _EXPONENT]
Seed = Annotated[int, Ge(0), Lt(2**32), _EXPONENT]
# These lie well above any released model, and low enough that a slip of the finger is refused before it is built.
Depth = Annotated[int, Ge(1), Le(2**9), _EXPONENT]
Parts = Annotated[int, Ge(1), Le(2**12), _EXPONENT]
"""Of heads or experts."""
Width = Annotated[int, Ge(1), Le(2**18), _EXPONENT]
Rows = Annotated[int, Ge(1), Le(2**22), _EXPONENT]
"""Of a batch or a vocabulary."""
Length = Annotated[int, Ge(1), Le(2**25), _EXPONENT]
"""In tokens."""
Flag = Annotated[int, Ge(0), Le(1)]
Positive = Annotated[float, Gt(0)]
Minutes = Annotated[float, Gt(0), Le(10**7)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Ge(0), Le(1)]
Decay = Annotated[float, Ge(0), Lt(1)]
Mass = Annotated[float, Gt(0), Le(1)]
Split = Annotated[float, Gt(0), Lt(1)]


def whole_or_below_one(value: float) -> bool:
    return value < 1 or value == int(value)


Span = Annotated[float, Ge(0), Predicate(whole_or_below_one)]
"""A number of steps or, below 1, a fraction of them."""


Section = TypeVar("Section")

_MAY_BE_URLS = (
    "run_dir", "init_from", "branch_from", "data.train", "data.validation", "data.tokenizer", "data.chat_template",
    "checkpoint.mirror", "objective.reference", "objective.teacher", "adapter.init_models", "adapter.init_prompt",
)  # fmt: skip


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """Every field by its dotted name, such as `train.steps`."""
    flat: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            flat |= flatten(value, f"{prefix}{field.name}.")
        else:
            flat[prefix + field.name] = value
    return flat


def flatten_changes(changes: Mapping[str, object]) -> dict[str, Any]:
    """The same changes, with those that are nested under a section spelled by dotted name."""
    flat: dict[str, Any] = {}
    for key, value in changes.items():
        flat |= (
            {f"{key}.{name}": inner for name, inner in value.items()} if isinstance(value, Mapping) else {key: value}
        )
    return flat


def without_secrets(name: str, value: Any) -> Any:
    """A setting's value, with each URL in its clean form."""
    if name not in _MAY_BE_URLS:
        return value
    if isinstance(value, list | tuple):
        return type(value)(without_secrets(name, inner) for inner in value)
    return hide_secrets(value) if isinstance(value, str) else value


def updated(config: Section, changes: Mapping[str, Any], prefix: str = "") -> Section:
    """A checked copy of a config or a section, with `changes` applied by dotted name or as nested mappings."""
    kinds = {field.name: field.type for field in dataclasses.fields(config)}  # type: ignore[arg-type]
    values = {name: getattr(config, name) for name in kinds}
    nested: dict[str, dict[str, Any]] = {name: {} for name, kind in kinds.items() if dataclasses.is_dataclass(kind)}
    for key, value in flatten_changes(changes).items():
        name, _, rest = key.partition(".")
        if name in nested and rest:
            nested[name][rest] = value
        elif key in kinds:
            values[key] = value
        else:
            similar = difflib.get_close_matches(prefix + key, flatten(config, prefix), n=1)
            listing = f"There are {', '.join(kinds)}." if len(kinds) < 10 else "`jaxlm train --help` lists them."
            hint = f"Did you mean {similar[0]}?" if similar else listing
            raise UserError(f"There is no setting {prefix}{key}. {hint}")
    for name, kind in kinds.items():
        if name not in nested:
            values[name] = _convert(prefix + name, without_secrets(prefix + name, values[name]), kind)
        elif isinstance(values[name], kind):  # type: ignore[arg-type]
            values[name] = updated(values[name], nested[name], f"{prefix}{name}.")
        else:
            raise UserError(f"{prefix}{name} must be a {kind.__name__}, not {values[name]!r:.200}.")  # type: ignore[union-attr]
    return type(config)(**values)


def differences(old: object, new: object) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each field that differs."""
    before, after = flatten(old), flatten(new)
    return {name: (before[name], value) for name, value in after.items() if before[name] != value}


def plain(value: object) -> Any:
    """The same value as JSON holds it: lists for tuples, and dicts for dataclasses."""
    return json.loads(json.dumps(value, default=dataclasses.asdict))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _convert(name: str, value: Any, kind: Any) -> Any:
    import pydantic  # late, to keep --help quick

    if get_origin(kind) is tuple and not isinstance(value, list | tuple):
        value = () if value is None else (value,)
    value = tuple(map(_path_as_text, value)) if get_origin(kind) is tuple else _path_as_text(value)
    if isinstance(value, str) and value.lower() in ("none", "null") and type(None) in get_args(kind):
        return None
    try:
        return _adapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        place = (fault["loc"] or (0,))[-1]
        if isinstance(place, str) and isinstance(fault["loc"][0], int):
            name, value = f"{place} in entry {fault['loc'][0] + 1} of {name}", fault["input"]
        raise UserError(f"{name} cannot be {value!r:.200}: {fault['msg'].replace('Input', 'it', 1)}.") from None


def _path_as_text(value: object) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@functools.cache
def _adapter(kind: Any) -> Any:
    import pydantic

    strictness = pydantic.ConfigDict(allow_inf_nan=False, extra="forbid", revalidate_instances="always")
    return pydantic.TypeAdapter(kind, config=strictness)


def list_changes(changes: Mapping[str, tuple[Any, Any]], names: list[str]) -> str:
    return "\n".join(
        f"  {name if name.endswith('=') else flag(name)}: {changes[name][0]} -> {changes[name][1]}" for name in names
    )
