"""The run's place in the data, when a stage cuts or mixes the same files in another way; and large sorted files."""

import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlm
from jaxlm import UserError
from jaxlm.config import updated
from tests import helpers
from tests.data.runs import WORDS, chat, read_run, words, write_words

STAGES = st.tuples(st.integers(1, 5), st.sampled_from([8, 16, 40]), st.integers(0, 3))
"""The steps, the row length and which of four ways to name the data."""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    return [write_words(folder / "a.txt", 3, 4000), write_words(folder / "b.txt", 4000, 8000), str(folder)]


@settings(max_examples=12)
@given(stages=st.lists(STAGES, min_size=2, max_size=4), seed=st.integers(0, 3))
def test_no_word_comes_twice_while_most_are_unread(files, tmp_path_factory, stages, seed):
    a, b, folder = files
    data = [[a, b], [f"{a}@1", f"{b}@3"], [folder], [b]]
    listed = [{"steps": n, "settings": {"data.seq_len": length, "data.train": data[x]}} for n, length, x in stages]
    run = {"data": {"shuffle_window": 64, "cache_dir": folder + "-cache"}, "stages": listed}
    trained = [word for stage in read_run(tmp_path_factory.mktemp("run"), run, seed) for word in stage.trained]
    assert len(set(trained)) == len(trained) > 0


def test_an_epoch_in_longer_rows_begins_with_what_is_unread_and_holds_every_word_once(files, tmp_path):
    stages = [{"steps": 37}, {"epochs": 1, "settings": {"data.seq_len": 64}}]
    one, two = read_run(tmp_path, {"data": {"train": files[:2], "shuffle_window": 256}, "stages": stages})
    assert set(one.trained).isdisjoint(two.trained[:4500])
    assert sorted(two.trained + two.scored) == list(range(3, 8000))


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("change", ["longer", "weighted"])
def test_no_chat_comes_twice_while_others_are_unread(tmp_path, pack, change):
    a, b = (helpers.write_records(tmp_path / f"{n}.jsonl", map(chat, range(n, n + 300))) for n in (3, 303))
    later = {"data.seq_len": 32} if change == "longer" else {"data.train": [f"{a}@1", f"{b}@2"]}
    stages = [{"steps": 20}, {"steps": 8, "settings": later}, {"steps": 8}]
    seen = read_run(tmp_path, {"data": {"task": "chat", "pack": pack, "train": [a, b]}, "stages": stages})
    trained = [word for stage in seen for word in stage.trained]
    assert len(set(trained)) == len(trained) >= 144


@pytest.mark.slow
def test_resumes_and_branches_keep_the_place(config, tmp_path):
    longer = {"data.seq_len": 32}
    config = updated(config, {"data": {"seq_len": 16, "shuffle_window": 256}, "train.steps": 8})
    staged = updated(config, {"stages": [{"steps": 3}, {"steps": 5, "settings": longer}], "schedule.kind": "constant"})
    staged = updated(staged, {"schedule.warmup": 0})
    unbroken = jaxlm.train(staged, {"run_dir": tmp_path / "unbroken"})
    for step in (3, 5):
        jaxlm.train(staged, {"train.stop_at": step})
    helpers.assert_same_run(jaxlm.train(staged), unbroken)
    assert json.loads((unbroken / "checkpoints/8/progress/progress.json").read_text())["restarts"]

    first = jaxlm.train(updated(staged, {"stages": (), "train.steps": 3}), {"run_dir": tmp_path / "first"})
    branch = jaxlm.train(None, longer | {"branch_from": first, "run_dir": tmp_path / "branch", "train.steps": 8})
    helpers.assert_same_bits(helpers.stored_weights(branch), helpers.stored_weights(unbroken))


def write_sorted(path):
    texts = [words(start, start + 10) for start in range(3, 8003, 10)]
    lines = "".join(json.dumps({"text": text}) + "\r\n" for text in texts)
    match path.name.partition(".")[2]:
        case "jsonl":
            path.write_text(lines)
        case "jsonl.gz":
            path.write_bytes(gzip.compress(lines.encode()))
        case "txt":
            path.write_text("\n".join(texts))
        case "csv":
            path.write_text("\n".join(["text", *texts]))
        case "parquet":
            pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, row_group_size=10)
        case "bin":
            np.arange(3, 8003, dtype=np.uint16).tofile(path)
    return path


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "txt", "csv", "parquet", "bin"])
def test_a_large_sorted_file_is_shuffled_and_read_whole(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("jaxlm.data.readers.token_files._BLOCK_TOKENS", 16)
    data = {"train": [write_sorted(tmp_path / f"sorted.{kind}")], "shuffle_window": 2000}
    ((trained, scored),) = read_run(tmp_path, {"data": data, "train.epochs": 1})
    assert len({(word - 3) // 2000 for word in trained[:1000]}) >= 3
    assert sorted(trained + scored) == list(range(3, 8003))


def test_a_fault_in_a_section_says_where_its_lines_are_counted_from(tmp_path):
    with write_sorted(tmp_path / "a.jsonl").open("a") as file:
        file.write("{broken\n")
    with pytest.raises(UserError, match=r"line \d+: .*JSON.* byte \d"):
        helpers.tokens_of(tmp_path / "a.jsonl", WORDS)
