"""Config files and presets.

Reads settings from YAML and JSON.
"""

import collections
import dataclasses
import json
import runpy
import traceback
from pathlib import Path
from typing import Any

import yaml

from jaxlm.config.run import LENGTHS, Config
from jaxlm.config.values import flatten_changes, updated
from jaxlm.errors import UserError
from jaxlm.files import NESTING_LIMIT, expand_home, require_modest, too_deep

SIZE_LIMIT = 2**22


class _Loader(yaml.SafeLoader):
    """Leaves every value but null as text, for its field to convert. YAML would make `no` false, and `010` eight."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _once_each([(str(key.value), None) for key, _ in node.value])
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def read_settings(path: Path) -> dict[str, Any]:
    """UTF-8, UTF-16 and UTF-32 are told apart, with or without a byte order mark."""
    kind = "JSON" if path.suffix.lower() == ".json" else "YAML"
    try:
        if path.stat().st_size > SIZE_LIMIT:
            raise UserError(f"{path} is beyond the limit of {SIZE_LIMIT:,} bytes for settings. Is it the right file?")
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        values = json.loads(text, object_pairs_hook=_once_each) if kind == "JSON" else _parse_yaml(text, path)
    except RecursionError:
        raise too_deep(path) from None
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"Cannot read {path} as YAML{line}: {error.problem}.") from error
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path} as {kind}: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold settings by name, such as train.steps, but it holds {values!r:.60}.")
    require_modest(values, path)
    return values


def _parse_yaml(text: str, path: Path) -> object:
    """The limits are held before any value is made, as merging aliases already multiplies them."""

    def members(node: yaml.Node | None) -> list[yaml.Node]:
        if isinstance(node, yaml.MappingNode):
            return [inner for pair in node.value for inner in pair]
        return node.value if isinstance(node, yaml.SequenceNode) else []

    loader = _Loader(text)
    root = loader.get_single_node()
    require_modest(root, path, members)
    return root and loader.construct_document(root)


def _once_each(pairs: list[tuple[str, object]]) -> dict[str, Any]:
    """Both parsers would let a repeated key silently replace the first."""
    counts = collections.Counter(key for key, _ in pairs)
    if repeated := [key for key, count in counts.items() if count > 1]:
        raise ValueError(f"{repeated[0]} is given twice. Merge the two.")
    return dict(pairs)


RUN_KEYS = ("format_version", "id", "code", "uncut_stages", "since", "failed_starts", "hub_base")
"""What a run folder's config.json holds besides settings."""
_SETTINGS_SUFFIXES = (".yaml", ".yml", ".json")


def presets() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    in_wheel, in_checkout = package / "presets", package.parent / "configs"
    return {file.stem: file for file in sorted((in_wheel if in_wheel.is_dir() else in_checkout).glob("[!_]*.py"))}


def load_config(file_or_preset: str | Path) -> Config:
    """Loads a preset by its name, a `.py` file with a function `config()`, or settings in YAML or JSON."""
    return _load(file_or_preset, ())


def _load(file_or_preset: str | Path, loading: tuple[Path, ...]) -> Config:
    path = expand_home(file_or_preset)
    if str(file_or_preset) in presets():
        path = presets()[str(file_or_preset)]
    elif not path.is_file():
        raise UserError(f"{file_or_preset} is neither a file nor a preset. The presets: {', '.join(presets())}.")
    if path.resolve() in loading:
        raise UserError(f"{path} is its own base. Give `base` a preset or another file.")
    if len(loading) > NESTING_LIMIT:
        raise too_deep(loading[0])
    if path.suffix.lower() in _SETTINGS_SUFFIXES:
        config = _from_settings(path, loading)
    elif path.suffix.lower() == ".py":
        config = _from_python(path)
    else:
        raise UserError(
            f"{path} is not named like a config, so it is not read. Name it .yaml or .json if it holds settings, and "
            ".py if it is Python that you want to run."
        )
    if config.name == Config.name:
        config = dataclasses.replace(config, name=path.stem)
    return updated(config, {})


def _from_python(path: Path) -> Config:
    try:
        config = runpy.run_path(str(path)).get("config", lambda: None)()
    except Exception as error:  # whatever the user's own code raises is their mistake to see
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"The config file failed ({place}): {type(error).__name__}: {error}") from error
    if not isinstance(config, Config):
        raise UserError(f"{path} must define a function config() that returns a jaxlm.config.Config.")
    return config


def _is_of_a_run(path: Path, values: dict[str, object]) -> bool:
    return "format_version" in values or (path.name == "config.json" and path.with_name("checkpoints").is_dir())


def _from_settings(path: Path, loading: tuple[Path, ...]) -> Config:
    from jaxlm.config.loading import read_settings  # late, to keep --help quick

    values = read_settings(path)
    if "format_version" in values and values.get("code"):
        raise UserError(
            f"{path} is of a run with code of its own, which settings do not bring: {values['code']}. Remove `code` "
            "from a copy of the file, and pass those objects to jaxlm.train."
        )
    if values.get("base") and _is_of_a_run(path, values):
        raise UserError(
            f"{path} is a run's, and has the base {values['base']!s:.100}. jaxlm never writes one there, and it could "
            "name code to run. Remove `base` from the file."
        )
    if "format_version" in values:  # it holds what the recipe chose, and the flags that won over that
        values.pop("recipe", None)
    for key in RUN_KEYS:  # a run folder's config.json serves as a config too
        values.pop(key, None)
    config = Config()
    if base := str(values.pop("base", None) or ""):
        beside = path.parent / base
        config = _load(beside if base not in presets() and beside.is_file() else base, (*loading, path.resolve()))
    sections = {field.name for field in dataclasses.fields(Config) if dataclasses.is_dataclass(field.type)}
    values = {key: value for key, value in values.items() if value is not None or key not in sections}
    try:
        has_length = any(flatten_changes(values).get(name) for name in LENGTHS)  # in the place of its base's
        config = updated(config, dict.fromkeys(LENGTHS[1:])) if has_length else config
        return updated(config, {"name": Config.name} | values)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
