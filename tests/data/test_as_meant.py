"""Data as scripts leave it: end tokens spelled out, padding, masked labels, indentation and joined exports."""

import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

from jaxlm import UserError
from jaxlm.config import DataConfig
from jaxlm.data.corpus import open_corpus
from jaxlm.data.identity import OtherData, pin_training_files
from jaxlm.data.sources import open_sources
from tests import helpers
from tests.helpers import expected_tokens, tokens_of, write_jsonl, write_records

TEXTS = helpers.sentences(12)


@pytest.mark.parametrize("end", ["<|endoftext|>", "</s>", "<|end_of_text|>"])
@pytest.mark.parametrize("form", ["{0}\n{1}\n", "{0}{1}", "{1}{0}", "{0} {1}\r\n\r\n"])
def test_a_spelled_end_token_ends_a_document_once(tokenizer, tmp_path, end, form):
    texts = [form.format(text, end) for text in TEXTS]
    (tmp_path / "a.txt").write_text("".join(texts))
    for file in (tmp_path / "a.txt", write_jsonl(tmp_path / "a.jsonl", texts)):
        assert tokens_of(file, tokenizer) == expected_tokens(TEXTS, tokenizer)


@pytest.mark.parametrize("text", ['print("<|endoftext|>") now', "the <|endoftext|> token", "a <s>dear</s> price"])
def test_a_spelling_that_is_only_mentioned_stays_text(tokenizer, tmp_path, text):
    file = write_jsonl(tmp_path / "a.jsonl", [text] * 3)
    assert tokens_of(file, tokenizer) == [*tokenizer.encode_plain([text])[0], tokenizer.end_id] * 3


def test_text_that_has_been_through_a_template_gets_transformers_ids(chatty, tmp_path):
    ours, theirs = chatty
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "a fox"}] for text in TEXTS]
    texts = theirs.apply_chat_template(chats, tokenize=False)
    expected = [token for text in texts for token in (*theirs(text).input_ids, ours.end_id)]
    assert tokens_of(write_jsonl(tmp_path / "a.jsonl", texts), ours) == expected


def test_answers_of_a_pair_that_spell_the_end_token_end_once(tokenizer, tmp_path):
    def read(end):
        file = write_records(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": f" fox{end}", "rejected": f" dog{end}"}])
        return read_examples(file, tokenizer, "preference")

    assert read("<|endoftext|>") == read("")


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ["a.npy", "a.pt", "a.jsonl", "flat.npy"])
def test_rows_padded_with_the_end_token_keep_one(tokenizer, tmp_path, name, side):
    rows = [list(range(5, 5 + length)) for length in range(3, 12)]
    matrix = np.array([np.pad(row, (0, 20 - len(row)) if side == "right" else (20 - len(row), 0)) for row in rows])
    np.save(tmp_path / "a.npy", matrix)
    np.save(tmp_path / "flat.npy", np.append(np.trim_zeros(matrix.ravel(), "f"), 0))
    torch.save(torch.tensor(matrix), tmp_path / "a.pt")
    write_records(tmp_path / "a.jsonl", [{"input_ids": row} for row in matrix.tolist()])
    assert tokens_of(tmp_path / name, tokenizer) == [token for row in rows for token in (*row, 0)]


def test_padding_of_an_unknown_id_is_refused_until_it_is_named(tokenizer, tmp_path):
    np.save(tmp_path / "a.npy", np.tile([5, 6, 7, *[9] * 13], (8, 1)))
    with pytest.raises(UserError, match=r"--data\.pad-id 9"):
        tokens_of(tmp_path / "a.npy", tokenizer)
    assert tokens_of(tmp_path / "a.npy", tokenizer, pad_id=9) == [5, 6, 7, 0] * 8
    assert len(tokens_of(tmp_path / "a.npy", tokenizer, pad_id=-1)) == 17 * 8


