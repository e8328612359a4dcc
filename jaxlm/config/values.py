"""The number types of config fields, and the functions that flatten, compare and change a config.

`updated` is the way to change a config: it checks every name, type and range.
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

Section = TypeVar("Section")


def expand_exponent(value: Any) -> Any:
    """Turns a text such as "1e4" or "2.6e9" into an int, if it is a whole number. Any other value is returned as is."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,2}", value):
        numerator, denominator = Decimal(value).as_integer_ratio()
        if denominator == 1:
            return numerator
    return value


class _AllowExponent:
    """Acts as `pydantic.BeforeValidator(expand_exponent)`, without the import of pydantic that would slow --help."""

    def __get_pydantic_core_schema__(self, field_type: object, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(expand_exponent, handler(field_type))


def whole_or_below_one(value: float) -> bool:  # pydantic shows this name in its error
    return value < 1 or value == int(value)


_EXPONENT = _AllowExponent()

Count = Annotated[int, Ge(1), Le(10**15), _EXPONENT]
Natural = Annotated[int, Ge(0), Le(10**15), _EXPONENT]
Seed = Annotated[int, Ge(0), Lt(2**32), _EXPONENT]
ZeroOrOne = Annotated[int, Ge(0), Le(1)]

# These limits are well above any released model, and low enough to catch a typo before the model is built.
Depth = Annotated[int, Ge(1), Le(2**9), _EXPONENT]
"""A number of layers."""
Parts = Annotated[int, Ge(1), Le(2**12), _EXPONENT]
"""A number of heads or experts."""
Taps = Annotated[int, Ge(2), Le(2**6), _EXPONENT]
"""The number of tokens that a short convolution spans."""
GroupSize = Annotated[int, Ge(2), Le(2**12), _EXPONENT]
"""A number of answers that are compared with each other."""
Width = Annotated[int, Ge(1), Le(2**18), _EXPONENT]
"""A hidden dimension."""
Rows = Annotated[int, Ge(1), Le(2**22), _EXPONENT]
"""A batch size or a vocabulary size."""
Length = Annotated[int, Ge(1), Le(2**25), _EXPONENT]
"""A sequence length, in tokens."""

Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Minutes = Annotated[float, Gt(0), Le(10**7)]
Fraction = Annotated[float, Ge(0), Le(1)]
Decay = Annotated[float, Ge(0), Lt(1)]
"""A fraction below 1, such as Adam's beta or a dropout rate."""
Mass = Annotated[float, Gt(0), Le(1)]
"""A fraction above 0, such as top_p."""
Split = Annotated[float, Gt(0), Lt(1)]
"""A fraction strictly between 0 and 1."""
Span = Annotated[float, Ge(0), Predicate(whole_or_below_one)]
"""A number of steps, such as 500, or a fraction of the run, such as 0.05."""

_URL_SETTINGS = (
    "run_dir", "init_from", "branch_from", "data.train", "data.validation", "data.tokenizer", "data.chat_template",
    "checkpoint.mirror", "objective.reference", "objective.teacher", "adapter.init_models", "adapter.init_prompt",
)  # fmt: skip


def updated(config: Section, changes: Mapping[str, Any], prefix: str = "") -> Section:
    """Returns a copy of a config or a section with `changes` applied, and with every field converted and checked.

    A change is given as `{"train.steps": 10}` or as `{"train": {"steps": 10}}`. `prefix` is the section's own dotted
    name, such as "model.", for error messages.
    """
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(config)}  # type: ignore[arg-type]
    values = {name: getattr(config, name) for name in types}
    section_changes: dict[str, dict[str, Any]] = {name: {} for name in types if dataclasses.is_dataclass(types[name])}
    for key, value in flatten_changes(changes).items():
        section, _, field = key.partition(".")
        if section in section_changes and field:
            section_changes[section][field] = value
        elif key in types:
            values[key] = value
        else:
            raise _unknown_setting_error(config, prefix, key)

    for name, field_type in types.items():
        dotted_name = prefix + name
        value = values[name]
        if name not in section_changes:
            values[name] = _convert(dotted_name, without_secrets(dotted_name, value), field_type)
        elif isinstance(value, field_type):
            values[name] = updated(value, section_changes[name], f"{dotted_name}.")
        else:
            raise UserError(f"{dotted_name} must be a {field_type.__name__}, not {value!r:.200}.")
    return type(config)(**values)


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the value of every field by its dotted name, such as `train.steps`."""
    flat: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            flat |= flatten(value, f"{prefix}{field.name}.")
        else:
            flat[prefix + field.name] = value
    return flat


def flatten_changes(changes: Mapping[str, object]) -> dict[str, Any]:
    """Turns `{"train": {"steps": 10}}` into `{"train.steps": 10}`. Only the first level of nesting is flattened."""
    flat: dict[str, Any] = {}
    for key, value in changes.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            flat[key] = value
    return flat


def differences(old: object, new: object) -> dict[str, tuple[Any, Any]]:
    """Returns the old and the new value of each field in which two configs differ, by dotted name."""
    before = flatten(old)
    return {name: (before[name], value) for name, value in flatten(new).items() if before[name] != value}


def list_changes(changes: Mapping[str, tuple[Any, Any]], names: list[str]) -> str:
    """Formats the named changes for a message, one on each line, as in `--optimizer.lr: 0.001 -> 0.002`."""
    lines = []
    for name in names:
        old, new = changes[name]
        label = name if name.endswith("=") else flag(name)  # `optimizer=` is an argument of jaxlm.train, not a flag
        lines.append(f"  {label}: {old} -> {new}")
    return "\n".join(lines)


def flag(name: str) -> str:
    """Returns a setting's flag: `--train.batch-size` for `train.batch_size`."""
    return "--" + name.replace("_", "-")


