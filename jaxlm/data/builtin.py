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

_SKIPPED_FOLDERS = {
    "site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3", "encodings", "pydoc_data",
}  # fmt: skip


def builtin_jsonl() -> bytes:
    """Returns the prose of Python's language reference and of the standard library's docstrings, as JSON Lines."""
    installation = f"{sys.version} {sysconfig.get_path('stdlib')}"
    file = cache_root() / "builtin" / f"{hashlib.sha256(installation.encode()).hexdigest()[:16]}.jsonl"
    with contextlib.suppress(OSError):
        return file.read_bytes()
    log.info("Collecting the text of Python's documentation.")
    content = _collect_jsonl()
    with contextlib.suppress(OSError, UserError):  # the cached copy only saves a few seconds
        write_bytes(file, content)
    return content


def _collect_jsonl() -> bytes:
    seen: set[str] = set()
    lines = []
    for text in (*_read_language_reference(), *sorted(_read_library_docstrings())):
        paragraphs = [paragraph for paragraph in _find_prose(text) if paragraph not in seen]
        seen.update(paragraphs)
        if paragraphs:
            document = "\n\n".join(paragraphs).encode(errors="replace").decode()
            lines.append(json.dumps({"text": document}).encode() + b"\n")
    if not lines:
        raise UserError("This Python installation has no documentation to read. Give --data.train a text file.")
    lines.sort(key=lambda line: hashlib.sha256(line).digest())  # a fixed shuffle, so any slice is a fair sample
    return b"".join(lines)


def _find_prose(text: str) -> Iterator[str]:
    """Yields the paragraphs that consist of sentences, each as one line. Code, tables and signatures are left out."""
    for paragraph in re.split(r"\n\s*\n", text):
        words = paragraph.split()
        ordinary_words = sum(word.strip(".,;:").isalpha() for word in words)
        if len(words) >= 6 and ordinary_words >= 0.8 * len(words):
            yield " ".join(words)


def _read_language_reference() -> list[str]:
    try:
        from pydoc_data.topics import topics
    except ImportError:  # slim distributions leave it out
        return []
    return list(topics.values())


def _read_library_docstrings() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    files = list(library.glob("*.py"))
    for package in library.iterdir():
        if package.is_dir() and package.name not in _SKIPPED_FOLDERS:
            files.extend(package.rglob("*.py"))
    for file in files:
        if _SKIPPED_FOLDERS.intersection(file.relative_to(library).parts):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                module = ast.parse(file.read_bytes())
        except (OSError, SyntaxError):
            continue
        yield from _walk_docstrings(module)


def _walk_docstrings(node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    yield ast.get_docstring(node) or ""
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _walk_docstrings(child)
