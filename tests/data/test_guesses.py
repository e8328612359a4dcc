"""Files whose meaning has to be guessed: they are read right, or a message names the cause."""

import json
import re
import struct

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jaxlm import UserError
from jaxlm.data.parts import parts
from jaxlm.data.readers import text
from jaxlm.data.readers.files import DataFile
from tests import helpers
from tests.chats import turns

IDS = np.random.default_rng(0).integers(1, 320, 600)
TEXTS = helpers.sentences(30)


def tokens(file, tokenizer, **settings):
    corpus = helpers.open_corpus(tokenizer, train=[file], **settings)
    return [int(x) for chunk in corpus.cache.chunks_of(parts(corpus.sources.train[0])) for x in np.load(chunk.path)]


@given(st.lists(st.text("ab<|\n", max_size=12), max_size=6), st.sampled_from(["<|x|>", "\n--\n"]), st.integers(1, 9))
def test_a_text_is_split_at_its_separator_wherever_a_block_ends(stories, separator, block):
    file = DataFile("a.txt", "", content=separator.join(stories).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK_BYTES", block)
        found = ["".join(document) for document in text.documents(file, "file", None, separator)]
    assert list(filter(None, found)) == list(filter(None, (story.strip("\n") for story in stories)))


def test_a_text_full_of_separators_is_split_at_them(tokenizer, tmp_path):
    (file := tmp_path / "stories.txt").write_text("".join(f"{story}\n<|endoftext|>\n" for story in TEXTS))
    expected = helpers.expected_tokens(TEXTS, tokenizer)
    assert tokens(file, tokenizer) == tokens(file, tokenizer, separator="<|endoftext|>") == expected


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.parquet", "a.bin", "a.csv.gz"])
def test_a_pointer_of_git_lfs_is_named(tokenizer, tmp_path, name):
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5e' * 32}\nsize 19\n")
    with pytest.raises(UserError, match="LFS"):
        tokens(tmp_path, tokenizer)


@pytest.mark.parametrize("dtype", ["uint32", "int64"])
@pytest.mark.parametrize("count", [9, 600])
def test_ids_of_another_width_are_refused_with_the_right_one(tokenizer, tmp_path, dtype, count):
    IDS[:count].astype(dtype).tofile(file := tmp_path / "a.bin")
    for wrong in ["auto", "uint32"][: 1 + (dtype == "int64")]:
        with pytest.raises(UserError, match=f"--data.bin-dtype {dtype}"):
            tokens(file, tokenizer, bin_dtype=wrong)
    assert tokens(file, tokenizer, bin_dtype=dtype) == IDS[:count].tolist()


@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4), ("<i8", 5)])
def test_a_header_or_an_index_gives_the_width(tokenizer, tmp_path, said, dtype, code):
    content = IDS.astype(dtype).tobytes()
    (tmp_path / "a.bin").write_bytes(b"LITPKDS" + struct.pack("<QBQ", 1, code, len(IDS)) + content)
    (tmp_path / "b.bin").write_bytes(content)
    (tmp_path / "b.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 1, 2))
    with (tmp_path / "c.bin").open("wb") as file:
        np.save(file, IDS.astype(dtype))
    torch.save(torch.tensor(IDS), tmp_path / "d.bin")
    assert tokens(tmp_path, tokenizer) == 4 * IDS.tolist()
    assert "b.idx" not in said()


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ([2, 16, 616, 1216], "litdata"),
        ([77, 1, 600] + [0] * 253, "unknown"),
        ([600, 0], "unknown"),
        ([20240520, 1, 6000] + [0] * 253, "cut short"),
    ],
)
def test_another_header_is_refused(tokenizer, tmp_path, header, message):
    (tmp_path / "a.bin").write_bytes(np.array(header, "<u4").tobytes() + IDS.astype("<u2").tobytes())
    with pytest.raises(UserError, match=message):
        tokens(tmp_path / "a.bin", tokenizer)


def write_table(file, records):
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    else:
        file.write_text(json.dumps(records) if file.suffix == ".json" else "\n".join(map(json.dumps, records)))
    return file


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.json"])
def test_a_column_of_ids_is_read_as_ids(tokenizer, tmp_path, said, name):
    rows = [{"input_ids": [7, 8, 9], "attention_mask": [1, 1, 0]}, {"input_ids": [5, 0], "attention_mask": [1, 1]}]
    file = write_table(tmp_path / name, [row | {"source": "web", "labels": row["input_ids"]} for row in rows])
    assert tokens(file, tokenizer) == [7, 8, 0, 5, 0]
    assert "WARNING" not in said()
    with pytest.raises(UserError, match=r"--data\.task tokenized"):
        tokens(write_table(tmp_path / name, [{"input_ids": [7, 8, 9], "labels": [-100, -100, 9]}]), tokenizer)

    file = write_table(tmp_path / name, [{"text": "the fox", "input_ids": [7, 8]}])
    assert tokens(file, tokenizer) == helpers.expected_tokens(["the fox"], tokenizer)
    assert re.search("WARNING: .*input_ids", said())
    assert tokens(file, tokenizer, column="input_ids") == [7, 8, 0]
    with pytest.raises(UserError, match="id 320"):
        tokens(write_table(tmp_path / name, [{"tokens": [320]}]), tokenizer)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"id": "r1", "messages": turns("a", "b")}, "--data.task chat"),
        ({"note": "x", "conversations": [{"from": "human", "value": "a"}]}, "--data.task chat"),
        ({"instruction": "a", "input": "", "output": "b"}, "--data.task chat"),
        ({"doc_id": "r1", "sentences": ["a", "b"]}, "'doc_id', 'sentences'"),
    ],
)
def test_the_only_strings_are_not_taken_for_the_text_of_something_else(tokenizer, tmp_path, name, record, message):
    with pytest.raises(UserError, match=message):
        tokens(write_table(tmp_path / name, [record] * 2), tokenizer)


