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

_MEMBERS = {
    "model": (LanguageModel, ["__call__", "logits"]),
    "tokenizer": (Tokenizer, ["encode", "decode"]),
    "run": (Run, ["step", "model", "tokenizer", "log", "history", "stop"]),
}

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
    "Hugging Face": ["jaxlm.convert.hf"],
    "PEFT": ["jaxlm.convert.adapters"],
    "GGUF": ["jaxlm.convert.gguf", "jaxlm.convert.gguf_vocabulary"],
    "PyTorch files": ["bridge.checkpoints", "bridge.files.torch_files", "jaxlm.convert.to_torch"],
    "PyTorch optimizers": ["bridge.optimizers", "jaxlm.convert.schedulers"],
    "The run folder": ["jaxlm.runs.folder"],
    "The token cache": ["jaxlm.data.cache", "jaxlm.data.chunks"],
}


def public_objects() -> dict[str, dict[str, Callable | property]]:
    """By heading, and by the name that a user writes."""
    objects = {"`jaxlm`": {f"jaxlm.{name}": getattr(jaxlm, name) for name in jaxlm.__all__}}
    for owner, (kind, names) in _MEMBERS.items():
        objects[f"A {owner}"] = {f"{owner}.{name}".removesuffix(".__call__"): getattr(kind, name) for name in names}
    return objects | {"`jaxlm.nn`": {f"nn.{name}": getattr(nn, name) for name in nn.__all__}}


def list_parameters(value: Callable | property) -> list[inspect.Parameter] | None:
    """Without annotations. None for what is not called."""
    if isinstance(value, property) or value is jaxlm.UserError:
        return None
    is_module = inspect.isclass(value) and not issubclass(value, tuple)
    signature = inspect.signature(inspect.getattr_static(value, "__init__") if is_module else value)
    return [x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"]


def render_pages() -> dict[Path, str]:
    api, extending = ROOT / "docs/api.md", ROOT / "docs/extending.md"
    sections = (
        f"\n## {heading}\n" + "".join(_describe(name, value) for name, value in objects.items())
        for heading, objects in public_objects().items()
    )
    return {
        api: api.read_text().partition(MARK)[0] + MARK + "".join(sections),
        ROOT / "docs/formats.md": _describe_formats(),
        extending: re.sub(r"(?s)(\(\.\./(examples/\w+\.py)\):\n\n```python\n).*?```", _quote, extending.read_text()),
    }


def _describe(name: str, value: Callable | property) -> str:
    parameters = list_parameters(value)
    signature = "" if parameters is None else str(inspect.Signature(parameters))
    text = inspect.cleandoc(value.__doc__ or "").replace("Args:\n", "").replace("Returns:\n   ", "Returns:")
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"(?m)^ {4}([*\w]+): ", r"- `\1`: ", text)
    return f"\n### {name}\n\n`{name}{signature}`\n\n{text}\n"


def _describe_formats() -> str:
    page = f"# Formats\n\nWhat jaxlm reads and writes, as the module for each format describes it.\n\n{MARK}"
    for heading, modules in _FORMATS.items():
        page += f"\n## {heading}\n"
        for name in modules:
            source = f"{name.replace('.', '/')}.py"
            page += f"\n[`{source}`](../{source}): {inspect.getdoc(importlib.import_module(name))}\n"
    return page


def _quote(match: re.Match[str]) -> str:
    """An example, less its docstring."""
    code = (ROOT / match[2]).read_text().split('"""', 2)[2].lstrip()
    return f"{match[1]}{code}```"


if __name__ == "__main__":
    for page, content in render_pages().items():
        page.write_text(content)
