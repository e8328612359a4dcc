"""What each invocation of a run was made with."""

import contextlib
import datetime
import importlib.metadata
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from jaxlm.urls import hide_secrets

_PACKAGES = (
    "jaxlm", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "flax", "optax", "orbax-checkpoint",
    "grain", "numpy", "datasets", "tokenizers", "transformers",
)  # fmt: skip
_SLURM = ("JOB_ID", "JOB_NAME", "JOB_NODELIST", "ARRAY_JOB_ID", "ARRAY_TASK_ID", "RESTART_COUNT", "CLUSTER_NAME")


def launch(step: int) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    checkout = Path(__file__).parents[2]
    return {
        "step": step,
        "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(map(hide_secrets, sys.orig_argv)),
        "directory": str(Path.cwd()),
        "host": platform.node(),
        "commit": _commit(Path.cwd()),
        "jaxlm_commit": _commit(checkout) if (checkout / ".git").exists() else None,
        "slurm": {name.lower(): os.environ[f"SLURM_{name}"] for name in _SLURM if os.environ.get(f"SLURM_{name}")},
        "versions": versions,
    }


def _commit(folder: Path) -> str | None:
    """The commit of the repository around a folder, with `-dirty` if tracked files differ from it."""
    command = ["git", "-C", str(folder), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
