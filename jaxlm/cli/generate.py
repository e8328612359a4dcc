"""`jaxlm generate`"""

import dataclasses
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import tyro

from jaxlm.cli.flags import RunningModelFlags, parse
from jaxlm.config import updated
from jaxlm.config.sections import Sampling, stated_sampling
from jaxlm.console import busy, printable
from jaxlm.errors import UserError

_Texts = Annotated[list[list[str]], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="TEXT ...")]


@dataclass(frozen=True, kw_only=True)
class Flags(Sampling, RunningModelFlags):
    """Continues prompts. One prompt is printed as it is written; several run as one batch."""

    prompt: _Texts
    """The text to continue. Give several, or repeat the flag."""
    stop: _Texts = dataclasses.field(default_factory=list)  # type: ignore[assignment]
    """End the text before the first of these. Give several, or repeat the flag."""
    temperature: float | None = None  # type: ignore[assignment]
    """0 is greedy. None: as the model's generation_config.json says, or else 0.8."""
    top_k: int | None = None  # type: ignore[assignment]
    """Draw from this many of the likeliest tokens, and with 0 from all. None: as the model says, or else 0."""
    top_p: float | None = None  # type: ignore[assignment]
    """Draw from the likeliest tokens that together have this probability. None: as the model says, or else 1."""
    min_p: float | None = None  # type: ignore[assignment]
    """Draw from the tokens that are this fraction as likely as the likeliest. None: as the model says, or else 0."""
    repetition_penalty: float | None = None  # type: ignore[assignment]
    """Above 1, makes each token that the text has had less likely. None: as the model says, or else 1."""
    chat: bool = False
    """Hold a conversation: each prompt is a turn of yours, and with none, so is each line that you type."""
    system: str | None = None
    """With --chat, the system message."""
    json: bool = False
    """Print one JSON object a prompt, with prompt, text, token_ids and finish_reason."""


def run(arguments: list[str]) -> None:
    flags = parse(Flags, "generate", arguments)
    settings = {field.name: getattr(flags, field.name) for field in dataclasses.fields(Sampling)}
    settings = {name: value for name, value in settings.items() if value is not None}
    settings["stop"] = [stop for group in flags.stop for stop in group]
    updated(Sampling(), settings)  # refuses a wrong value before the model is opened
    prompts = [prompt for group in flags.prompt for prompt in group]
    if flags.system and not flags.chat:
        raise UserError("--system is a message in a conversation. Add --chat.")
    if not prompts and not flags.chat:
        raise UserError('There is no prompt. Give --prompt "some text", or --prompt "" for the start of a document.')

    flags.start_jax()

    from jaxlm.convert.loading import instantiate
    from jaxlm.inference.generation import Conversation, complete, encode_prompts

    stored = flags.open()
    sampling = updated(Sampling(), stated_sampling(stored.generation_config) | settings)
    tokenizer = stored.require_tokenizer(flags.model)
    encode_prompts(stored.config, tokenizer, prompts)  # refuses a long prompt before the weights are read
    with busy("Loading the weights"):
        model = instantiate(stored, flags.model, flags.precision, keep_values=False)

    if flags.chat:
        conversation = Conversation(model, tokenizer, flags.system)
        for prompt in prompts or _typed():
            reply = conversation.reply(prompt, sampling, None if flags.json else lambda _, text: _show(text))
            print(json.dumps(dataclasses.asdict(reply)) if flags.json else "", flush=True)
    elif flags.json:
        for completion in complete(model, tokenizer, prompts, sampling):
            print(json.dumps(dataclasses.asdict(completion)))
    elif len(prompts) == 1:
        _show(prompts[0])
        complete(model, tokenizer, prompts, sampling, on_text=lambda _, text: _show(text))
        _show("\n")
    else:
        with busy("Generating"):
            completions = complete(model, tokenizer, prompts, sampling)
        _show("\n\n".join(one.prompt + one.text for one in completions) + "\n")


def _typed() -> Iterator[str]:
    if at_terminal := sys.stdin.isatty():
        print("Ctrl-D ends the conversation.", file=sys.stderr)
    if is_edited := at_terminal and sys.stdout.isatty():
        import readline  # noqa: F401 - it gives `input` line editing and a history
    while True:
        print("> " if at_terminal and not is_edited else "", end="", file=sys.stderr, flush=True)
        try:
            line = input("> " if is_edited else "").strip()
        except EOFError:
            return
        if line:
            yield line


def _show(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
