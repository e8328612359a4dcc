"""The source `builtin`: English text that comes with Python, so that a first run needs no download."""

import ast
import contextlib
import hashlib
import json
import logging
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from jaxlm.errors import UserError
from jaxlm.files import cache_root, write_bytes

log = logging.getLogger(__name__)

_NOT_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3", "encodings", "pydoc_data"}


def builtin_jsonl() -> bytes:
    """The prose in the language reference and in the standard library's docstrings, as JSON Lines."""
    python = hashlib.sha256(f"{sys.version} {sysconfig.get_path('stdlib')}".encode()).hexdigest()[:16]
    file = cache_root() / "builtin" / f"{python}.jsonl"
    with contextlib.suppress(OSError):
        return file.read_bytes()
    log.info("Collecting the text of Python's documentation.")
    content = _collected()
    with contextlib.suppress(OSError, UserError):  # the cache only saves a few seconds
        write_bytes(file, content)
    return content


def _collected() -> bytes:
    seen: set[str] = set()
    texts = []
    for text in (*_topics(), *sorted(_docstrings())):
        paragraphs = [paragraph for paragraph in _prose(text) if paragraph not in seen]
        seen.update(paragraphs)
        if paragraphs:
            texts.append("\n\n".join(paragraphs))
    if not texts:
        raise UserError("This Python installation has no documentation to read. Give --data.train a text file.")
    # In the order of their hashes, any stretch is a fair sample of the rest.
    lines = (json.dumps({"text": text.encode(errors="replace").decode()}).encode() + b"\n" for text in texts)
    return b"".join(sorted(lines, key=lambda line: hashlib.sha256(line).digest()))


def _prose(text: str) -> Iterator[str]:
    """The paragraphs that are sentences, each on one line. Code, tables and signatures are left out."""
    for paragraph in re.split(r"\n\s*\n", text):
        words = paragraph.split()
        plain = sum(word.strip(".,;:").isalpha() for word in words)
        if len(words) >= 6 and plain >= 0.8 * len(words):
            yield " ".join(words)


def _topics() -> list[str]:
    try:
        from pydoc_data.topics import topics
    except ImportError:  # slim distributions leave it out
        return []
    return list(topics.values())


def _docstrings() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    packages = [entry for entry in library.iterdir() if entry.is_dir() and entry.name not in _NOT_PROSE]
    for file in (*library.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))):
        if _NOT_PROSE.isdisjoint(file.relative_to(library).parts):
            try:
                with warnings.catch_warnings(action="ignore"):
                    module = ast.parse(file.read_bytes())
            except (OSError, SyntaxError):
                continue
            yield from _docstrings_under(module)


def _docstrings_under(node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    yield ast.get_docstring(node) or ""
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _docstrings_under(child)
