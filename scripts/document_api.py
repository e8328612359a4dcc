"""Rewrites docs/api.md and docs/formats.md from the docstrings, and the code in docs/extending.md from examples/."""

import importlib
import inspect
import re
from collections.abc import Callable
from pathlib import Path

import jaxlm
from jaxlm import nn
from jaxlm.models.base import LanguageModel
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.training.run import Run

ROOT = Path(__file__).parents[1]
MARK = "<!-- scripts/document_api.py writes the rest of this page. -->\n"

# A link to an example that ends in a colon, and the block of code after it.
_QUOTED_EXAMPLE = re.compile(r"(?s)(?P<opening>\(\.\./(?P<file>examples/\w+\.py)\):\n\n```python\n).*?```")

_MEMBERS = {
    "model": (LanguageModel, ["__call__", "logits"]),
    "tokenizer": (Tokenizer, ["encode", "decode"]),
    "run": (Run, ["step", "model", "tokenizer", "log", "history", "stop"]),
}

_FORMATS_INTRODUCTION = (
    "This page is for looking things up. It has the exact rules and limits of each kind of file that jaxlm reads or\n"
    "writes. Each part is the description of the module that handles that format, and begins with a link to its code."
)
_FORMATS = {
    "Data files": [
        "jaxlm.data.readers.documents",
        "jaxlm.data.readers.text",
        "jaxlm.data.readers.token_files",
    ],
    "Remote files": ["jaxlm.data.readers.files"],
    "Tokenizers": ["jaxlm.tokenizer.loading"],
    "Chats": ["jaxlm.data.tasks.chats", "jaxlm.tokenizer.messages", "jaxlm.tokenizer.chat"],
    "Preferences": ["jaxlm.data.tasks.pairs"],
    "Prompts": ["jaxlm.data.prompts", "jaxlm.inference.answer_file", "jaxlm.data.tasks.prompts"],
    "Scorers": ["jaxlm.inference.scorers"],
    "Hugging Face": ["jaxlm.convert.hf"],
    "Extending and trimming a tokenizer": ["jaxlm.tokenizer.resizing"],
    "PEFT": ["jaxlm.convert.adapters"],
    "GGUF": ["jaxlm.convert.gguf", "jaxlm.convert.gguf_architectures", "jaxlm.convert.gguf_vocabulary"],
    "PyTorch files": ["bridge.checkpoints", "bridge.files.torch_files", "jaxlm.convert.to_torch"],
    "PyTorch optimizers": ["bridge.optimizers", "bridge.schedulers"],
    "The run folder": ["jaxlm.runs.folder"],
    "The token cache": ["jaxlm.data.cache", "jaxlm.data.chunks"],
}


def public_objects() -> dict[str, dict[str, Callable | property]]:
    """Returns the objects under each heading of docs/api.md, by the names that a user writes."""
    objects = {"`jaxlm`": {f"jaxlm.{name}": getattr(jaxlm, name) for name in jaxlm.__all__}}
    for owner, (kind, names) in _MEMBERS.items():
        objects[f"A {owner}"] = {f"{owner}.{name}".removesuffix(".__call__"): getattr(kind, name) for name in names}
    return objects | {"`jaxlm.nn`": {f"nn.{name}": getattr(nn, name) for name in nn.__all__}}


def list_parameters(value: Callable | property) -> list[inspect.Parameter] | None:
    """Returns the parameters without their annotations, or None for an object that a user does not call."""
    if isinstance(value, property) or value is jaxlm.UserError:
        return None
    if inspect.isclass(value) and not issubclass(value, tuple):  # Flax's metaclass hides a module's signature
        value = inspect.getattr_static(value, "__init__")
    parameters = [parameter for parameter in inspect.signature(value).parameters.values() if parameter.name != "self"]
    return [parameter.replace(annotation=parameter.empty) for parameter in parameters]


def render_pages() -> dict[Path, str]:
    api = ROOT / "docs/api.md"
    extending = ROOT / "docs/extending.md"
    return {
        api: api.read_text().partition(MARK)[0] + MARK + _describe_interface(),
        ROOT / "docs/formats.md": _describe_formats(),
        extending: _QUOTED_EXAMPLE.sub(_quote_example, extending.read_text()),
    }


def _describe_interface() -> str:
    page = ""
    for heading, objects in public_objects().items():
        page += f"\n## {heading}\n"
        for name, value in objects.items():
            page += _describe(name, value)
    return page


def _describe(name: str, value: Callable | property) -> str:
    parameters = list_parameters(value)
    signature = "" if parameters is None else str(inspect.Signature(parameters))
    text = inspect.cleandoc(value.__doc__ or "").replace("Args:\n", "").replace("Returns:\n   ", "Returns:")
    text = re.sub(r"\n {8}", " ", text)  # joins the lines that describe one argument
    text = re.sub(r"(?m)^ {4}([*\w]+): ", r"- `\1`: ", text)  # makes each argument an item of a list
    return f"\n### {name}\n\n`{name}{signature}`\n\n{text}\n"


def _describe_formats() -> str:
    page = f"# Formats\n\n{_FORMATS_INTRODUCTION}\n\n{MARK}"
    for heading, modules in _FORMATS.items():
        page += f"\n## {heading}\n"
        for name in modules:
            source = f"{name.replace('.', '/')}.py"
            summary, _, details = (inspect.getdoc(importlib.import_module(name)) or "").partition("\n\n")
            page += f"\n**[`{Path(source).name}`](../{source}).** {summary}\n\n{details}\n"
    return page


def _quote_example(match: re.Match[str]) -> str:
    _, _docstring, code = (ROOT / match["file"]).read_text().split('"""', 2)
    return f"{match['opening']}{code.lstrip()}```"


if __name__ == "__main__":
    for page, content in render_pages().items():
        page.write_text(content)
