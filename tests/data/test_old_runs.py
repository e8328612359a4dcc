"""A run that jaxlm 0.1 or 0.2 began keeps its rows. If a file was misread then, it goes on with a warning."""

import hashlib
import json
import shutil

import numpy as np
import pytest

from jaxlm import UserError
from jaxlm.config import DataConfig
from jaxlm.data.cache import Catalog
from jaxlm.data.corpus import Corpus
from jaxlm.data.readers.text import EndTokens
from jaxlm.data.sources import open_sources
from tests import helpers
from tests.data.runs import WORDS, chat, read_run, words, write_words


def write_stages(folder, task):
    """Returns settings that pool, mix and cut the same three files in three ways."""
    if task == "text":
        a, b, c = (write_words(folder / f"{start}.txt", start, start + 2000) for start in (3, 2003, 4003))
    else:
        a, b, c = (helpers.write_records(folder / f"{n}.jsonl", map(chat, range(n, n + 90))) for n in (3, 103, 203))
    stages = [
        {"steps": 9},
        {"steps": 9, "settings": {"data.train": [f"{a}@1", f"{b}@3"]}},
        {"steps": 60, "settings": {"data.train": [f"{b}@1", f"{c}@1"]}},
        {"steps": 9, "settings": {"data.seq_len": 32}},
    ]
    return {"data": {"task": task, "train": [a, b, c], "shuffle_window": 256}, "stages": stages}


@pytest.mark.parametrize(
    ("task", "rules", "digest"),
    [
        ("text", 1, "b88c91530f5a"),
        ("text", 2, "d214b627ad81"),
        ("text", 3, "8496ad278aab"),
        ("chat", 1, "66897ed033d9"),
        ("chat", 2, "ef3da6efe02c"),
        ("chat", 3, "29216fb89ace"),
    ],
)
def test_the_rows_of_each_format_version_are_frozen(tmp_path, task, rules, digest):
    """A checkpoint stores only a position, so any change here would move the data under stored runs."""
    seen = read_run(tmp_path, write_stages(tmp_path, task), seed=1, rules=rules)
    assert hashlib.sha256(json.dumps(seen).encode()).hexdigest()[:12] == digest


@pytest.mark.parametrize(
    ("records", "advice"),
    [
        ([{"input_ids": [5, 6, 7, *[9] * 13]}] * 8, "--data.pad-id 9"),
        ([{"input_ids": list(range(5, 15)), "labels": [-100, -100, *range(7, 15)]}] * 8, "--data.task tokenized"),
        ([{"text": words(3, 90)}, {"review": words(90, 99)}], "'review'"),
    ],
)
def test_data_that_a_new_run_refuses_gives_an_old_run_a_warning(tmp_path, said, records, advice):
    settings = {"data.train": [helpers.write_records(tmp_path / "a.jsonl", records)], "train.epochs": 1}
    with pytest.raises(UserError, match=advice):
        read_run(tmp_path, settings)
    ((trained, _),) = read_run(tmp_path, settings, rules=2)
    assert trained
    assert said().count(advice) == 1


def open_old_run(file, tokenizer, catalog):
    config = DataConfig(train=(str(file),), seq_len=16, cache_dir=str(file.parent / "cache"))
    return Corpus(config, open_sources(config, {}, rules=2), tokenizer, 0, catalog)


def test_an_old_run_keeps_its_place_when_lost_chunks_come_out_differently(tokenizer, tmp_path, monkeypatch):
    file = helpers.write_jsonl(tmp_path / "a.jsonl", [f"{text}<|endoftext|>" for text in helpers.sentences(200)])
    catalog = Catalog()
    with monkeypatch.context() as patch:
        patch.setattr(EndTokens, "mark", lambda self, text, *_: text)  # jaxlm 0.2 trained on the spelling as text
        with open_old_run(file, tokenizer, catalog) as corpus:
            rows = corpus.epoch_rows()
            before = corpus.batch(0, rows)
    assert "<" in tokenizer.decode(before.targets[before.targets != tokenizer.end_id])

    shutil.rmtree(tmp_path / "cache")
    with open_old_run(file, tokenizer, Catalog(catalog.to_bytes())) as corpus:
        assert corpus.epoch_rows() == rows
        after = corpus.batch(0, rows)
    np.testing.assert_array_equal(after.weights, before.weights)
    assert "<" not in tokenizer.decode(after.targets[after.targets != tokenizer.end_id])


@pytest.mark.parametrize("has_catalog", [False, True])
def test_chunks_without_a_checksum_are_tokenized_again(tmp_path, has_catalog):
    file = tmp_path / "a.txt"
    write_words(file, 3, 2000)
    catalog = Catalog()
    with open_old_run(file, WORDS, catalog) as corpus:
        expected = corpus.batch(0, corpus.epoch_rows())
    for chunk in list(tmp_path.rglob("*.npy")):
        np.save(chunk, np.load(chunk) * 0)  # a plain header, as jaxlm 0.1 wrote it, and ids that must not be used
    stored = json.loads(catalog.to_bytes()) if has_catalog else {}
    for part in stored.values():
        part["chunks"] = [[tokens, None, None] for tokens, _, _ in part["chunks"]]
    with open_old_run(file, WORDS, Catalog(json.dumps(stored).encode())) as corpus:
        np.testing.assert_equal(corpus.batch(0, corpus.epoch_rows()), expected)
