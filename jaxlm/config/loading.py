"""Config files and presets."""

import dataclasses
import logging
import runpy
import traceback
from pathlib import Path

from jaxlm.config.run import LENGTHS, Config
from jaxlm.config.values import flatten_changes, updated
from jaxlm.errors import UserError
from jaxlm.files import NESTING_LIMIT, expand_home, too_deep

log = logging.getLogger(__name__)

RUN_KEYS = ("format_version", "id", "code", "uncut_stages", "since", "failed_starts", "hub_base")
"""What a run folder's config.json holds besides settings."""


def presets() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    in_wheel, in_checkout = package / "presets", package.parent / "configs"
    return {file.stem: file for file in sorted((in_wheel if in_wheel.is_dir() else in_checkout).glob("[!_]*.py"))}


def load_config(file_or_preset: str | Path) -> Config:
    """Loads a preset by its name, a Python file with a function `config()`, or settings in YAML or JSON."""
    return _load(file_or_preset, ())


def _load(file_or_preset: str | Path, loading: tuple[Path, ...]) -> Config:
    path = expand_home(file_or_preset)
    if not path.is_file():
        if str(file_or_preset) not in presets():
            raise UserError(f"{file_or_preset} is neither a file nor a preset. The presets: {', '.join(presets())}.")
        path = presets()[str(file_or_preset)]
    if path.resolve() in loading:
        raise UserError(f"{path} is its own base. Give `base` a preset or another file.")
    if len(loading) > NESTING_LIMIT:
        raise too_deep(loading[0])
    config = _from_settings(path, loading) if path.suffix.lower() in (".yaml", ".yml", ".json") else _from_python(path)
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


def _from_settings(path: Path, loading: tuple[Path, ...]) -> Config:
    from jaxlm.config.settings_files import read_settings  # late, to keep --help quick

    values = read_settings(path)
    if "format_version" in values and values.get("code"):
        log.warning("%s is of a run with code of its own, which settings do not bring: %s.", path, values["code"])
    if "format_version" in values:  # it holds what the recipe chose, and the flags that won over that
        values.pop("recipe", None)
    for key in RUN_KEYS:  # a run folder's config.json serves as a config too
        values.pop(key, None)
    config = Config()
    if base := str(values.pop("base", None) or ""):
        beside = path.parent / base
        config = _load(beside if beside.is_file() else base, (*loading, path.resolve()))
    sections = {field.name for field in dataclasses.fields(Config) if dataclasses.is_dataclass(field.type)}
    values = {key: value for key, value in values.items() if value is not None or key not in sections}
    try:
        has_length = any(flatten_changes(values).get(name) for name in LENGTHS)  # in the place of its base's
        config = updated(config, dict.fromkeys(LENGTHS[1:])) if has_length else config
        return updated(config, {"name": Config.name} | values)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
