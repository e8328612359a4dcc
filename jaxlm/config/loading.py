"""Config files and presets."""

import dataclasses
import runpy
import traceback
from pathlib import Path

from jaxlm.config.sections import Config
from jaxlm.config.values import updated
from jaxlm.errors import UserError


def presets() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    in_wheel, in_checkout = package / "presets", package.parent / "configs"
    return {file.stem: file for file in sorted((in_wheel if in_wheel.is_dir() else in_checkout).glob("[!_]*.py"))}


def load_config(file_or_preset: str | Path) -> Config:
    """Runs a Python file, or the preset of that name, and returns what its `config()` returns."""
    path = Path(file_or_preset).expanduser()
    if not path.is_file():
        if str(file_or_preset) not in presets():
            raise UserError(f"{file_or_preset} is neither a file nor a preset. The presets: {', '.join(presets())}.")
        path = presets()[str(file_or_preset)]
    try:
        config = runpy.run_path(str(path)).get("config", lambda: None)()
    except Exception as error:  # whatever the user's own code raises is their mistake to see
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"The config file failed ({place}): {type(error).__name__}: {error}") from error
    if not isinstance(config, Config):
        raise UserError(f"{path} must define a function config() that returns a jaxlm.config.Config.")
    if config.name == Config.name:
        config = dataclasses.replace(config, name=path.stem)
    return updated(config, {})
