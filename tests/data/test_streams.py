"""The `smollm2_135m` data path, through the real `datasets` and Hub clients, against a stand-in on loopback."""

import dataclasses
import itertools
import subprocess
import sys
import threading
import types
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

import jaxlm
from jaxlm import UserError, network
from jaxlm.config import load_config, updated
from jaxlm.data import chunks
from jaxlm.data.cache import Catalog
from jaxlm.data.corpus import Corpus
from jaxlm.data.holdout import Holdout
from jaxlm.data.prefill import RowRange
from jaxlm.data.sources import open_sources
from jaxlm.hub import folder_of
from jaxlm.launch import data as stage_data
from jaxlm.launch.data import Mixtures
from jaxlm.launch.prepare import prepare
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.data.fake_hub import NAME, FakeHub
from tests.helpers import expected_tokens, sentences, tokens_of

PRESET = load_config("smollm2_135m").data
SHARDS = [sentences(60, seed) for seed in range(4)]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with FakeHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.commit(SHARDS)
        helpers.point_hub_at(monkeypatch, server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(network, "DATA_PAUSES", (0,) * 6)
        monkeypatch.setattr(network, "START_UP_PAUSES", (0,) * 4)
        monkeypatch.setattr("jaxlm.data.tasks.running_text.MAX_HOLDOUT_TOKENS", 50)
        monkeypatch.setattr("huggingface_hub.utils._http.time", NoSleep())
        earlier_threads = set(threading.enumerate())
        yield server
        # A read-ahead that outlived the server would fail to connect. The Hub's client then closes the session that all
        # threads share, in the middle of a later test's request.
        server.fault = lambda path: None
        for thread in set(threading.enumerate()) - earlier_threads:
            if thread.name in ("jaxlm-background", "token-cache"):
                thread.join(timeout=5)
        server.shutdown()


class NoSleep:
    """The Hub client waits a second or more before its own retries."""

    def sleep(self, seconds):
        pass


def batches(tokenizer, cache, rows, pins=None, shuffled=False):
    config = dataclasses.replace(PRESET, seq_len=16, shuffle_window=800, cache_dir=str(cache))
    sources = open_sources(config, {} if pins is None else pins)
    sources = Mixtures({}).add("data", sources, config, seed=0) if shuffled else sources
    with Corpus(config, sources, tokenizer, seed=0) as corpus, corpus.batches(0, rows, 8) as loader:
        return np.concatenate([batch.targets for batch in loader])


def test_a_data_set_that_is_a_script_is_refused_at_once(hub):
    hub.commits[hub.main]["smollm-corpus.py"] = b""
    with pytest.raises(UserError, match=r"smollm-corpus\.py"):
        open_sources(PRESET, {})


def test_a_model_is_downloaded_once_and_a_cut_download_is_explained(hub, monkeypatch):
    hub.commits[hub.main]["config.json"] = b"{}"
    hub.fault = lambda path: "cut" if "/resolve/" in path else None
    with pytest.raises(UserError, match=r"again"):
        folder_of(NAME, ["*.json"])
    hub.fault = lambda path: None
    folder = folder_of(NAME, ["*.json"])
    assert [file.read_bytes() for file in folder.iterdir()] == [b"{}"]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    assert folder_of(NAME, ["*.json"]) == folder


def test_the_preset_streams_the_text_column_of_every_shard(hub, tokenizer):
    assert tokens_of(PRESET.train[0], tokenizer) == expected_tokens(itertools.chain(*SHARDS), tokenizer)
    assert tokens_of(f"hf:{NAME}:cosmopedia-v2:train::audience", tokenizer) == expected_tokens(["all"] * 240, tokenizer)


def test_batches_are_unchanged_by_429s_5xx_and_cut_replies(hub, tokenizer, tmp_path):
    faults, injected = itertools.cycle([429, "cut", None, None, 503, None, None]), []
    hub.fault = lambda path: injected.append(next(faults)) or injected[-1]
    stormy = batches(tokenizer, tmp_path / "stormy", 2000)
    assert min(injected.count(fault) for fault in (429, 503, "cut")) >= 3
    hub.fault = lambda path: None
    np.testing.assert_array_equal(stormy, batches(tokenizer, tmp_path / "calm", 2000))


def test_a_shard_takes_a_few_requests_however_many_row_groups_it_has(hub, tokenizer):
    texts = sentences(4000)  # 200 row groups
    hub.commit([texts])
    pins = {}
    (source,) = open_sources(PRESET, pins).train
    hub.downloads.clear()
    assert len(list(source.readings[0].documents(tokenizer))) == len(texts)
    assert len(hub.downloads) <= 4


def test_a_resume_on_a_new_disk_tokenizes_only_around_its_position(hub, tokenizer, tmp_path, monkeypatch):
    hub.commit([sentences(1000, seed) for seed in range(2)])
    pins, catalog, tokenized = {}, Catalog(), []

    def read(cache, catalog, row):
        config = dataclasses.replace(PRESET, seq_len=16, shuffle_window=800, cache_dir=str(tmp_path / cache))
        with Corpus(config, open_sources(config, pins), tokenizer, 0, catalog, Holdout(pins)) as corpus:
            return corpus.batch(row, row + 8).targets

    expected = {row: read("old", catalog, row) for row in (100, 1500, 4000)}
    monkeypatch.setattr(chunks, "tokenize", lambda *given, real=chunks.tokenize: tokenized.append(1) or real(*given))
    for row, targets in expected.items():
        tokenized.clear()
        np.testing.assert_array_equal(read(f"new-{row}", Catalog(catalog.to_bytes()), row), targets)
        assert 0 < len(tokenized) <= 3 < len(list(tmp_path.glob("old/**/*.npy"))) / 20


def test_each_seed_has_its_own_order_of_shards_and_the_same_held_out_text(hub, tokenizer):
    config, orders, held_out = dataclasses.replace(PRESET, seq_len=16), set(), set()
    for seed in range(4):
        sources = Mixtures({}).add("data", open_sources(config, {}), config, seed)
        with Corpus(config, sources, tokenizer, seed) as corpus:
            orders.add(tuple(corpus.train[0].stream.read(0, 10**9).tolist()))
            held_out.add(tuple(token for span in corpus.validation_sets(0)["holdout"].rows for token in span[1:]))
    assert len(orders) > 2
    (scored,) = held_out
    every_token = sorted(expected_tokens(itertools.chain(*SHARDS), tokenizer))
    assert all(sorted(order + scored) == every_token for order in orders)


def test_a_403_is_tried_again_only_from_a_source_that_has_answered(hub, tokenizer):
    hub.fault = lambda path: 403 if "/resolve/" in path and "train-" in path else None
    with pytest.raises(UserError, match="credentials") as raised:
        tokens_of(PRESET.train[0], tokenizer)
    assert raised.value.status == 2
    spell = [403] * 3

    def fault(path):
        has_answered = any("train-" in name and name not in path for name in hub.downloads)
        return spell.pop() if "/resolve/" in path and "train-" in path and has_answered and spell else None

    hub.fault = fault
    assert tokens_of(PRESET.train[0], tokenizer) == expected_tokens(itertools.chain(*SHARDS), tokenizer)
    assert not spell


def test_too_small_a_disk_is_refused_before_anything_is_written(hub, config, hf_folder, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: types.SimpleNamespace(free=10**8))
    with pytest.raises(UserError, match=r"0\.5\d* GB .* 0\.1 GB.*--data\.cache-dir"):
        jaxlm.train(config, {"data": {"train": PRESET.train, "tokenizer": hf_folder}, "train.steps": 10**6})
    assert not Path(config.run_dir).exists()


def test_several_hosts_are_told_to_prepare_a_stream_until_it_is_cached(hub, tokenizer, tmp_path, monkeypatch, said):
    monkeypatch.setattr(stage_data, "is_multihost", lambda: True)
    monkeypatch.setattr("jaxlm.data.prefill.count_tokens_needed", lambda config, source, rows: rows * config.seq_len)
    config = dataclasses.replace(PRESET, seq_len=16, cache_dir=str(tmp_path))
    rows = RowRange(Corpus(config, open_sources(config, {}), tokenizer, seed=0), 0, 8)
    stage_data.check_cache([rows])
    assert said().count("jaxlm prepare") == 1
    batches(tokenizer, tmp_path, 8)
    stage_data.check_cache([rows])
    assert said().count("jaxlm prepare") == 1


def test_only_the_shards_that_the_run_reads_or_holds_out_from_are_fetched(hub, tokenizer, tmp_path):
    hub.commit([sentences(60, seed) for seed in range(12)])
    batches(tokenizer, tmp_path, 8)
    assert len({name for name in hub.downloads if "train" in name}) in (4, 5)


def test_prepare_takes_a_stream_as_far_as_the_run_will_read(hub, hf_folder, tokenizer, tmp_path):
    data = {"tokenizer": str(hf_folder), "seq_len": 16, "shuffle_window": 800, "cache_dir": str(tmp_path)}
    settings = {"data": data, "train.steps": 30, "train.batch_size": 8}
    counts = prepare(load_config("smollm2_135m"), settings, shard=0, shards=1).counts["train"]
    needed = 50 + 5 * 800  # the held-out slice, and the windows that hold 30 x 8 x 16 tokens
    assert needed <= counts["tokens"] < needed + 1000 < len(expected_tokens(itertools.chain(*SHARDS), tokenizer))
    hub.fault = lambda path: 503 if "resolve" in path and "train" in path else None
    assert len(batches(tokenizer, tmp_path, 240, shuffled=True)) == 240


def test_a_run_stays_on_its_revision_and_needs_no_hub_within_its_cache(hub, tokenizer, tmp_path):
    pins, first = {}, hub.main
    before = batches(tokenizer, tmp_path / "a", 400, pins)
    hub.commit(SHARDS[::-1])
    np.testing.assert_array_equal(batches(tokenizer, tmp_path / "b", 400, pins), before)
    assert not np.array_equal(batches(tokenizer, tmp_path / "a", 400), before)
    assert tokens_of(f"hf:{NAME}:cosmopedia-v2::{first}", tokenizer) == expected_tokens(
        itertools.chain(*SHARDS), tokenizer
    )
    hub.fault = lambda path: 503
    np.testing.assert_array_equal(batches(tokenizer, tmp_path / "a", 400, pins), before)


@pytest.mark.slow
def test_when_retries_run_out_the_run_saves_and_later_goes_on(hub, config, hf_folder, tmp_path):
    data = {"train": PRESET.train, "tokenizer": str(hf_folder), "shuffle_window": 512, "cache_dir": str(tmp_path / "c")}
    config = updated(config, {"data": data, "train.steps": 30, "validation.every": 0})

    def limit_the_rate(run):
        hub.fault = lambda path: 429 if "resolve" in path else None

    with pytest.raises(UserError, match=r"train-0000.*HTTP 429") as raised:
        jaxlm.train(config, callbacks=[jaxlm.every(1, limit_the_rate)])
    assert raised.value.status == 75
    (saved,) = RunFolder(tmp_path / "run").steps()
    assert 0 < saved < 30
    hub.fault = lambda path: None
    straight = jaxlm.train(config, {"run_dir": str(tmp_path / "straight")})
    helpers.assert_same_bits(helpers.stored_weights(jaxlm.train(config)), helpers.stored_weights(straight))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_plain_url_is_read_through_faults_with_or_without_ranges(hub, tokenizer, ranges):
    faults = itertools.cycle([None, None, None, "cut", 500])
    hub.fault, hub.ranges = lambda path: next(faults), ranges
    url = f"{hub.url}/datasets/{NAME}/resolve/main/cosmopedia-v2/train-00002-of-00004.parquet?download=true"
    assert tokens_of(url, tokenizer) == expected_tokens(SHARDS[2], tokenizer)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"hf:{NAME}", "cosmopedia-v2.*python-edu"),
        (f"hf:{NAME}:cosmopedia", "cosmopedia-v2.*python-edu"),
        (f"hf:{NAME}:cosmopedia-v2:dev", "dev.*train"),
        (f"hf:{NAME}:cosmopedia-v2::v9", "HTTP 404"),
        (f"hf:{NAME}:cosmopedia-v2:::story", "'story'.*'prompt', 'text'"),
        ("{}/absent.txt", "absent.txt: HTTP 404"),
    ],
)
def test_a_wrong_name_is_not_retried_and_lists_what_exists(hub, tokenizer, source, message):
    with pytest.raises(UserError, match=message):
        tokens_of(source.format(hub.url), tokenizer)


@pytest.mark.slow
def test_a_process_exits_while_a_download_hangs(hub, hf_folder, tmp_path):
    hanging, released = threading.Event(), threading.Event()
    hub.fault = lambda path: (
        (hanging.set() or released.wait(120)) and 503 if "resolve" in path and "00001" in path else None
    )
    code = f"""
import sys
from jaxlm.config import DataConfig
from jaxlm.data.cache import TokenCache
from jaxlm.data.parts import parts
from jaxlm.data.sources import open_sources
from jaxlm.data.stream import TokenStream
from jaxlm.tokenizer.loading import load_tokenizer
source = open_sources(DataConfig(train={PRESET.train}), dict()).train[0]
stream = TokenStream(parts(source), TokenCache("{tmp_path}", load_tokenizer("{hf_folder}")))
stream.request(10**9)
sys.stdin.read()
stream.close()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as process:
        try:
            assert hanging.wait(120)
            process.stdin.close()
            assert process.wait(60) == 0
        finally:
            released.set()
