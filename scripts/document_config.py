"""Rewrites the tables in docs/configuration.md from the config's own docstrings."""

import ast
import dataclasses
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from jaxlm.config import Config, Stage

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARK = "<!-- scripts/document_config.py writes the rest of this page. -->\n"


def tables() -> str:
    sections = {field.name: field.type for field in dataclasses.fields(Config) if dataclasses.is_dataclass(field.type)}
    kinds = {"Top level": Config, **{f"`{name}`": kind for name, kind in sections.items()}, "Each of `stages`": Stage}
    return "".join(
        f"\n## {title}\n\n{kind.__doc__}\n\n| Field | Default | Meaning |\n|---|---|---|\n{''.join(_rows(kind))}"
        for title, kind in kinds.items()
    )


def _rows(kind: Any) -> Iterator[str]:
    (definition,) = ast.parse(inspect.getsource(kind)).body
    meanings = {
        ast.unparse(field.target): ast.literal_eval(below.value)
        for field, below in itertools.pairwise(ast.iter_child_nodes(definition))
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }
    for field in dataclasses.fields(kind):
        if not dataclasses.is_dataclass(field.type):
            default = getattr(kind(), field.name)
            shown = f"`{list(default) if isinstance(default, tuple) else default}`"
            if get_origin(field.type) is Literal:
                shown += f", or {', '.join(f'`{x}`' for x in get_args(field.type) if x != default)}"
            meaning = re.sub(r"(?<!\S)--[\w.-]*\w", r"`\g<0>`", meanings[field.name])
            yield f"| `{field.name}` | {shown} | {meaning} |\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + tables())