def plain(value: object) -> Any:
    """Returns a value as it would be read back from JSON, with lists for tuples and dicts for dataclasses."""
    return json.loads(json.dumps(value, default=dataclasses.asdict))


def without_secrets(name: str, value: Any) -> Any:
    """Returns a setting's value with the passwords and signatures removed from its URLs, so that it can be stored."""
    if name not in _URL_SETTINGS:
        return value
    if isinstance(value, list | tuple):
        return type(value)(without_secrets(name, entry) for entry in value)
    return hide_secrets(value) if isinstance(value, str) else value


def _unknown_setting_error(config: Any, prefix: str, key: str) -> UserError:
    similar = difflib.get_close_matches(prefix + key, flatten(config, prefix), n=1)
    names = [field.name for field in dataclasses.fields(config)]
    if similar:
        hint = f"Did you mean {similar[0]}?"
    elif len(names) < 10:
        hint = f"The settings there are {', '.join(names)}."
    else:
        hint = "`jaxlm train --help-all` lists the settings."
    return UserError(f"There is no setting {prefix}{key}. {hint}")


def _convert(name: str, value: Any, field_type: Any) -> Any:
    """Converts a value, which may be text from a flag or a YAML file, to its field's type, and checks its range."""
    import pydantic  # imported late to keep --help fast

    if get_origin(field_type) is tuple:
        value = tuple(_path_as_text(entry) for entry in _as_entries(value))
    else:
        value = _path_as_text(value)
    is_optional = type(None) in get_args(field_type)
    if is_optional and isinstance(value, str) and value.lower() in ("none", "null"):
        return None

    try:
        return _type_adapter(field_type).validate_python(value)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        location = problem["loc"]  # for the steps of the second stage, (1, "steps")
        if location and isinstance(location[0], int) and isinstance(location[-1], str):
            name = f"{location[-1]} in entry {location[0] + 1} of {name}"
            value = problem["input"]
        explanation = problem["msg"].replace("Input", "it", 1)
        raise UserError(f"{name} cannot be {value!r:.200}: {explanation}.") from None


def _as_entries(value: object) -> list[Any] | tuple[Any, ...]:
    """Lets a field that is a tuple take a single value, or None for no values."""
    if value is None:
        return ()
    if isinstance(value, list | tuple):
        return value
    return (value,)


def _path_as_text(value: object) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@functools.cache
def _type_adapter(field_type: Any) -> Any:
    import pydantic

    strictness = pydantic.ConfigDict(allow_inf_nan=False, extra="forbid", revalidate_instances="always")
    return pydantic.TypeAdapter(field_type, config=strictness)
