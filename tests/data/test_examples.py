import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlm import UserError
from jaxlm.config import DataConfig, updated
from jaxlm.data.corpus import empty_batch, open_corpus
from jaxlm.data.sources import open_sources
from jaxlm.data.tasks.example_rows import pack_best_fit
from jaxlm.tokenizer.loading import load_tokenizer
from tests import helpers
from tests.chats import turns


def epoch(file, tokenizer, causal=True, **settings):
    config = updated(DataConfig(train=(str(file),), seq_len=96), settings)
    with open_corpus(config, open_sources(config, {}), tokenizer, 0, causal=causal, packed=True) as corpus:
        batch = corpus.batch(0, corpus.epoch_rows())
    assert [x is None or x.shape[1:] for x in batch] == [
        x is None or x.shape[1:] for x in empty_batch(config, causal, packed=True)
    ]
    return batch


@given(st.lists(st.integers(1, 20), min_size=1, max_size=40))
def test_each_conversation_goes_to_the_first_of_the_fullest_rows_that_have_room(lengths):
    expected = []
    for index, length in enumerate(lengths):
        fitting = [row for row in expected if sum(lengths[one] for one in row) + length <= 20]
        if fitting:
            max(fitting, key=lambda row: sum(lengths[one] for one in row)).append(index)
        else:
            expected.append([index])
    rows = pack_best_fit(np.array(lengths), 20)
    assert [np.flatnonzero(rows == row).tolist() for row in range(rows.max() + 1)] == expected


def test_conversations_are_packed_whole_and_apart(chatty, tmp_path, said):
    records = [{"messages": turns("the", f"fox {n}")} for n in range(6)]
    records += [
        {"prompt": "a", "completion": "dog"},
        {"prompt": turns("a", "no", "b"), "completion": turns("", "yes")[1:]},
    ]
    records += [{"messages": turns("alone")}, {"messages": turns("the " * 200, "late")}]
    batch = epoch(helpers.write_records(tmp_path / "chat.jsonl", records), chatty[0], task="chat")
    assert re.search(r"chat\.jsonl: 2 .*skipped.* 9, 10", said())
    assert len(batch.tokens) < 8
    replies = []
    for row, segments in enumerate(batch.segment_ids):
        for number in set(segments) - {0}:
            assert batch.positions[row, segments == number].tolist() == list(range((segments == number).sum()))
            replies.append(chatty[0].decode(batch.targets[row, (segments == number) & (batch.weights[row] > 0)]))
    assert sorted(replies) == [f"{text}<|im_end|>" for text in ["dog", *(f"fox {n}" for n in range(6)), "yes"]]


TABLES = {
    "a.tsv": "the fox\t1\na dog .\t0\n",
    "a2.tsv": "the fox\t1E+00\t\na dog .\t0E+00\t\n",
    "b.csv": "\ufeffid;Sentence;Label\r\n7;the fox;1.0\r\n8;a dog .;0\r\n",
    "c.jsonl": '{"label": 1, "review": "the fox"}\n{"label": "0", "review": "a dog ."}\n',
    "d.json": '{"data": [{"y": 1, "text": "the fox"}, {"y": 0, "text": "a dog ."}]}',
}


@pytest.mark.parametrize("name", [*TABLES, "e.parquet"])
def test_bert_reads_cls_text_sep_mask_and_learns_at_the_mask(name, tmp_path):
    helpers.bert_folder(tmp_path / "bert")
    tokenizer = load_tokenizer(str(tmp_path / "bert"))
    if name in TABLES:
        (tmp_path / name).write_text(TABLES[name])
    else:
        pyarrow.parquet.write_table(
            pyarrow.table({"idx": [5, 6], "sentence": ["the fox", "a dog ."], "label": [1, 0]}), tmp_path / name
        )
    batch = epoch(tmp_path / name, tokenizer, causal=False, task="classification", labels=["0=bad", "1=goodly"])
    found = {
        tokenizer.decode(x[real > 0]): tokenizer.decode(y[w > 0])
        for x, y, w, _, real in zip(*batch[:3], batch.tokens, batch.segment_ids, strict=True)
    }
    assert found == {"[CLS] the fox [SEP] [MASK]": "good", "[CLS] a dog. [SEP] [MASK]": "bad"}
    np.testing.assert_array_equal(batch.tokens[batch.weights > 0], [4, 4])


@pytest.mark.parametrize(
    ("records", "settings", "message"),
    [
        ([{"text": "a", "label": 0}, {"text": "b", "label": 2}], {}, r"in\.jsonl, line 2: .*label 2"),
        ([{"text": "a", "x": 0, "y": 1}], {}, "line 1: .*--data.label-column"),
        ([{"text": "a", "label": 0}], {"labels": ["0=fox", "1=foxes"]}, "'fox'.*'foxes'"),
        ([{"text": "a", "label": 0}], {"labels": []}, "--data.labels 0=bad"),
        ([{"text": " ", "label": 0}], {}, "supervise"),
        ([{"messages": turns("a", "b")}, {"messages": [{"role": "bot"}]}], {"task": "chat"}, "line 2: .*'bot'"),
        ([{"text": "a"}], {"task": "chat"}, "line 1: .*--data.fields"),
        ([{"messages": "a"}], {"task": "chat"}, "line 1: .*list"),
    ],
)
def test_a_bad_record_is_reported_by_file_and_line(chatty, tmp_path, records, settings, message):
    settings = {"task": "classification", "labels": ["0=fox", "1=stone"]} | settings
    with pytest.raises(UserError, match=message):
        epoch(helpers.write_records(tmp_path / "in.jsonl", records), chatty[0], **settings)
