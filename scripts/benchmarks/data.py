"""Times tokenizing against the bare `tokenizers` library, and the loader on a warm cache, at several corpus sizes."""

import functools
import itertools
import json
import logging
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import rich.console
import rich.table

from benchmarks.processes import Contender, Work, in_fresh_process, race, without_warmup
from jaxlm.config import DataConfig
from jaxlm.data.builtin import builtin_jsonl
from jaxlm.data.cache import TokenCache
from jaxlm.data.corpus import Corpus
from jaxlm.data.parts import parts
from jaxlm.data.prefill import prefill
from jaxlm.data.sources import open_sources
from jaxlm.tokenizer.loading import load_tokenizer

_DOCUMENT_CHARACTERS = 3500  # about Cosmopedia's
_RACE_MEGABYTES = 12
_BATCH_SIZE = 64


def compare(
    megabytes: tuple[int, ...] = (100, 1000), tokenizer: str = "HuggingFaceTB/SmolLM2-135M", text: Path | None = None
) -> None:
    """Measures the token cache and the loader on JSON Lines files made by repeating a text.

    Args:
        megabytes: The sizes of the files.
        tokenizer: A folder or a Hub id with a tokenizer.json.
        text: A UTF-8 text file. The default is the text that comes with jaxlm.
    """
    documents = cut_documents(text)
    output = rich.console.Console(width=125)
    with tempfile.TemporaryDirectory() as folder:
        load_tokenizer(tokenizer).save(Path(folder, "tokenizer"))
        config = _write_corpus(Path(folder), documents, _RACE_MEGABYTES)
        contenders = {
            "jaxlm, file to cache": Contender(functools.partial(_file_to_cache, config)),
            "tokenizers, strings to ids": Contender(functools.partial(_bare, config)),
        }
        speeds = {}
        for name, laps in race(contenders, turns=3).items():
            speeds[name] = statistics.median(lap.result / lap.seconds for lap in without_warmup(laps))
        for name, speed in speeds.items():
            output.print(f"{name}: {speed / 1e6:.2f}M tokens/s, {speed / speeds['tokenizers, strings to ids']:.0%}")

        columns = ("MB", "tokens", "tokenizing s", "s / 100 MB", "peak heap MB", "loader tokens/s", "resume ms")
        table = rich.table.Table(*columns, caption="Resume: to the first batch, at steps 10, 1,000 and 100,000.")
        for size in megabytes:
            config = _write_corpus(Path(folder), documents, size)
            tokens, seconds, heap = in_fresh_process(_tokenize, config)
            speed, resumes = in_fresh_process(_load, config)
            cells = (f"{tokens:,}", f"{seconds:.1f}", f"{100 * seconds / size:.1f}", f"{heap / 1e6:.0f}")
            table.add_row(str(size), *cells, f"{speed / 1e6:.0f}M", ", ".join(f"{1000 * s:.0f}" for s in resumes))
        output.print(table)


def cut_documents(text: Path | None) -> list[str]:
    if text:
        prose = text.read_text()
    else:
        records = map(json.loads, builtin_jsonl().splitlines())
        prose = "\n\n".join(record["text"] for record in records)
    return [prose[start : start + _DOCUMENT_CHARACTERS] for start in range(0, len(prose), _DOCUMENT_CHARACTERS)]


def tokenize_bare(folder: str, texts: list[str]) -> Callable[[], int]:
    """Returns a function that tokenizes the texts with the `tokenizers` library alone, and counts the tokens."""
    import tokenizers

    backend = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    batches = [texts[start : start + 1000] for start in range(0, len(texts), 1000)]

    def count_tokens() -> int:
        count = 0
        for batch in batches:
            count += sum(len(encoding.ids) for encoding in backend.encode_batch_fast(batch))
        return count

    return count_tokens


def _write_corpus(folder: Path, documents: list[str], megabytes: int) -> DataConfig:
    lines = itertools.cycle(json.dumps({"text": document}).encode() + b"\n" for document in documents)
    with (folder / "corpus.jsonl").open("wb") as file:
        while file.tell() < megabytes * 10**6:
            file.write(next(lines))
    return DataConfig(train=(file.name,), seq_len=2048, tokenizer=f"{folder}/tokenizer", cache_dir=f"{folder}/cache")


def _fill(config: DataConfig, cache: TokenCache) -> int:
    source = open_sources(config, {}).train[0]
    return prefill(source.name, parts(source), cache, None, 0, 1)["tokens"]


def _file_to_cache(config: DataConfig) -> Work:
    tokenizer = load_tokenizer(config.tokenizer)
    parent = Path(config.tokenizer).parent
    return Work(lambda: _fill(config, TokenCache(tempfile.mkdtemp(dir=parent), tokenizer)), _heap)


def _bare(config: DataConfig) -> Work:
    texts = [json.loads(line)["text"] for line in Path(config.train[0]).read_text().splitlines()]
    return Work(tokenize_bare(config.tokenizer, texts), _heap)


def _tokenize(config: DataConfig) -> tuple[int, float, int]:
    """Fills the cache. Returns the number of tokens, the seconds that it took, and the peak heap."""
    heaps = [0]

    def watch() -> None:
        while True:
            heaps.append(_heap())
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    cache = TokenCache(config.cache_dir, load_tokenizer(config.tokenizer))
    start = time.perf_counter()
    tokens = _fill(config, cache)
    return tokens, time.perf_counter() - start, max(heaps)


def _load(config: DataConfig) -> tuple[float, list[float]]:
    """Returns the loader's tokens/s, and the seconds to the first batch after a resume at each of three steps."""
    tokenizer = load_tokenizer(config.tokenizer)

    def seconds(step: int, steps: int) -> float:
        start = time.perf_counter()
        with (
            Corpus(config, open_sources(config, {}), tokenizer, seed=0) as corpus,
            corpus.batches(step * _BATCH_SIZE, (step + steps) * _BATCH_SIZE, _BATCH_SIZE) as batches,
        ):
            assert sum(1 for _ in batches) == steps
        return time.perf_counter() - start

    logging.getLogger("jaxlm").setLevel(logging.ERROR)  # hides the warning that the data repeats
    speed = 2000 * _BATCH_SIZE * config.seq_len / seconds(0, 2000)
    resumes = []
    for step in (10, 1000, 100_000):
        resumes.append(statistics.median(seconds(step, 1) for _ in range(5)))
    return speed, resumes


def _heap() -> int:
    """The resident memory, without the mapped files."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)
