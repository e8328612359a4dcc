"""Scores a model on any source."""

import dataclasses
import logging
from collections.abc import Iterator

import rich.progress

from jaxlm.config import DataConfig, ParallelConfig
from jaxlm.console import console
from jaxlm.data.batch import Batch
from jaxlm.data.sources import open_sources
from jaxlm.data.tasks import open_corpus
from jaxlm.inference.scoring import score
from jaxlm.models.base import LanguageModel
from jaxlm.parallel.devices import select_devices
from jaxlm.parallel.mesh import make_mesh
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)


def rows_at_a_time(length: int) -> int:
    """Enough to fill a device, and few enough for any."""
    return max((2048 if select_devices(ParallelConfig())[0].platform == "cpu" else 16384) // length, 1)


def evaluate_data(
    model: LanguageModel, tokenizer: Tokenizer, data: DataConfig, most_rows: int | None
) -> dict[str, dict[str, float]]:
    """The metrics of each of `data.validation`'s sets, by name."""
    sources = dataclasses.replace(open_sources(dataclasses.replace(data, train=()), {}), train=[])
    mesh = make_mesh(select_devices(ParallelConfig())[:1])
    kind = {"causal": model.config.causal, "prompted": model.prompt is not None}
    with open_corpus(data, sources, tokenizer, 0, **kind) as corpus:

        def batches(name: str, rows: list, counts: list[int]) -> Iterator[Batch]:
            size = min(rows_at_a_time(data.seq_len), len(rows))
            shown = {"console": console, "transient": True, "disable": not console.is_terminal}
            for first in rich.progress.track(range(0, len(rows), size), name, **shown):  # type: ignore[arg-type]
                yield (batch := corpus.pack(rows[first : first + size], size))
                counts.append(int(batch.weights.sum()))

        results = {}
        for name, (rows, text_bytes) in corpus.validation_sets(most_rows).items():
            log.info("Scoring %d row(s) of %s.", len(rows), name)
            counts: list[int] = []
            results[name] = score(model, batches(name, rows, counts), mesh, text_bytes) | {"targets": sum(counts)}
    return results
