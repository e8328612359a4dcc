"""The `--help` of the commands that take a config. It lists the common flags, and `--help-all` lists all of them."""

import argparse
import dataclasses
import functools
import inspect
from typing import NamedTuple

from jaxlm.config import Config
from jaxlm.config.values import flatten


class HelpLine(NamedTuple):
    usage: str
    """The flag, and a placeholder for its value if it takes one."""
    text: str
    setting: str | None = None
    """The setting whose value is shown as the default."""


_START = (
    HelpLine("--config FILE_OR_PRESET", "A preset such as tiny, or a Python, YAML or JSON file."),
    HelpLine("--init-from MODEL", "Fine-tune this model: a Hub id, a folder or a run."),
    HelpLine("--lora", "Train a LoRA adapter, and leave the model frozen."),
)
_DATA = (
    HelpLine("--data.train SOURCE ...", "Files, folders, URLs, hf:NAME or builtin."),
    HelpLine("--data.validation SOURCE ...", "Without it, a part of the data is held out."),
    HelpLine("--data.task TASK", "text, chat, classification, preference, prompt or tokenized.", "data.task"),
    HelpLine("--data.seq-len N", "Tokens in each sequence of a batch.", "data.seq_len"),
    HelpLine("--tokenizer REF", "A Hub id, a folder or a file. bpe trains a new one."),
)
_TRAINING = (
    HelpLine("--train.steps N", "Optimizer steps in the run.", "train.steps"),
    HelpLine("--epochs N", "Passes over the data, in place of steps."),
    HelpLine("--train.batch-size N", "Sequences in a step, over all devices.", "train.batch_size"),
    HelpLine("--lr RATE", "The peak learning rate.", "optimizer.lr"),
    HelpLine("--recipe fast", "Choose the optimizer, its rates and its schedule."),
    HelpLine("--validation.every N", "Steps between validations.", "validation.every"),
    HelpLine("--wandb.project NAME", "Log to Weights & Biases."),
    HelpLine("--fresh", "Move an existing run aside, and start again."),
    HelpLine("--dry-run", "Print the tokens and the memory, without training."),
)
COMMON_FLAGS = {
    "train": (
        *_START,
        HelpLine("--run-dir DIR", "The run folder. The default is runs/NAME."),
        *_DATA,
        *_TRAINING,
        HelpLine("--smoke", "Test the setup with one step, in a temporary folder."),
        HelpLine("--allow-changes", "Let a resume change the rate, the batch and the like."),
    ),
    "sweep": (
        HelpLine("--vary FIELD=A,B ...", "Settings and their values, as in lr=1e-3,3e-3 train.seed=0,1."),
        *_START,
        HelpLine("--run-dir DIR", "The folder for all the runs. The default is runs/NAME-sweep."),
        *_DATA,
        *_TRAINING,
        HelpLine("--json", "Print the comparison as JSON."),
    ),
    "prepare": (
        *_START[:2],
        *_DATA,
        HelpLine("--show N", "Print this many examples as the model sees them."),
        HelpLine("--shards N", "Number of processes that share the work."),
        HelpLine("--shard N", "The index of this process among them, from 0."),
        HelpLine("--json", "Print the counts as JSON."),
    ),
}


def format_short_help(command: str, flags_class: type, config: Config) -> str:
    """Returns the help of `jaxlm COMMAND`, with the values of `config` as the defaults."""
    values = flatten(config)
    sections = ", ".join(field.name for field in dataclasses.fields(Config) if dataclasses.is_dataclass(field.type))
    parser = argparse.ArgumentParser(
        usage=f"jaxlm {command} [FLAGS]",
        description=inspect.getdoc(flags_class),
        epilog=f"Every setting is a flag, written --SECTION.FIELD. The sections are {sections}. "
        f"`jaxlm {command} --help-all` lists all the flags.",
        formatter_class=functools.partial(argparse.HelpFormatter, max_help_position=32),
        add_help=False,
    )
    group = parser.add_argument_group("common flags")
    for line in COMMON_FLAGS[command]:
        flag, _, placeholder = line.usage.partition(" ")
        text = f"{line.text} Default: {values[line.setting]}." if line.setting else line.text
        if placeholder:
            group.add_argument(flag, metavar=placeholder, help=text)
        else:
            group.add_argument(flag, action="store_true", help=text)
    return parser.format_help()
