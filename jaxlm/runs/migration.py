"""Brings what earlier releases stored up to the present format, as it is read. Nothing on disk is rewritten.

Format version 1 is jaxlm 0.1's, and version 2 is jaxlm 0.2's. A field that is absent and not named here has a default
that stands for what those releases did.
"""

from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 3


def migrate_settings(settings: Mapping[str, Any], version: int | None) -> dict[str, Any]:
    if version == 1:  # it scored `validation.batches`, and had no limit in tokens
        return {**settings, "validation.tokens": None}
    return dict(settings)


def migrate_progress(values: Mapping[str, Any]) -> dict[str, Any]:
    """A position counts rows, so a run that has trained keeps the rules by which its rows were made."""
    if "data_rules" in values or not values.get("positions"):
        return dict(values)
    return {**values, "data_rules": 2 if values.get("mixtures") else 1}
