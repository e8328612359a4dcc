"""The `jaxlm` command: it finds a subcommand, runs it, and turns its errors into a message and an exit status.

A subcommand is a dataclass of flags and a function that takes the arguments. To keep `--help` fast, the function
imports JAX and the code that does the work only after it has parsed its flags.
"""

import importlib
import io
import logging
import os
import signal
import sys
from typing import NamedTuple, NoReturn

from jaxlm.cli.huge_pages import restart_with_huge_pages
from jaxlm.errors import UserError


class Command(NamedTuple):
    module: str
    """The module in this package. It runs the command NAME with its function `run_NAME`."""
    summary: str


COMMANDS = {
    "train": Command("train", "Train a model, or resume a run."),
    "sweep": Command("sweep", "Train a run for each combination of some settings, and compare them."),
    "prepare": Command("train", "Tokenize a run's data before training."),
    "generate": Command("inference", "Continue prompts, or chat."),
    "evaluate": Command("inference", "Score a model on data or on benchmark tasks."),
    "export": Command("convert", "Write a model for transformers, PyTorch, Lightning or llama.cpp."),
    "import": Command("convert", "Turn a model or a PyTorch checkpoint into a run folder."),
    "merge": Command("convert", "Average models, or a run's last checkpoints."),
    "vocab": Command("vocabulary", "Extend or trim a model's vocabulary to fit a text."),
    "plot": Command("reports", "Plot the training curves of one or more runs."),
    "compare": Command("reports", "Show the settings and results of runs side by side."),
}
_TRAINING_COMMANDS = ("train", "sweep")
_COMPUTING_COMMANDS = (*_TRAINING_COMMANDS, "generate", "evaluate")


def launch(*command: str) -> NoReturn:
    """Runs the process's command line and exits. A script passes its subcommand, as in `launch("train")`."""
    status = main([*command, *sys.argv[1:]])

    from jaxlm.threads import any_abandoned

    if any_abandoned():  # a normal exit would wait for an interrupted compilation, or crash inside it
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def main(arguments: list[str] | None = None) -> int:
    """Runs a command line and returns its exit status: 0, 2 for a mistake, 75 for an outage, or 128 plus a signal."""
    if arguments is None:
        arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_usage())
        return 0

    name, *rest = arguments
    if name == "--version":
        from importlib.metadata import version

        print(f"jaxlm {version('jaxlm')}, with jax {version('jax')}")
        return 0
    if name not in COMMANDS:
        print(f"Error: there is no command {name!r}.\n\n{_usage()}", file=sys.stderr)
        return UserError.status
    if rest in (["-h"], ["--help"], ["--help-all"]):
        _run(name, rest)  # this prints the help and exits, without the set-up below

    if name in _COMPUTING_COMMANDS:
        restart_with_huge_pages(rest)
    _configure_output()
    return _run_and_report_errors(name, rest)


def _usage() -> str:
    commands = "\n".join(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items())
    return f"usage: jaxlm COMMAND [--help], or jaxlm --version\n\n{commands}"


def _run(name: str, arguments: list[str]) -> None:
    module = importlib.import_module(f"jaxlm.cli.{COMMANDS[name].module}")
    run_command = getattr(module, f"run_{name}")
    run_command(arguments)


def _configure_output() -> None:
    """Shows jaxlm's log, and silences what the libraries would print beside it."""
    from jaxlm.console import show_logs

    show_logs()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write characters that the locale cannot encode
    for logger in ("absl", "asyncio"):  # Orbax logs a traceback to these for each error that it also raises
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as "PyTorch was not found"
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _run_and_report_errors(name: str, arguments: list[str]) -> int:
    """Runs a command and returns its exit status. An error that the user can fix is printed without a traceback."""
    from jaxlm.console import printable
    from jaxlm.files import is_disk_error

    try:
        _run(name, arguments)
        sys.stdout.flush()  # if stdout is a file on a full disk, the error must be raised here and not at exit
    except UserError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt as interrupt:
        hint = " Run the same command to resume." if name in _TRAINING_COMMANDS else ""
        print(f"Interrupted.{hint}", file=sys.stderr)
        return 128 + getattr(interrupt, "signal_number", signal.SIGINT)
    except BrokenPipeError:  # the reader has closed the pipe, as `head` does
        _discard_stdout()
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
            _discard_stdout()
        return UserError.status
    return 0


def _discard_stdout() -> None:
    """Redirects stdout to /dev/null, because Python would try again to write the buffered output as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
