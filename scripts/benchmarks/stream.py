"""Streams a data set from a local stand-in for the Hub, which has the Hub's latency and its limit on requests."""

import contextlib
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet

from benchmarks.data import cut_documents, tokenize_bare
from benchmarks.processes import in_fresh_process
from jaxlm.config import DataConfig
from jaxlm.data.cache import Catalog, TokenCache
from jaxlm.data.corpus import Corpus
from jaxlm.data.parts import parts
from jaxlm.data.prefill import prefill
from jaxlm.data.sources import Pins, open_sources
from jaxlm.tokenizer.loading import load_tokenizer

_SOURCE = "hf:HuggingFaceTB/smollm-corpus:cosmopedia-v2"
_ROW_GROUP = 1000  # as in that data set
_SEQ_LEN = 2048
_WINDOW = 2**21
_TURNS = 3


def measure(
    megabytes: int = 200, shards: int = 2, tokenizer: str = "HuggingFaceTB/SmolLM2-135M", text: Path | None = None
) -> None:
    """Measures a stream's speed and requests, and a resume on a new disk.

    Args:
        megabytes: The size of the text in each shard.
        shards: The number of Parquet files.
        tokenizer: A folder or a Hub id with a tokenizer.json.
        text: A UTF-8 text file to repeat. The default is the text that comes with jaxlm.
    """
    documents = cut_documents(text)
    texts = list(itertools.islice(itertools.cycle(documents), megabytes * 10**6 // len(documents[0])))
    with tempfile.TemporaryDirectory() as folder:
        load_tokenizer(tokenizer).save(Path(folder, "tokenizer"))
        table = pyarrow.table({"prompt": [text[::3] for text in texts], "text": texts})
        for shard in range(shards):
            file = Path(folder, f"train-{shard:05d}.parquet")
            pyarrow.parquet.write_table(table, file, row_group_size=_ROW_GROUP, use_dictionary=False)
        with _serve(folder) as count_requests:
            pins = in_fresh_process(_list_files)
            # Each stream is compared with the bare library's speed just before it and just after it.
            bare = [in_fresh_process(_time_bare, folder, texts)]
            shares = []
            for _ in range(_TURNS):
                earlier = count_requests()
                tokens, seconds, catalog = in_fresh_process(_stream, folder, pins)
                requests = count_requests() - earlier
                bare.append(in_fresh_process(_time_bare, folder, texts))
                shares.append(tokens / seconds / statistics.mean(bare[-2:]))
            print(f"tokenizers alone: {statistics.median(bare) / 1e6:.2f}M tokens/s")
            print(f"The stream: {statistics.median(shares):.0%} of that ({min(shares):.0%} to {max(shares):.0%})")
            row_groups = shards * math.ceil(len(texts) / _ROW_GROUP)
            print(f"Requests: {requests} for {row_groups} row groups and {tokens:,} tokens")
            for part in (0.1, 0.4, 0.9):
                row = int(part * tokens / _SEQ_LEN)
                earlier = count_requests()
                seconds = in_fresh_process(_resume, folder, pins, catalog, row)
                print(f"A resume at {part:.0%}: {seconds:.1f} s to a batch, {count_requests() - earlier} requests")


@contextlib.contextmanager
def _serve(folder: str) -> Iterator[Callable[[], int]]:
    """Starts the stand-in, and yields a function that returns how many requests it has had."""
    command = [sys.executable, "-m", "tests.data.fake_hub", folder]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        answers = server.stdout

        def count_requests() -> int:
            print(file=server.stdin, flush=True)
            return int(answers.readline())

        variables = {"HF_ENDPOINT": answers.readline().strip(), "HF_HOME": f"{folder}/hub"}
        with mock.patch.dict(os.environ, variables | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}):
            yield count_requests


def _list_files() -> Pins:
    pins: Pins = {}
    open_sources(DataConfig(train=(_SOURCE,)), pins)
    return pins


def _time_bare(folder: str, texts: list[str]) -> float:
    tokenize = tokenize_bare(f"{folder}/tokenizer", texts)
    start = time.perf_counter()
    tokens = tokenize()
    return tokens / (time.perf_counter() - start)


def _stream(folder: str, pins: Pins) -> tuple[int, float, bytes]:
    (source,) = open_sources(DataConfig(train=(_SOURCE,)), pins).train
    cache = TokenCache(tempfile.mkdtemp(dir=folder), load_tokenizer(f"{folder}/tokenizer"))
    start = time.perf_counter()
    tokens = prefill(source.name, parts(source), cache, None, 0, 1)["tokens"]
    return tokens, time.perf_counter() - start, cache.catalog.to_bytes()


def _resume(folder: str, pins: Pins, catalog: bytes, row: int) -> float:
    cache = tempfile.mkdtemp(dir=folder)
    config = DataConfig(train=(_SOURCE,), seq_len=_SEQ_LEN, shuffle_window=_WINDOW, cache_dir=cache)
    tokenizer = load_tokenizer(f"{folder}/tokenizer")
    start = time.perf_counter()
    with Corpus(config, open_sources(config, pins), tokenizer, 0, Catalog(catalog)) as corpus:
        corpus.batch(row, row + 64)
    return time.perf_counter() - start
