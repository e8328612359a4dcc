"""`jaxlm generate --input` writes a JSON line for each record of a file, and continues an output that was interrupted.

A line has the record's own columns, and `answer`. If the record has a column of that name, it becomes
`original_answer`. A hidden file beside the output records the model and the settings, so that the answers of two
models are never mixed.
"""

import dataclasses
import hashlib
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from jaxlm.config.sections import Sampling
from jaxlm.config.values import plain
from jaxlm.console import make_bar
from jaxlm.data.prompts import Prompt, PromptReader
from jaxlm.data.readers.files import DataFile
from jaxlm.data.sources import Source
from jaxlm.errors import UserError
from jaxlm.files import as_json_values, json_bytes, json_line, read_json_if_any, write_bytes
from jaxlm.inference.answering import Answer, answer_prompts, warn_of_cut_answers
from jaxlm.models.base import LanguageModel
from jaxlm.models.weights import weights_of
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

_HASHED_VALUES_OF_A_WEIGHT = 1024
_START_AGAIN = "Choose another --output, or add --fresh to replace it."


def answer_file(
    load_model: Callable[[], LanguageModel],
    tokenizer: Tokenizer,
    reader: PromptReader,
    source: Source,
    sampling: Sampling,
    output: Path | None,
    fresh: bool,
) -> None:
    """Without an `output`, the lines go to stdout. Every record is checked before the model is loaded."""
    if output:
        check_output(output, [source])
    total = sum(1 for _ in reader.read(source))
    if not total:
        raise UserError(f"{source.readings[0].file.location} holds no prompt. Give --input a file that has some.")
    if output is None:
        _write_answers(load_model(), tokenizer, reader.read(source), sampling, sys.stdout.buffer, 0, total)
        return

    done = 0
    size = 0
    if output.exists() and not fresh:
        done, size = _find_finished_lines(output, reader.read(source))
    model = load_model()
    settings_file = output.with_name(f".{output.name}.settings")
    settings = {"model": _fingerprint(model), "prompt format": _identify_format(reader, source), "sampling": sampling}
    if done:
        _require_same_settings(output, read_json_if_any(settings_file), plain(settings))
        log.info("%s already has %s of the %s answers.", output, f"{done:,}", f"{total:,}")

    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("ab") as stream:
        stream.truncate(size)  # drops a line that was cut off or, under --fresh, all of them
        write_bytes(settings_file, json_bytes(plain(settings)))
        _write_answers(model, tokenizer, reader.read(source), sampling, stream, done, total)
    log.info("%s has all %s answers.", output, f"{total:,}")


def check_output(output: Path, sources: Iterable[Source]) -> None:
    """Refuses a file for answers that is also an input, or whose name promises another format than JSON Lines."""
    file = DataFile(str(output), "")
    if file.format in ("csv", "tsv", "parquet", "arrow") or file.name.name != output.name:
        raise UserError(f"The answers are written as JSON Lines, so {output} has the wrong suffix. End it in .jsonl.")
    for source in sources:
        if any(Path(reading.file.location).resolve() == output.resolve() for reading in source.readings):
            raise UserError(f"{output} is also read as input. Write the answers to another file.")


def format_answer(answer: Answer, **more: object) -> dict[str, Any]:
    """Returns an answer's line of output. An own column that has the name of an added one is renamed."""
    added = {"answer": answer.completion.text, **more}
    return _own_columns(answer.prompt, added) | added


def _own_columns(prompt: Prompt, added: Mapping[str, object]) -> dict[str, Any]:
    columns = {}
    for name, value in as_json_values(prompt.columns).items():
        if name in added:
            while name in added or name in prompt.columns:
                name = f"original_{name}"
        columns[name] = value
    return columns


def _write_answers(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Iterable[Prompt],
    sampling: Sampling,
    stream: BinaryIO,
    done: int,
    total: int,
) -> None:
    cut = 0
    with make_bar() as bar:
        task = bar.add_task("Answering", total=total, completed=done)
        for answer in answer_prompts(model, tokenizer, prompts, sampling, skip=done):
            stream.write(json_line(format_answer(answer)))
            stream.flush()
            cut += answer.completion.finish_reason == "length"
            bar.advance(task)
    warn_of_cut_answers(cut, total - done, sampling)


def _find_finished_lines(output: Path, prompts: Iterator[Prompt]) -> tuple[int, int]:
    """Returns the number and the bytes of the output's whole lines. Each must answer the record at its place."""
    count = 0
    size = 0
    with output.open("rb") as stream:
        for line in stream:
            prompt = next(prompts, None)
            if prompt is None or not _answers_record(line, prompt):
                raise UserError(
                    f"{output} exists, and its line {count + 1} does not answer record {count + 1} of this input. "
                    + _START_AGAIN
                )
            if line.endswith(b"\n"):
                count += 1
                size += len(line)
    return count, size


def _answers_record(line: bytes, prompt: Prompt) -> bool:
    """Whether the line begins with the record's columns and an answer. A last line may end anywhere."""
    without_answer = json_line(_own_columns(prompt, {"answer": ""}) | {"answer": ""})
    start = without_answer.removesuffix(b'"}\n')
    return line.startswith(start) or start.startswith(line)


def _require_same_settings(output: Path, stored: Mapping[str, object], settings: Mapping[str, object]) -> None:
    if not stored:
        raise UserError(f"{output} holds answers, but nothing records which model gave them. {_START_AGAIN}")
    for name, value in settings.items():
        if stored.get(name) != value:
            raise UserError(f"{output} holds answers that were made with another {name}. {_START_AGAIN}")


def _fingerprint(model: LanguageModel) -> str:
    """Hashes the config and the start of each weight. Rounding those to bf16 makes it the same on most devices."""
    digest = hashlib.sha256(repr(sorted(dataclasses.asdict(model.config).items())).encode())
    for _, weight in sorted(weights_of(model).items()):
        values = np.asarray(weight.ravel()[:_HASHED_VALUES_OF_A_WEIGHT])
        digest.update(values.astype(ml_dtypes.bfloat16).tobytes())
    return digest.hexdigest()


def _identify_format(reader: PromptReader, source: Source) -> str:
    """The first prompt's ids change with the tokenizer, the template, the system message and the choice of columns."""
    return hashlib.sha256(repr(next(reader.read(source)).ids).encode()).hexdigest()
