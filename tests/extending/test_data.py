import datasets
import grain
import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import jaxlm
from jaxlm import UserError
from jaxlm.config import DataConfig
from jaxlm.data.corpus import Corpus, open_corpus
from jaxlm.data.readers.items import OWN_DATA, Items
from jaxlm.data.sources import open_sources
from jaxlm.tokenizer.loading import load_tokenizer
from tests import helpers

TEXTS = helpers.sentences(30)


def read(data, tokenizer, **settings):
    config = DataConfig(train=(OWN_DATA,), seq_len=16, **settings)
    with Corpus(config, open_sources(config, {}, [Items(data)]), tokenizer, 0) as corpus:
        return helpers.read_whole(corpus)


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        np.array,
        grain.MapDataset.source,
        lambda texts: [{"id": 1, "Content": text} for text in texts],
        lambda texts: datasets.Dataset.from_dict({"text": ["", *texts, None]}),
    ],
)
def test_texts_and_records_give_the_tokens_of_their_texts(tokenizer, wrap):
    assert read(wrap(TEXTS), tokenizer) == helpers.expected_tokens(TEXTS, tokenizer)


@given(
    st.lists(st.lists(st.integers(0, 319), max_size=9), max_size=5),
    st.sampled_from([list, lambda x: np.array(x, np.uint16), lambda x: torch.tensor(x).long()]),
)
def test_ids_are_taken_as_they_are_and_never_from_another_datas_cache(tokenizer, rows, form):
    rows = [*rows, [7] * 20]
    assert read([form(row) for row in rows], tokenizer) == [token for row in rows for token in row]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("book.txt", r"data\.train"),
        (iter(TEXTS), "list_iterator"),
        (datasets.DatasetDict(), "DatasetDict"),
        (pandas.DataFrame({"text": TEXTS}), "index"),
        ([], "empty"),
        (grain.MapDataset.source(TEXTS).repeat(), "data="),
        (["a", 5], "item 1.*5"),
        ([[1, 320]], "item 0.*320"),
        ([[0.5]], r"item 0.*0\.5"),
        ([[{"role": "user"}]], "item 0.*role"),
        ([{"a": "x", "b": "y"}], "column"),
    ],
)
def test_what_is_no_data_is_refused(tokenizer, data, message):
    with pytest.raises(UserError, match=message):
        read(data, tokenizer)


@pytest.mark.slow
def test_a_run_on_a_data_set_is_the_run_on_its_file_and_notices_other_items(config, trained_run):
    texts = helpers.sentences(400)
    jaxlm.train(config, {"train.stop_at": 5}, data=datasets.Dataset.from_dict({"text": texts}))
    with pytest.raises(UserError, match="sha256"):
        jaxlm.train(config, data=[{"text": text} for text in [*texts[:-1], "another"]])
    helpers.assert_same_run(jaxlm.train(config, data=[{"text": text} for text in texts]), trained_run)


def test_chats_are_read_as_from_a_file(tokenizer, tmp_path):
    helpers.chat_tokenizer(tokenizer, tmp_path)
    records = [{"prompt": text[:9], "completion": text[9:15]} for text in TEXTS]

    def first_batch(source, items):
        config = DataConfig(train=(source,), task="chat", seq_len=64)
        sources = open_sources(config, {}, [items] if items else [])
        with open_corpus(config, sources, load_tokenizer(str(tmp_path)), 0, causal=True, packed=True) as corpus:
            return corpus.batch(0, 4)

    expected = first_batch(str(helpers.write_records(tmp_path / "chats.jsonl", records)), None)
    np.testing.assert_equal(first_batch(OWN_DATA, Items(datasets.Dataset.from_list(records))), expected)
    with pytest.raises(UserError, match="item 1"):
        first_batch(OWN_DATA, Items([records[0], "text"]))
