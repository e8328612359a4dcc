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
    show: int = 0
    """Print this many training examples as the model gets them, with what is supervised marked."""
    json: bool = False
    """Print the counts as JSON."""


def run(arguments: list[str]) -> None:
    flags, config, overrides = parse_settings(Flags, "prepare", arguments)

    from jaxlm.data.corpus import LEGEND
    from jaxlm.launch.prepare import prepare

    counts, examples = prepare(config, overrides, flags.shard, flags.shards, flags.show)
    if flags.json:
        print(json.dumps(counts | ({"examples": examples} if examples else {})))
        return
    lines = [LEGEND, ""] if examples else []
    lines += [f"Example {number}: {example}\n" for number, example in enumerate(examples, start=1)]
    lines += [f"{name}: {', '.join(f'{n:,} {what}' for what, n in one.items())}" for name, one in counts.items()]
    print(printable("\n".join(lines)))
