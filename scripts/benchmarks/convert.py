"""The memory and the time that converting a model takes."""

import sys
import tempfile
import time

import psutil
import rich.console
import rich.table

from benchmarks.processes import in_fresh_process, peak_resident_bytes
from jaxlm.hub import folder_of


def measure(model: str = "HuggingFaceTB/SmolLM2-360M") -> None:
    """Imports a Hugging Face model, exports that run, and exports the model itself, each in a fresh process.

    Args:
        model: A folder or a Hub id, with safetensors weights.
    """
    source = folder_of(model, ["*.json", "*.safetensors"])
    size = sum(file.stat().st_size for file in source.glob("*.safetensors"))
    table = rich.table.Table("", "seconds", "peak MB above start-up", "of the weights", title=f"{size / 1e6:,.0f} MB")
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "safetensors to a run": ["import", str(source), f"{folder}/run"],
            "a run to safetensors": ["export", f"{folder}/run", f"{folder}/a"],
            "safetensors to safetensors": ["export", str(source), f"{folder}/b"],
        }
        for label, arguments in commands.items():
            seconds, peak = in_fresh_process(_convert, arguments)
            table.add_row(label, f"{seconds:.1f}", f"{peak / 1e6:,.0f}", f"{peak / size:.2f}")
    rich.console.Console().print(table)


def _convert(arguments: list[str]) -> tuple[float, int]:
    import jaxlm.convert.importing  # noqa: F401 - the libraries are part of start-up
    from jaxlm.cli import main

    before = psutil.Process().memory_info().rss
    start = time.perf_counter()
    status = main(arguments)
    if status:
        sys.exit(status)
    return time.perf_counter() - start, peak_resident_bytes() - before
