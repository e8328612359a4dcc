"""Finds the width from which a step is faster in bf16 than in fp32. `train.precision auto` relies on that width."""

from benchmarks import train
from benchmarks.processes import in_fresh_process
from benchmarks.table import Row
from jaxlm.config import Config, load_config, updated


def compare(widths: tuple[int, ...] = (128, 256, 384, 512, 768)) -> list[Row]:
    """Times `small` at each width, in both precisions.

    Args:
        widths: The hidden sizes to try, which must be multiples of 128.
    """
    rows = []
    for width in widths:
        sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": width // 64}
        config = updated(load_config("small"), {"model": sizes, "optimizer.kind": "adamw"})
        speeds = {}
        for precision in ("bf16", "fp32"):
            speeds[precision] = in_fresh_process(_speeds, updated(config, {"train.precision": precision}))
        rows.append(Row(f"Training at width {width}", "tokens/s", speeds, {}))
    return rows


def _speeds(config: Config) -> list[float]:
    _, speeds = train.time_steps(config)
    return speeds