def read_examples(file, tokenizer, task):
    config = DataConfig(train=(str(file),), task=task, seq_len=16)
    with open_corpus(config, open_sources(config, {}), tokenizer, 0, causal=True, packed=True) as corpus:
        examples = corpus.train[0].examples
        return [
            (examples[n].tokens.tolist(), examples[n].targets[examples[n].weights].tolist())
            for n in range(len(examples))
        ]


@pytest.mark.parametrize(
    "columns",
    [
        {"labels": [-100, -100, 7, 8, 0, -100]},
        {"labels": [-100, 7, 8, 0, -100, -100]},
        {"labels": [-100, -100, 7, 8, 0, 0], "attention_mask": [1, 1, 1, 1, 1, 0]},
        {"completion_mask": [0, 0, 1, 1, 1, 1]},
    ],
    ids=["plain", "shifted", "with a mask", "TRL's"],
)
def test_masked_labels_are_not_supervised(tokenizer, tmp_path, columns):
    records = [{"input_ids": [5, 6, 7, 8, 0, 0]} | columns]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    for file in (tmp_path / "a.parquet", write_records(tmp_path / "a.jsonl", records)):
        assert read_examples(file, tokenizer, "tokenized") == [([5, 6, 7, 8], [7, 8, 0])]
        with pytest.raises(UserError, match=r"--data\.task tokenized"):
            tokens_of(file, tokenizer)


def test_masked_labels_in_a_pytorch_file_are_refused(tokenizer, tmp_path):
    ids = torch.arange(5, 45).reshape(4, 10)
    torch.save({"input_ids": ids, "labels": ids}, tmp_path / "a.pt")
    assert len(tokens_of(tmp_path / "a.pt", tokenizer)) == 44
    torch.save({"input_ids": ids, "labels": ids.masked_fill(torch.arange(10) < 4, -100)}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="labels"):
        tokens_of(tmp_path / "a.pt", tokenizer)


def test_a_cell_keeps_its_indentation(tokenizer, tmp_path):
    lines = [" " * 4 * (number % 3) + f"fox = {number}" for number in range(12)]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(lines)])
    assert tokens_of(tmp_path / "a.csv", tokenizer) == expected_tokens(lines, tokenizer)


def test_joined_exports_are_read_whole_or_refused(tokenizer, tmp_path):
    texts = helpers.sentences(130)
    records = [{"text" if number < 110 else "content": text} for number, text in enumerate(texts)]
    table = [{"text": None, "content": None} | record for record in records]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text(
        "text,content\n" + "".join(f"{x['text'] or ''},{x['content'] or ''}\n" for x in table)
    )
    for file in (write_records(tmp_path / "a.jsonl", records), tmp_path / "a.parquet", tmp_path / "a.csv"):
        assert tokens_of(file, tokenizer) == expected_tokens(texts, tokenizer)
    with (tmp_path / "a.jsonl").open("a") as file:
        file.write(json.dumps({"review": "the quick brown fox jumps"}))
    with pytest.raises(UserError, match="'review'"):
        tokens_of(tmp_path / "a.jsonl", tokenizer)


def test_data_in_another_compression_is_not_skipped(tokenizer, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    (tmp_path / "b.jsonl.xz").write_bytes(b"\xfd7zXZ")
    with pytest.raises(UserError, match=r"b\.jsonl\.xz"):
        tokens_of(tmp_path, tokenizer)


def test_an_edit_anywhere_in_a_file_is_other_data(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlm.data.identity._HASHED_BYTES_PER_STAGE", 10)
    config, pins = DataConfig(train=(str(tmp_path / "a.txt"),)), {}
    (tmp_path / "a.txt").write_text("a" * 200_000)
    pin_training_files(open_sources(config, pins).train, pins)
    (tmp_path / "a.txt").write_text("a" * 150_000 + "b" + "a" * 49_999)
    with pytest.raises(OtherData):
        pin_training_files(open_sources(config, pins).train, pins)
