"""`jaxlm prepare`"""

import json
from dataclasses import dataclass

from jaxlm.cli.settings import Settings, parse_settings
from jaxlm.console import printable


@dataclass(frozen=True)
class Flags(Settings):
    """Fills the token cache for a run with these settings. Training does so by itself; this does it beforehand."""

    shards: int = 1
    """How many processes share the work."""
    shard: int = 0
    """Which of them this is, from 0."""
    json: bool = False
    """Print the counts as JSON."""


def run(arguments: list[str]) -> None:
    flags, config, overrides = parse_settings(Flags, "prepare", arguments)

    from jaxlm.launch.prepare import prepare

    counts = prepare(config, overrides, flags.shard, flags.shards)
    lines = (f"{name}: {n['documents']:,} documents, {n['tokens']:,} tokens" for name, n in counts.items())
    print(json.dumps(counts) if flags.json else printable("\n".join(lines)))
