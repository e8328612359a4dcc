"""Rewrites the tables in docs/configuration.md from the config's own docstrings."""

import ast
import dataclasses
import inspect
import itertools
import re
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from jaxlm.config import Config, Stage

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARK = "<!-- scripts/document_config.py writes the rest of this page. -->\n"


def tables() -> str:
    page = _table("Top level", Config)
    for field in dataclasses.fields(Config):
        if dataclasses.is_dataclass(field.type):
            page += _table(f"`{field.name}`", field.type)
    return page + _table("Each of `stages`", Stage)


def _table(title: str, section: Any) -> str:
    table = f"\n## {title}\n\n{section.__doc__}\n\n| Field | Default | Meaning |\n|---|---|---|\n"
    docstrings = _field_docstrings(section)
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            continue
        default = _describe_default(field, getattr(section(), field.name))
        meaning = re.sub(r"(?<!\S)--[\w.-]*\w", r"`\g<0>`", docstrings[field.name])  # marks flags as code
        table += f"| `{field.name}` | {default} | {meaning} |\n"
    return table


def _field_docstrings(section: Any) -> dict[str, str]:
    """Python does not keep the string below a field, so it is read from the source."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    docstrings = {}
    for node, below in itertools.pairwise(ast.iter_child_nodes(definition)):
        if isinstance(node, ast.AnnAssign) and isinstance(below, ast.Expr):
            docstrings[ast.unparse(node.target)] = " ".join(ast.literal_eval(below.value).split())  # a row is one line
    return docstrings


def _describe_default(field: dataclasses.Field, default: object) -> str:
    if isinstance(default, tuple):
        return f"`{list(default)}`"
    if get_origin(field.type) is Literal:
        others = ", ".join(f"`{choice}`" for choice in get_args(field.type) if choice != default)
        return f"`{default}`, or {others}"
    return f"`{default}`"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + tables())
