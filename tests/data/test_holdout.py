import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlm.config import DataConfig
from jaxlm.data import parts
from jaxlm.data.holdout import Passage, PassageFinder
from jaxlm.data.sources import open_sources
from tests import helpers
from tests.data.runs import chat, read_run, words, write_words

EPOCH = {"train.epochs": 1}


@pytest.fixture(autouse=True)
def whole_files(monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 2**26)


@given(
    text=st.lists(st.integers(0, 2), max_size=60),
    passages=st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=2, max_size=11), st.booleans()), max_size=4),
)
def test_the_search_finds_what_comparing_at_every_position_finds(text, passages):
    expected = np.zeros(len(text), bool)
    for ids, is_document in passages:
        for start in range(len(text)):
            if text[start : start + len(ids)] == ids and not (is_document and start and text[start - 1] != 0):
                expected[start : start + len(ids)] = True
    search = PassageFinder([Passage("file", *passage) for passage in passages], end_id=0)
    assert search.find(np.array(text, np.uint16)).tolist() == expected.tolist()


def test_every_file_gives_a_sample_and_each_word_is_either_trained_on_or_scored(tmp_path):
    files = [write_words(tmp_path / "notes.txt", 3, 303), write_words(tmp_path / "general.txt", 303, 8000)]
    ((trained, scored),) = read_run(tmp_path, EPOCH | {"data.train": files})
    assert sorted(trained + scored) == list(range(3, 8000))
    assert 0 < sum(word < 303 for word in scored) <= 300 / 20
    assert 0 < sum(word >= 303 for word in scored) <= 7700 / 20


def test_no_more_is_held_out_than_a_validation_scores(tmp_path):
    settings = {"data.train": [write_words(tmp_path / "a.txt", 3, 8000)], "validation.tokens": 64}
    ((trained, scored),) = read_run(tmp_path, EPOCH | settings)
    assert 32 <= len(scored) <= 64
    assert sorted(trained + scored) == list(range(3, 8000))


def test_the_holdout_follows_the_text_and_not_the_seed_the_names_or_the_order(tmp_path):
    texts, found = [words(start, start + 20) for start in range(3, 4003, 20)], set()
    for seed in range(3):
        random.Random(seed).shuffle(texts)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("jaxlm.data.chunks.CHUNK_CHARACTERS", 2**22)
            patch.setattr("jaxlm.data.chunks.PIECE_CHARACTERS", 2**14)
            file = helpers.write_jsonl(tmp_path / f"{seed}.jsonl", texts)
            settings = {"data.train": [file], "data.seq_len": 8 << seed}
            found.add(frozenset(read_run(tmp_path, EPOCH | settings, seed)[0].scored))
    assert [len(scored) for scored in found] == [200]


@pytest.mark.parametrize("later", [{}, {"data.seq_len": 64}], ids=str)
@pytest.mark.parametrize("first_validates_apart", [False, True])
def test_no_stage_trains_on_what_another_scores(tmp_path, later, first_validates_apart):
    web, books = write_words(tmp_path / "web.txt", 3, 4000), write_words(tmp_path / "books.txt", 4000, 6000)
    first = {"data.validation": [write_words(tmp_path / "dev.txt", 7000, 7100)]} if first_validates_apart else {}
    stages = [{"epochs": 1, "settings": first}, {"epochs": 1, "settings": {"data.train": [books]} | later}]
    one, two = read_run(tmp_path, {"data.train": [web, books], "stages": stages})
    assert two.scored
    assert set(one.scored + two.scored).isdisjoint(one.trained + two.trained)
    assert first_validates_apart or set(two.scored) < set(one.scored)


def test_no_copy_of_a_held_out_text_is_trained_on(tmp_path):
    texts = [words(start, start + 10) for start in range(3, 4003, 10)]
    repeated = helpers.write_jsonl(tmp_path / "a.jsonl", random.Random(0).sample(texts * 3, 1200))
    other = helpers.write_jsonl(tmp_path / "b.jsonl", [*texts, words(5000, 6000)])
    ((trained, scored),) = read_run(tmp_path, EPOCH | {"data.train": [repeated, other]})
    assert len(set(scored)) == len(scored) > 100
    assert set(scored).isdisjoint(trained)


def test_a_text_that_only_repeats_itself_is_all_trained_on(tmp_path, said):
    (tmp_path / "a.txt").write_text(f"{words(3, 40)} " * 100)
    ((trained, _),) = read_run(tmp_path, EPOCH | {"data.train": [tmp_path / "a.txt"]})
    assert len(trained) == 3700
    assert "repetitive" in said()


@pytest.mark.parametrize("pack", [True, False])
def test_chats_are_held_out_by_what_they_say_at_any_row_length(tmp_path, pack):
    records = [chat(number, question=40 if number == 6 else 3) for number in range(3, 203)] * 3
    records = [record | {"id": index} for index, record in enumerate(random.Random(0).sample(records, 600))]
    stages = [{"epochs": 1}, {"epochs": 1, "settings": {"data.seq_len": 64}}]
    data = {"task": "chat", "pack": pack, "train": [helpers.write_records(tmp_path / "a.jsonl", records)]}
    one, two = read_run(tmp_path, {"data": data, "stages": stages})
    assert len(one.scored) == 9
    assert sorted(one.scored) == sorted(two.scored)
    assert sorted(two.trained + 3 * two.scored) == sorted(list(range(3, 203)) * 3)


def test_a_short_file_of_chats_gives_its_own_sample(tmp_path):
    spans = {"own.jsonl": range(3, 23), "general.jsonl": range(23, 2000)}
    files = [helpers.write_records(tmp_path / name, map(chat, span)) for name, span in spans.items()]
    ((trained, scored),) = read_run(
        tmp_path, EPOCH | {"data": {"task": "chat", "train": files}, "validation.tokens": 64}
    )
    assert sum(word < 23 for word in scored) == 1
    assert len(scored) > 4
    assert sorted(trained + scored) == list(range(3, 2000))


@pytest.mark.parametrize(
    ("names", "trained", "scored"),
    [
        (["data/train-0-of-2", "data/train-1-of-2", "data/validation-0-of-1", "data/test-0-of-1"], [0, 1], [2]),
        (["train-00000-0123abcd4567", "test-00000-89abcdef0123"], [0], [1]),
        (["train/a", "train/b", "test/c"], [0, 1], [2]),
        (["wiki.train", "wiki.valid", "wiki.test", "extra"], [0, 3], [1, 3]),
        (["train-robbery", "test-match", "the-last-train", "contest"], [0, 1, 2, 3], [0, 1, 2, 3]),
    ],
)  # fmt: skip
def test_a_folder_gives_only_the_split_that_is_meant(tmp_path, names, trained, scored):
    files = [tmp_path / f"{name}.jsonl" for name in names]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        helpers.write_jsonl(file, ["a"])

    def find(sources):
        return sorted(list(map(str, files)).index(x.file.location) for source in sources for x in source.readings)

    assert find(open_sources(DataConfig(train=(str(tmp_path),)), {}).train) == trained
    assert (
        find(
            open_sources(
                DataConfig(train=("builtin",), validation=(str(tmp_path),)), {"builtin.jsonl": b"1"}
            ).validation
        )
        == scored
    )
    assert find(open_sources(DataConfig(train=tuple(map(str, files))), {}).train) == list(range(len(files)))