@pytest.mark.parametrize("name", ["ids", "tokens", "labels"])
def test_other_lists_of_numbers_give_way_to_the_text(tokenizer, tmp_path, name):
    file = write_table(tmp_path / "a.jsonl", [{"poem": "the fox", name: [3, 17]}])
    assert tokens(file, tokenizer) == helpers.expected_tokens(["the fox"], tokenizer)


def test_ids_and_their_mask_are_read_from_text_and_from_torch(tokenizer, tmp_path):
    (tmp_path / "a.csv").write_text('n,input_ids,Attention_Mask\n1,"[5, 6, 7]",[1 1 0]\n')
    write_table(tmp_path / "b.jsonl", [{"input_ids": "5 6"}])
    torch.save({"input_ids": torch.tensor([[5, 6, 7]]), "attention_mask": torch.tensor([[1, 1, 0]])}, tmp_path / "c.pt")
    assert tokens(tmp_path, tokenizer) == [5, 6, 0] * 3


@pytest.mark.parametrize("mask", [[1, None, 0], ["1", "n/a", "0"], [1, 1], [1, -100, 1], 1, "n/a", [[1, 1, 0]]])
def test_a_broken_mask_is_refused_with_its_line(tokenizer, tmp_path, mask):
    rows = [{"input_ids": [5, 6, 7], "attention_mask": each} for each in ([1, 1, 0], mask)]
    with pytest.raises(UserError, match=r"line 2: .*attention_mask"):
        tokens(write_table(tmp_path / "a.jsonl", rows), tokenizer)


def test_a_mask_from_torch_is_used_or_refused_in_every_shape(tokenizer, tmp_path):
    def read(ids, mask):
        torch.save({"input_ids": ids, "Attention_Mask": mask}, tmp_path / "a.pt")
        return tokens(tmp_path / "a.pt", tokenizer)

    ids, mask = torch.tensor([5, 6, 7]), torch.tensor([True, True, False])
    assert read(ids, mask) == [5, 6]
    assert read([ids, ids[1:]], [mask, mask[1:]]) == [5, 6, 0, 6, 0]
    for wrong in (mask[None, :2], torch.stack([mask, mask]), mask[0]):
        with pytest.raises(UserError, match="attention_mask"):
            read(ids[None], wrong)


def test_every_column_beside_ids_is_named(tokenizer, tmp_path, said):
    write_table(tmp_path / "a.jsonl", [{"input_ids": [5, 6], "loss_weights": [0.5, 1]}])
    (tmp_path / "b.csv").write_text('input_ids,label_mask\n"[5, 6]","[0, 1]"\n')
    torch.save({"input_ids": torch.tensor([[5, 6]]), "target_ids": torch.tensor([[6, 7]])}, tmp_path / "c.pt")
    assert tokens(tmp_path, tokenizer) == [5, 6, 0] * 3
    assert all(name in said() for name in ("loss_weights", "label_mask", "target_ids"))


def test_a_mask_that_would_be_read_as_ids_is_refused(tokenizer, tmp_path):
    torch.save((torch.arange(5, 45), torch.ones(40, dtype=int)), tmp_path / "a.pt")
    with pytest.raises(UserError, match=r"--data\.pad-id 1"):
        tokens(tmp_path / "a.pt", tokenizer)


def write_kinds(file, header, first):
    kinds = ("prose", "verse", "code", "text")
    index = "{}," * header.startswith(",")
    file.write_text(
        "\n".join([header, *(f"{index.format(n)}{x},{kinds[(n + first) % 4]}" for n, x in enumerate(TEXTS))])
    )
    return file


@pytest.mark.parametrize("header", ["text,kind", ",text,kind", "Report\nbody,kind", "Made,2024\ntext,kind"])
@pytest.mark.parametrize("first", range(4))
def test_a_row_with_a_columns_name_in_it_is_no_header(tokenizer, tmp_path, header, first):
    file = write_kinds(tmp_path / "a.csv", header, first)
    assert tokens(file, tokenizer) == helpers.expected_tokens(TEXTS, tokenizer)


def test_a_table_with_no_usual_name_is_not_given_one_by_its_rows(tokenizer, tmp_path):
    with pytest.raises(UserError, match="'review', 'kind'"):
        tokens(write_kinds(tmp_path / "a.csv", "review,kind", 2), tokenizer)
