"""Configs to and from plain values, with every name, type and range checked."""

import dataclasses
import difflib
import functools
import json
import os
from collections.abc import Mapping
from typing import Any, TypeVar, get_args, get_origin

from jaxlm.errors import UserError
from jaxlm.urls import hide_secrets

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
