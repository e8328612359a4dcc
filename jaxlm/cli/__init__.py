"""The `jaxlm` command. Each subcommand is a module with a `run(arguments)`, and imports its work only when run."""

import importlib
import io
import logging
import os
import signal
import sys
from typing import NoReturn

from jaxlm.cli.huge_pages import restart_with_huge_pages
from jaxlm.errors import UserError

COMMANDS = {
    "train": ("train", "Train a model, or resume a run."),
    "prepare": ("prepare", "Tokenize a run's data beforehand."),
    "generate": ("generate", "Continue prompts, or chat."),
    "evaluate": ("evaluate", "Score a model on data or on benchmark tasks."),
    "export": ("export", "Write a model for transformers, PyTorch, Lightning or llama.cpp."),
    "import": ("import_", "Turn a model or a PyTorch checkpoint into a run folder."),
    "merge": ("merge", "Average models, or a run's last checkpoints."),
    "plot": ("plot", "Draw the curves of one run or several."),
    "compare": ("compare", "Set runs' settings and results side by side."),
}


def launch(*command: str) -> NoReturn:
    """Runs the process's command line, and ends the process."""
    status = main([*command, *sys.argv[1:]])

    from jaxlm.threads import any_abandoned

    if any_abandoned():  # Python's shutdown would wait for, or crash in, a compilation that nobody wants any more
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit status: 2 for a mistake, 75 for an outage, and 128 plus the number of a signal."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name == "--version":
        from importlib.metadata import version

        print(f"jaxlm {version('jaxlm')}, with jax {version('jax')}")
        return 0
    if name not in COMMANDS:
        listing = "\n".join(f"  {command:<10}{purpose}" for command, (_, purpose) in COMMANDS.items())
        usage = f"usage: jaxlm COMMAND [--help], or jaxlm --version\n\n{listing}"
        if name in ("-h", "--help"):
            print(usage)
            return 0
        print(f"Error: there is no command {name!r}.\n\n{usage}", file=sys.stderr)
        return 2
    command = f"jaxlm.cli.{COMMANDS[name][0]}"
    if rest in (["-h"], ["--help"]):
        importlib.import_module(command).run(rest)  # exits, and needs none of what follows
    if name == "train":
        restart_with_huge_pages(rest)

    from jaxlm.console import printable, show_logs
    from jaxlm.files import is_disk_error

    show_logs()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the locale cannot spell
    for logger in ("absl", "asyncio"):  # through these, Orbax logs tracebacks of each error that it also raises
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that it has found no PyTorch
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        importlib.import_module(command).run(rest)
        sys.stdout.flush()  # so that a full disk behind it shows here
    except UserError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt as interrupt:
        print("Interrupted. Run the same command to resume." if name == "train" else "Interrupted.", file=sys.stderr)
        return 128 + getattr(interrupt, "signal_number", signal.SIGINT)
    except BrokenPipeError:  # the reader of a pipe, such as head, has seen enough
        _drop_output()
        return 128 + signal.SIGPIPE
    except OSError as error:
        if is_disk_error(error):
            message = f"Cannot write {error.filename or 'the output'}: {error.strerror}. Make room, and try again."
        elif error.filename is not None:
            message = f"Cannot use {error.filename}: {error.strerror}. Check that path."
        else:
            raise
        print(f"Error: {printable(message)}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:
            _drop_output()
        return UserError.status
    return 0


def _drop_output() -> None:
    """Python would try to write what is left once more, as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
