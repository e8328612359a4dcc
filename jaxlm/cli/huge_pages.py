"""Has glibc's malloc ask for transparent huge pages.

On a CPU, XLA allocates a step's gigabytes of scratch memory anew each step, and faulting that in by pages of 4 KB
takes a fifth of the step. glibc reads the setting only as a process starts.
"""

import os
import sys
from pathlib import Path

TUNABLE = "glibc.malloc.hugetlb"


def huge_page_environment() -> dict[str, str]:
    """The variable to add, unless the user has chosen or the kernel hands out huge pages unasked, or never."""
    mode, tunables = Path("/sys/kernel/mm/transparent_hugepage/enabled"), os.environ.get("GLIBC_TUNABLES", "")
    if TUNABLE in tunables or not mode.exists() or "[madvise]" not in mode.read_text():
        return {}
    return {"GLIBC_TUNABLES": f"{tunables}:{TUNABLE}=1".lstrip(":")}


def restart_with_huge_pages(arguments: list[str]) -> None:
    """Replaces this process with the same command, but only if it is plainly a jaxlm command with these arguments."""
    launcher = Path(sys.argv[0]).name in ("jaxlm", "__main__.py", "train.py")
    direct = (
        sys.orig_argv[1:] in (sys.argv, ["-m", "jaxlm", *sys.argv[1:]]) and sys.argv[-len(arguments) :] == arguments
    )
    variables = huge_page_environment()
    if variables and launcher and direct and "jax" not in sys.modules:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)
