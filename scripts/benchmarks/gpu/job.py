"""What every part of the GPU benchmark is given."""

from dataclasses import dataclass
from pathlib import Path

from jaxlm.config import Config
from jaxlm.console import printable


@dataclass(frozen=True)
class Job:
    out: Path
    dense: Config
    sparse: Config
    config_name: str
    """The preset or file that `dense` was loaded from."""
    text: str
    tokenizer: str
    sweep_layers: int
    peers: tuple[str, ...]

    def write(self, text: str) -> None:
        """Prints and appends at once, as the part may be killed at any moment."""
        print(printable(text), flush=True)
        with self.out.open("a", encoding="utf-8") as file:
            print(printable(text), file=file)

    def note(self, subject: str, finding: str) -> None:
        self.write(f"- {subject}: {finding}")
