"""Makes glibc's malloc use transparent huge pages, which speeds up a model on a CPU.

There, XLA allocates gigabytes of scratch memory anew for each step, and the page faults for pages of 4 KB take a fifth
of the step. glibc reads its settings only when a process starts, so the command restarts itself once.
"""

import os
import sys
from pathlib import Path

TUNABLE = "glibc.malloc.hugetlb"
_KERNEL_MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def huge_page_environment() -> dict[str, str]:
    """Returns the environment variable that turns huge pages on, or an empty dict if nothing should change."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if TUNABLE in tunables:  # the user has chosen, or this process has been restarted already
        return {}
    # The setting matters only in the mode `madvise`. In the others, the kernel uses huge pages always or never.
    if not _KERNEL_MODE.exists() or "[madvise]" not in _KERNEL_MODE.read_text():
        return {}
    return {"GLIBC_TUNABLES": f"{tunables}:{TUNABLE}=1".lstrip(":")}


def restart_with_huge_pages(arguments: list[str]) -> None:
    """Replaces this process with the same command under huge pages, unless jaxlm was called from another program."""
    variables = huge_page_environment()
    if variables and _is_started_directly(arguments) and "jax" not in sys.modules:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)


def _is_started_directly(arguments: list[str]) -> bool:
    """Tells whether this process is `jaxlm`, `python -m jaxlm` or scripts/train.py, with exactly these arguments."""
    if Path(sys.argv[0]).name not in ("jaxlm", "__main__.py", "train.py"):
        return False
    after_python = sys.orig_argv[1:]
    is_script = after_python == sys.argv
    is_module = after_python == ["-m", "jaxlm", *sys.argv[1:]]
    return (is_script or is_module) and sys.argv[-len(arguments) :] == arguments
