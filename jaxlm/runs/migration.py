"""Converts what older versions of jaxlm stored to the current format, as it is read. No old file is changed.

| Format version | Written by | Differs from the next version in that |
|---|---|---|
| 1 | jaxlm 0.1 | A checkpoint has no copy of its settings, and validation has no limit in tokens. |
| 2 | jaxlm 0.2 | Data is read, held out and ordered by other rules. |

A field that an old file lacks needs no code here if its default means what the old version did. Version 1 also lacks
`Progress.precision` and `Progress.spent_tokens`. The launcher works those out, since they depend on the device and on
the settings.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlm.errors import UserError
from jaxlm.files import read_json_if_any, write_bytes

FORMAT_VERSION = 3

V1_SETTINGS = "config-v1.json"
"""A file in the run folder with the settings of its version 1 checkpoints, once config.json no longer has them."""


def require_known_version(values: Mapping[str, Any], place: object) -> None:
    """Refuses the content of a config.json that a newer jaxlm has written."""
    version = values.get("format_version")
    if version is not None and version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{place} has format version {version}, and this jaxlm reads {FORMAT_VERSION} and earlier. Upgrade jaxlm."
        )


def migrate_description(values: Mapping[str, Any], place: object) -> dict[str, Any]:
    """Converts the content of a run's config.json."""
    require_known_version(values, place)
    migrated = dict(values)
    if values.get("format_version") == 1:
        migrated["validation.tokens"] = None  # it validated on `validation.batches` batches, however many tokens
    return migrated


def migrate_progress(values: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the content of a checkpoint's progress.json."""
    migrated = dict(values)
    # A position in the data counts rows, so a run that has begun must keep the rules by which its rows were made.
    has_trained = bool(values.get("positions"))
    if has_trained and "data_rules" not in values:
        migrated["data_rules"] = 2 if values.get("mixtures") else 1  # `mixtures` came with version 2
    return migrated


def find_v1_settings(folder: Path) -> Path:
    """Returns the file in a run folder that has the settings of a checkpoint without a copy of its own."""
    preserved = folder / V1_SETTINGS
    return preserved if preserved.exists() else folder / "config.json"


def preserve_v1_settings(folder: Path) -> None:
    """Keeps a copy of a version 1 config.json for the folder's checkpoints. Call it before replacing that file."""
    file = folder / "config.json"
    if read_json_if_any(file).get("format_version") == 1:
        write_bytes(folder / V1_SETTINGS, file.read_bytes())


def copy_v1_settings(parent: Path, branch: Path) -> None:
    """Gives a branch the settings for a checkpoint that it takes from its parent, and that has no copy of its own."""
    write_bytes(branch / V1_SETTINGS, find_v1_settings(parent).read_bytes())
