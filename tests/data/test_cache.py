import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm
from jaxlm.cli import main
from jaxlm.data import chunks
from jaxlm.tokenizer.loading import train_bpe
from tests import helpers
from tests.data.runs import read_run
from tests.helpers import expected_tokens, open_corpus, sentences, tokens_of, write_jsonl

TEXTS = sentences(300)


def flip_a_bit(file, at):
    content = bytearray(file.read_bytes())
    content[at % len(content)] ^= 1
    file.write_bytes(content)


DAMAGES = [
    os.unlink,
    lambda file: os.truncate(file, file.stat().st_size // 2),
    lambda file: flip_a_bit(file, -9),  # of an id
    lambda file: flip_a_bit(file, 75),  # of the header
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A file that is a part of its own, small ones that share a part, and one long document."""
    folder = tmp_path_factory.mktemp("texts")
    for name, texts in {"a": TEXTS[:200], "b": TEXTS[200:210], "c": TEXTS[210:230]}.items():
        write_jsonl(folder / f"{name}.jsonl", texts)
    (folder / "d.txt").write_text(" ".join(TEXTS[230:]))
    return folder


@pytest.fixture(scope="module")
def all_ids(tokenizer):
    return expected_tokens([*TEXTS[:230], " ".join(TEXTS[230:])], tokenizer)


@pytest.fixture
def tokenized(monkeypatch):
    """One entry for each chunk that is tokenized."""
    calls = []
    monkeypatch.setattr(chunks, "tokenize", lambda *given, real=chunks.tokenize: calls.append(1) or real(*given))
    return calls


def mixed(tokenizer, folder, corpus_file, cache):
    return open_corpus(tokenizer, 3, train=[f"{folder}@3", f"{corpus_file}@1"], shuffle_window=700, cache_dir=cache)


@pytest.fixture(scope="module")
def unbroken(tokenizer, folder, corpus_file, tmp_path_factory):
    """More than an epoch, read in one go from a cold cache."""
    cache = tmp_path_factory.mktemp("cache")
    with mixed(tokenizer, folder, corpus_file, cache) as corpus:
        assert corpus.mixture.counts(2400)[0] > corpus.train[0].count()
        return corpus.batch(0, 2400).targets, cache


@pytest.mark.slow
@given(
    stops=st.lists(st.integers(1, 199), max_size=3, unique=True),
    hosts=st.lists(st.sampled_from([1, 2, 3, 4]), min_size=4, max_size=4),
    damage=st.randoms(use_true_random=True),
    kept=st.sampled_from([0, 0.5, 0.9, 1]),
)
def test_batches_are_the_same_across_resumes_hosts_and_cache_states(
    tokenizer, folder, corpus_file, unbroken, tmp_path_factory, stops, hosts, damage, kept
):
    expected, cache = unbroken[0], shutil.copytree(unbroken[1], tmp_path_factory.mktemp("cache") / "copy")
    for file in sorted(file for file in cache.rglob("*") if file.is_file()):
        if damage.random() >= kept:  # as a kill, a power cut or a cleaner of scratch disks leaves it
            damage.choice(DAMAGES)(file)
    edges = [0, *sorted(stops), 200]
    for first, last, count in zip(edges, edges[1:], hosts, strict=False):
        with mixed(tokenizer, folder, corpus_file, cache) as corpus:
            with corpus.batches(12 * first, 12 * last, 12) as batches:
                np.testing.assert_array_equal(
                    np.concatenate([b.targets for b in batches]), expected[12 * first : 12 * last]
                )
            shares = [corpus.batch(12 * first + n, 12 * first + n + 12 // count) for n in range(0, 12, 12 // count)]
        np.testing.assert_array_equal(np.concatenate([b.targets for b in shares]), expected[12 * first :][:12])


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_cache_that_is_damaged_while_it_is_open_is_made_again(
    tokenizer, folder, corpus_file, unbroken, tmp_path, damage
):
    with mixed(tokenizer, folder, corpus_file, shutil.copytree(unbroken[1], tmp_path / "cache")) as corpus:
        corpus.epoch_rows()
        corpus.batch(0, 8)
        for file in list(tmp_path.rglob("*.npy")):
            damage(file)
        np.testing.assert_array_equal(corpus.batch(0, 2400).targets, unbroken[0])


def test_only_what_is_needed_is_tokenized_and_never_twice(tokenizer, folder, all_ids, tmp_path, tokenized):
    other = write_jsonl(tmp_path / "other.jsonl", TEXTS[:2])
    settings = {"train": [folder], "validation": [other], "shuffle_window": 128, "cache_dir": tmp_path}
    with open_corpus(tokenizer, **settings) as corpus, corpus.batches(0, 8, 4) as batches:
        assert len(list(batches)) == 2
    assert len(tokenized) == 2  # a chunk of each source
    with open_corpus(tokenizer, **settings) as corpus:
        assert corpus.train[0].stream.read(0, 10**9).tolist() == all_ids
    assert len(tokenized) == len(list(tmp_path.rglob("*.npy"))) > 10


def test_the_next_window_is_tokenized_before_it_is_asked_for(tokenizer, folder, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", TEXTS[:2])
    with open_corpus(tokenizer, train=[folder], validation=[other], shuffle_window=3200, cache_dir=tmp_path) as corpus:
        stream = corpus.train[0].stream
        with corpus.batches(0, 10_000, 4) as batches:
            next(batches)
            deadline = time.monotonic() + 60
            while stream.available < 6400:
                assert time.monotonic() < deadline
                time.sleep(0.01)


def test_two_runs_fill_one_cache_at_once(tokenizer, folder, all_ids, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: tokens_of(folder, tokenizer, cache_dir=tmp_path), range(3))) == [all_ids] * 3
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_changed_file_or_tokenizer_is_noticed(tokenizer, tmp_path):
    file = tmp_path / "a.txt"
    file.write_text("the quick fox " * 20 + "a")
    before = file.stat()
    tokens_of(file, tokenizer)
    file.write_text("the quick dog " * 20 + "a")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and the same time
    for each in (tokenizer, train_bpe(TEXTS[:20], 280)):
        assert tokens_of(file, each) == expected_tokens([file.read_text()], each)


@pytest.mark.parametrize("shards", [1, 3])
def test_prepare_counts_and_leaves_training_nothing_to_tokenize(
    folder, hf_folder, tokenizer, all_ids, tmp_path, tokenized, capsys, shards
):
    flags = f"prepare --data.train {folder} --data.tokenizer {hf_folder} --data.cache-dir {tmp_path} --json"
    printed = []
    for shard in range(shards):
        assert main([*flags.split(), "--shards", str(shards), "--shard", str(shard)]) == 0
        printed.append(json.loads(capsys.readouterr().out)["train"])
    assert sum(counts["documents"] for counts in printed) == 231
    assert sum(counts["tokens"] for counts in printed) == len(all_ids)
    assert min(counts["tokens"] for counts in printed) > len(all_ids) / shards / 2
    assert tokens_of(folder, tokenizer, cache_dir=tmp_path) == all_ids
    assert len(tokenized) == len(list(tmp_path.rglob("*.npy")))


@pytest.mark.slow
def test_a_process_killed_while_writing_is_continued_and_starts_no_back_end(
    folder, tokenizer, hf_folder, all_ids, tmp_path, tokenized
):
    code = f"""
import os, pathlib, signal
from jax._src import xla_bridge
from jaxlm.cli import main
from jaxlm.data import chunks, parts
chunks.PIECE_CHARACTERS, chunks.CHUNK_CHARACTERS = {chunks.PIECE_CHARACTERS}, {chunks.CHUNK_CHARACTERS}
parts.PART_BYTES = 8000
def write_bytes(file, content, real=pathlib.Path.write_bytes, calls=[]):
    if ".npy" in file.name:
        calls.append(file)
    real(file, content[:200] if len(calls) == 5 else content)
    if len(calls) == 5 and not xla_bridge.backends_are_initialized():
        os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.write_bytes = write_bytes
main("prepare --data.train {folder} --data.tokenizer {hf_folder} --data.cache-dir {tmp_path}".split())
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -9
    assert tokens_of(folder, tokenizer, cache_dir=tmp_path) == all_ids
    assert len(tokenized) == len(list(tmp_path.rglob("*.npy"))) - 4


@pytest.mark.slow
def test_epochs_train_on_every_token_once_and_validate_each_file_apart(config, folder, hf_folder, tokenizer, tmp_path):
    data = shutil.copytree(folder, tmp_path / "data")
    (data / "dev").mkdir()
    held_out = {"one": sentences(4, seed=1), "two": ["日本語", "नमस्ते fox"]}
    for name, texts in held_out.items():
        write_jsonl(data / "dev" / f"{name}.jsonl", texts)
    settings = {"data": {"train": [str(data)], "validation": [str(data / "dev")], "tokenizer": str(hf_folder)}}
    jaxlm.train(config, settings | {"train.epochs": 2, "train.stop_at": 30})
    run = jaxlm.train(None, {"run_dir": config.run_dir})
    step, tokens = max(helpers.logged(run, "train/tokens").items())
    assert tokens == 2 * len(tokens_of(folder, tokenizer))
    for name, texts in held_out.items():
        loss, perplexity, bits = (
            helpers.logged(run, f"val/{name}/{key}")[step] for key in ("loss", "perplexity", "bits_per_byte")
        )
        assert perplexity == pytest.approx(np.exp(loss))
        assert bits == pytest.approx(
            loss * len(expected_tokens(texts, tokenizer)) / np.log(2) / len("".join(texts).encode())
        )
    before = helpers.snapshot(run)
    assert helpers.snapshot(jaxlm.train(config, settings | {"train.epochs": 2})) == before


@pytest.mark.parametrize(("epochs", "warns"), [(3, False), (20, True)])
def test_a_run_that_repeats_its_data_many_times_is_warned(tokenizer, corpus_file, said, epochs, warns):
    with (
        open_corpus(tokenizer, train=[corpus_file]) as corpus,
        corpus.batches(0, epochs * corpus.epoch_rows(), 4) as batches,
    ):
        next(batches)
        next(batches)
    assert said().count("--train.steps") == warns


def test_lost_tokens_that_come_out_differently_are_refused(tokenizer, folder, tmp_path, monkeypatch):
    with open_corpus(tokenizer, train=[folder], cache_dir=tmp_path) as corpus:
        corpus.epoch_rows()
        for file in list(tmp_path.rglob("*.npy")):
            os.truncate(file, 0)
        monkeypatch.setattr(chunks, "tokenize", lambda *given, real=chunks.tokenize: real(*given)[::-1].copy())
        with pytest.raises(jaxlm.UserError, match=r"launches\.jsonl"):
            corpus.batch(0, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.epochs": 1, "train.steps": 5}, "train.epochs"),
        ({"train.epochs": 1, "data.train": ["file://{}"]}, "stream"),
        ({"data.validation": ["{}"]}, "--data.validation"),
        ({"data.train": ["{}@0"]}, "weight"),
        ({"data.encoding": "klingon"}, "klingon"),
        ({"data.cache_dir": "{}"}, "create"),
    ],
)
def test_contradictory_data_settings_are_refused(corpus_file, tmp_path, changes, message):
    changes = json.loads(json.dumps(changes).replace("{}", str(corpus_file)))
    with pytest.raises(jaxlm.UserError, match=message):
        read_run(tmp_path, {"data.train": [corpus_file]} | changes)
