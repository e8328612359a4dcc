"""Loads a config from a preset, a Python file, or a file of settings in YAML or JSON."""

import dataclasses
import json
import runpy
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from jaxlm.config.run import LENGTHS, Config
from jaxlm.config.sections import BUILT_IN_SCORERS
from jaxlm.config.values import flatten_changes, updated
from jaxlm.errors import UserError
from jaxlm.files import NESTING_LIMIT, expand_home, nesting_error, require_within_limits

SIZE_LIMIT = 2**22
"""The largest file of settings that is read, in bytes."""
RUN_KEYS = ("format_version", "id", "code", "uncut_stages", "since", "failed_starts", "hub_base")
"""The keys of a run folder's config.json that are not settings."""


def presets() -> dict[str, Path]:
    """Returns each preset's file by its name. They lie in configs/ in a checkout, and in jaxlm/presets/ in a wheel."""
    package = Path(__file__).parents[1]
    folder = package / "presets"
    if not folder.is_dir():
        folder = package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("[!_]*.py"))}


def load_config(file_or_preset: str | Path) -> Config:
    """Loads a preset by its name, a `.py` file with a function `config()`, or settings in YAML or JSON."""
    return _load(file_or_preset, ())


def _load(file_or_preset: str | Path, chain: tuple[Path, ...]) -> Config:
    """Loads one config. `chain` holds the files whose `base` keys have led to it, so that a cycle can be refused."""
    path = presets().get(str(file_or_preset), expand_home(file_or_preset))
    if not path.is_file():
        raise UserError(f"{file_or_preset} is neither a file nor a preset. The presets: {', '.join(presets())}.")
    if path.resolve() in chain:
        raise UserError(f"{path} is its own base. Set `base` to a preset or to another file.")
    if len(chain) > NESTING_LIMIT:
        raise nesting_error(chain[0])

    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        config = _load_settings_file(path, chain)
    elif path.suffix.lower() == ".py":
        config = _load_python_file(path)
    else:
        raise UserError(
            f"{path} does not have the suffix of a config file. Rename it to .yaml or .json if it holds settings, or "
            "to .py if it is Python code that you want to run."
        )
    if config.name == Config.name:
        config = dataclasses.replace(config, name=path.stem)
    return updated(config, {})  # checks the values that a Python file has set


def _load_python_file(path: Path) -> Config:
    try:
        namespace = runpy.run_path(str(path))
        config = namespace["config"]() if "config" in namespace else None
    except Exception as error:  # the user's own code can raise anything
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"The config file failed ({place}): {type(error).__name__}: {error}") from error
    if not isinstance(config, Config):
        raise UserError(f"{path} must define a function config() that returns a jaxlm.config.Config.")
    return config


def _load_settings_file(path: Path, chain: tuple[Path, ...]) -> Config:
    """Applies a file's settings to the config that its `base` names, or to the defaults."""
    settings = _without_run_keys(read_settings(path), path)
    base = settings.pop("base", None)
    config = _load(_find_base(str(base), path), (*chain, path.resolve())) if base else Config()

    for field in dataclasses.fields(Config):
        if dataclasses.is_dataclass(field.type) and settings.get(field.name) is None:
            settings.pop(field.name, None)  # in YAML, `log:` with nothing under it is null

    try:
        if any(flatten_changes(settings).get(name) for name in LENGTHS):
            # The file's length replaces that of its base, even if one is in steps and the other in tokens.
            config = updated(config, {name: None for name in LENGTHS if name != "train.steps"})
        return updated(config, {"name": Config.name} | settings)  # the base's name is not inherited
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _find_base(base: str, path: Path) -> str | Path:
    """Looks for the `base` of the file at `path` among the presets, then beside it, then in the working directory."""
    beside = path.parent / base
    if base not in presets() and beside.is_file():
        return beside
    return base


def _without_run_keys(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns only the settings of a file, so that a run folder's config.json can be used as a config."""
    has_version = "format_version" in values
    is_in_run_folder = path.name == "config.json" and path.with_name("checkpoints").is_dir()
    if has_version and values.get("code"):
        raise UserError(
            f"{path} belongs to a run with custom code, which a file of settings cannot supply: {values['code']}. "
            "Remove `code` from a copy of the file, and pass those objects to jaxlm.train."
        )
    if values.get("base") and (has_version or is_in_run_folder):
        raise UserError(
            f"{path} belongs to a run, but has the base {values['base']!s:.100}. jaxlm never writes a base there, and "
            "it could name Python code to run. Remove `base` from the file."
        )
    settings = {key: value for key, value in values.items() if key not in RUN_KEYS}
    if has_version or is_in_run_folder:
        _require_no_own_scorers(settings, path)
    if has_version:
        # The file already holds the recipe's choices. Applying the recipe again would undo the flags that changed them.
        settings.pop("recipe", None)
    return settings


def _require_no_own_scorers(settings: dict[str, Any], path: Path) -> None:
    config = updated(Config(), {key: value for key, value in settings.items() if key != "base" and value is not None})
    for stage in config.in_each_stage():
        for entry in stage.validation.score:
            if entry not in BUILT_IN_SCORERS:
                raise UserError(
                    f"{path} belongs to a run, and names the scorer {entry}, which is code to run. Remove it from a "
                    "copy of the file and, if you trust it, give it to --validation.score."
                )


def read_settings(path: Path) -> dict[str, Any]:
    """Reads a YAML or JSON mapping. The file may be UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    language = "JSON" if path.suffix.lower() == ".json" else "YAML"
    try:
        if path.stat().st_size > SIZE_LIMIT:
            raise UserError(f"{path} exceeds the limit of {SIZE_LIMIT:,} bytes for settings. Is it the right file?")
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        values = _parse_json(text) if language == "JSON" else _parse_yaml(text, path)
    except RecursionError:
        raise nesting_error(path) from None
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"Cannot read {path} as YAML{line}: {error.problem}.") from error
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path} as {language}: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold settings by name, such as train.steps, but it holds {values!r:.60}.")
    require_within_limits(values, path)
    return values


def _parse_json(text: str) -> object:
    def make_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
        _require_unique(key for key, _ in pairs)
        return dict(pairs)

    return json.loads(text, object_pairs_hook=make_object)


def _parse_yaml(text: str, path: Path) -> object:
    loader = _TextLoader(text)
    root = loader.get_single_node()
    if root is None:
        return None
    # The nodes are checked before they become values, because merging aliases can already exhaust the memory.
    require_within_limits(root, path, _yaml_children)
    return loader.construct_document(root)


def _yaml_children(node: yaml.Node) -> list[yaml.Node]:
    children = []
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            children += [key, value]
    elif isinstance(node, yaml.SequenceNode):
        children += node.value
    return children


class _TextLoader(yaml.SafeLoader):
    """A YAML loader that reads every scalar but null as text, which `updated` then converts to its field's type.

    YAML's own guesses would turn the prompt `no` into False, and `010` steps into eight.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _require_unique(str(key.value) for key, _ in node.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def _require_unique(keys: Iterable[str]) -> None:
    """Refuses a repeated key, of which the JSON and YAML parsers would silently keep the last value."""
    seen = set()
    for key in keys:
        if key in seen:
            raise ValueError(f"{key} is given twice. Merge the two entries.")
        seen.add(key)
