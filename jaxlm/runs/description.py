"""A run's `config.json`. Each checkpoint has a copy of it as it was then."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxlm.config import Config, DebugConfig, Stage, updated
from jaxlm.config.loading import RUN_KEYS
from jaxlm.errors import UserError
from jaxlm.files import json_bytes
from jaxlm.runs.migration import FORMAT_VERSION, migrate_settings


@dataclass(frozen=True)
class Description:
    config: Config
    id: str
    """Tells a run's copies from other runs, and is its id in Weights & Biases."""
    code: dict[str, str] = field(default_factory=dict)
    """The names of the Python objects that it was trained with, by their argument to `train`."""
    uncut_stages: tuple[Stage, ...] = ()
    """All the stages, if `train.steps` has cut some off."""
    since: int = 0
    """The step from which these settings have held."""
    failed_starts: tuple[str, ...] = ()
    """The ids of earlier starts in this folder that never saved. Their mirror passes to this one."""
    hub_base: str | None = None
    """The id of `init_from`, if that was on the Hub and not a folder of such a name."""

    @property
    def borrowed_step(self) -> int | None:
        """The checkpoint that a branch has from its origin."""
        step = self.config.from_step
        return step if self.config.branch_from and isinstance(step, int) else None

    def owns(self, run_id: str, steps: Collection[int]) -> bool:
        """Whether a mirror with this id and these steps is the run's to write to."""
        return run_id == self.id or (run_id in self.failed_starts and set(steps) <= {self.borrowed_step})

    def to_bytes(self) -> bytes:
        values = dataclasses.asdict(dataclasses.replace(self, config=persistent_config(self.config)))
        settings = values.pop("config")
        return json_bytes({"format_version": FORMAT_VERSION, **values, **settings})


def parse_description(values: Mapping[str, Any], place: object) -> Description:
    require_known_version(values, place)
    settings = {key: value for key, value in values.items() if key not in RUN_KEYS}
    return Description(
        config=updated(Config(), migrate_settings(settings, values.get("format_version"))),
        id=values["id"],
        code=values.get("code", {}),
        uncut_stages=updated(Config(), {"stages": values["uncut_stages"]}).stages if values.get("uncut_stages") else (),
        since=values.get("since", 0),
        failed_starts=tuple(values.get("failed_starts", ())),
        hub_base=values.get("hub_base"),
    )


def require_known_version(values: Mapping[str, Any], place: object) -> None:
    version = values.get("format_version")
    if version not in (None, *range(1, FORMAT_VERSION + 1)):
        raise UserError(
            f"{place} has format version {version}, and this jaxlm reads {FORMAT_VERSION} and earlier. Upgrade jaxlm."
        )


def persistent_config(config: Config) -> Config:
    """Without the settings that hold for one invocation."""
    hosts = dict.fromkeys(("coordinator", "host_count", "host_rank"))
    return updated(config, {"run_dir": None, "train.stop_at": None, "debug": DebugConfig(), "parallel": hosts})
