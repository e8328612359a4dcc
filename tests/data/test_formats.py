"""Every format, and every way that people save it, gives the tokens of the plain texts or a message that helps."""

import csv
import gzip
import io
import json
import os
import pickle
import tracemalloc
import zipfile

import datasets
import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from jaxlm import UserError
from jaxlm.config import DataConfig
from jaxlm.data import chunks
from jaxlm.data.listing import find_files
from jaxlm.data.readers import text
from jaxlm.data.readers.documents import Reading
from jaxlm.data.sources import open_sources
from tests.helpers import expected_tokens, sentences, tokenize_in_pieces, tokens_of, write_jsonl

TEXTS = [
    'He said "so, then; go".',
    "नमस्ते दुनिया\nक्षत्रिय 🙂",
    "日本語のテキスト\u2028です",
    "=1+1\ttab",
    "NA",
    *sentences(30),
]
ROWS = [{"id": index, "text": value, "source": "web"} for index, value in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = pyarrow.Table.from_pylist(ROWS)


def delimited(rows=ROWS, header=("id", "text", "source"), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n", **dialect).writerows(
        [*[header] * bool(header), *(r.values() for r in rows)]
    )
    return buffer.getvalue()


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def arrow_stream(buffer):
    with pyarrow.ipc.new_stream(buffer, TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=7)


PARQUET = written(lambda buffer: pyarrow.parquet.write_table(TABLE, buffer, row_group_size=8))
SAME = {
    "clean.jsonl": JSONL,
    "UPPER.JSONL": JSONL.replace('"text"', '" Text"'),
    "bom.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").rstrip(),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff", 1),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16be.jsonl": ("\ufeff" + JSONL).encode("utf-16-be"),
    "gaps.jsonl": '{"id": "a"}\n{"text": null}\n{"text": NaN}\n{"text": " "}\n' + JSONL,
    "strings.ndjson": "\n".join(map(json.dumps, TEXTS)),
    "only-string.jsonl": "\n".join(json.dumps({"n": 1, "poem": value}) for value in TEXTS),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "frames.jsonl.ZST": zstandard.compress(JSONL.encode()[:99]) + zstandard.compress(JSONL.encode()[99:]),
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": "1", "data": ROWS}),
    "columns.json": json.dumps({"text": TEXTS}),
    "lines.json": JSONL,
    "tagged-lines.json": "\n".join(json.dumps({"poem": value, "tags": [{"text": "no"}]}) for value in TEXTS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "clean.csv": delimited(),
    "excel.csv": ("\ufeffsep=;\n" + delimited(delimiter=";") + ";;\n").replace("\n", "\r\n"),
    "titled.csv": "Text\nExported 1 May, 2024\n\n" + delimited(header=("ID", "TEXT ", "Source"), quoting=csv.QUOTE_ALL),
    "unicode.tsv": delimited(delimiter="\t").encode("utf-16"),
    "one-column.csv": delimited([{"text": value} for value in TEXTS], ("text",)),
    "no-header.tsv": delimited([{"text": value, "label": 1} for value in TEXTS], None, delimiter="\t"),
    "own-header.csv": delimited([{"stars": 1, "text": value} for value in TEXTS], ("stars", "review")),
    "table.parquet": PARQUET,
    "table.parquet.gz": gzip.compress(PARQUET),
    "file.arrow": written(lambda buffer: pyarrow.feather.write_feather(TABLE, buffer, chunksize=9)),
    "stream.arrow": written(arrow_stream),
}


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.fixture
def small_blocks(monkeypatch):
    """Characters, line endings and records then straddle the reads."""
    monkeypatch.setattr(text, "_BLOCK_BYTES", 13)


@pytest.mark.parametrize("name", SAME)
def test_each_form_gives_the_tokens_of_its_texts(name, tmp_path, tokenizer, small_blocks):
    assert tokens_of(save(tmp_path, name, SAME[name]), tokenizer) == expected_tokens(TEXTS, tokenizer)


PROSE = "  First line, नमस्ते\nsecond line\n \n\n日本語 third"


@pytest.mark.parametrize(
    "saved", [PROSE, f"\ufeff\n\n{PROSE}\n\n".replace("\n", "\r\n"), PROSE.replace("\n", "\r").encode("utf-16")]
)
@pytest.mark.parametrize(
    ("split", "documents"),
    [
        ("file", [PROSE]),
        ("paragraph", ["  First line, नमस्ते\nsecond line", "日本語 third"]),
        ("line", ["  First line, नमस्ते", "second line", "日本語 third"]),
    ],
)
def test_a_text_file_splits_as_set(tmp_path, tokenizer, small_blocks, saved, split, documents):
    assert tokens_of(save(tmp_path, "a.md", saved), tokenizer, split=split) == expected_tokens(documents, tokenizer)


def test_an_unquoted_tsv_keeps_its_quotation_marks(tmp_path, tokenizer):
    texts = ['"Go" she said', 'an "open quote', *sentences(5)]
    file = save(tmp_path, "raw.tsv", "".join(f"{value}\tpositive\n" for value in texts))
    assert tokens_of(file, tokenizer, column="1") == expected_tokens(texts, tokenizer)


def test_a_named_encoding_and_column_are_used(tmp_path, tokenizer):
    file = save(tmp_path, "old.csv", "text;Résumé\nno;Un café très noir, s'il vous plaît\n".encode("cp1252"))
    expected = expected_tokens(["Un café très noir, s'il vous plaît"], tokenizer)
    assert tokens_of(file, tokenizer, encoding="cp1252", column="résumé") == expected


@pytest.mark.parametrize("encoding", ["utf-32", "utf-16-le"])
def test_a_wide_encoding_is_read_once_it_is_named(tmp_path, tokenizer, small_blocks, encoding):
    file = save(tmp_path, "a.jsonl", JSONL.encode(encoding))
    with pytest.raises(UserError, match=r"line 1: .*--data\.encoding"):
        tokens_of(file, tokenizer)
    assert tokens_of(file, tokenizer, encoding=encoding) == expected_tokens(TEXTS, tokenizer)


REFUSED = {
    "latin.txt": ("one\ntwo\ncafé".encode("cp1252"), r"line 3: .*0xe9 .*--data\.encoding"),
    "bare-utf16.txt": ("plain".encode("utf-16-le"), r"line 1: .*NUL.*--data\.encoding"),
    "broken.jsonl": ('{"text": "a"}\n\n{"text": "b"\n', "line 3: .*JSON"),
    "broken.json": ('[\n{"text": "a"},\n{"text": b}]', "line 3: .*JSON"),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', "line 2: .*JSON"),
    "number.jsonl": ('{"text": "a"}\n{"text": 7}', "line 2: .*7"),
    "surrogate.jsonl": ('{"text": "a\\ud83d"}', "line 1: .*surrogate"),
    "unclear.jsonl": ('{"question": "a", "answer": "b"}', r"columns: 'question', 'answer'.*--data\.column"),
    "unclear.csv": ("question,answer\na,b\n", r"columns: 'question', 'answer'.*--data\.column"),
    "commas.csv": ("text\nfine\nnot, quoted\n", "line 3: 2 fields"),
    "quote.csv": ('id,text\n1,"a\nb"\n2,"open\n3,x\n', "line 4: .*quotes"),
    "cut.txt.gz": (gzip.compress(JSONL.encode())[:-20], "damaged"),
    "cut.txt.zst": (zstandard.compress(JSONL.encode())[:-20], "damaged"),
    "cut.parquet": (PARQUET[:-20], "damaged"),
    "long.jsonl": ('{"text": "a"}\n{"text": "' + "b" * 9000, "line 2: .*5,000"),
    "long.json": ('["a",\n"' + "b" * 19000, "line 2: .*5,000"),
    "large-id.npy": (written(lambda buffer: np.save(buffer, np.arange(400))), "id 320"),
    "floats.npy": (written(lambda buffer: np.save(buffer, np.ones(40))), "float64"),
    "objects.npy": (written(lambda buffer: np.save(buffer, np.array([{}]))), "objects"),
    "cut.npy": (written(lambda buffer: np.save(buffer, np.arange(40)))[:-8], "cut short"),
    "wide.bin": (np.arange(1, 99, dtype=np.uint32).tobytes(), r"--data\.bin-dtype uint32"),
    "odd.bin": (b"abc", "uint16"),
    "cut.pt": (written(lambda buffer: torch.save(torch.arange(40), buffer))[:-30], "whole"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_faulty_file_is_named_with_its_line_and_cause(name, tmp_path, tokenizer, monkeypatch, small_blocks):
    monkeypatch.setattr(text, "RECORD_LIMIT", 5000)
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        tokens_of(save(tmp_path, name, content), tokenizer)


def test_a_folder_gives_its_data_files_in_order_and_no_strays(tmp_path, tokenizer):
    (tmp_path / "b").mkdir()
    (tmp_path / ".git").mkdir()
    write_jsonl(tmp_path / "a.jsonl", TEXTS[:20])
    write_jsonl(tmp_path / "b" / "c.jsonl", TEXTS[20:])
    for stray in (".DS_Store", "._a.jsonl", "Thumbs.db", "README.md", "photo.png", "a.jsonl~", ".git/x.txt"):
        save(tmp_path, stray, b"\xff stray")
    save(tmp_path, "empty.txt", "")
    for source in (tmp_path, f"{tmp_path}/**/*.jsonl", f"file://{tmp_path}", f"file://{tmp_path}/**/*.jsonl"):
        assert tokens_of(source, tokenizer) == expected_tokens(TEXTS, tokenizer)


def test_a_saved_datasets_folder_gives_the_split_that_fits(tmp_path, tokenizer):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:3])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set", num_shards={"train": 3, "test": 2})
    assert tokens_of(tmp_path / "set", tokenizer) == expected_tokens(TEXTS, tokenizer)
    both = (str(tmp_path / "set"),)
    (held_out,) = open_sources(DataConfig(train=both, validation=both), {}).validation
    assert [reading.file.location.split("/")[-2] for reading in held_out.readings] == ["test", "test"]


def test_ids_are_taken_as_they_are_and_a_matrix_loses_its_padding(tmp_path, tokenizer):
    flat = expected_tokens(TEXTS, tokenizer)
    rows = [torch.tensor(tokenizer.encode(value)) for value in TEXTS]
    matrix = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    np.save(tmp_path / "flat.npy", np.array(flat, ">i4"))
    np.save(tmp_path / "matrix.npy", np.asfortranarray(matrix.numpy()))
    np.array(flat, np.uint16).tofile(tmp_path / "raw.bin")
    save(
        tmp_path,
        "llmc.bin",
        np.array([20240520, 1, len(flat), *[0] * 253], "<i4").tobytes() + np.array(flat, "<u2").tobytes(),
    )
    torch.save(matrix.T.contiguous().T, tmp_path / "strided.pt")
    torch.save({"input_ids": torch.cat([matrix, matrix]).int()[len(rows) :]}, tmp_path / "offset.pt")
    torch.save(rows, tmp_path / "list.pt")
    save(tmp_path, "packed.pt.gz", gzip.compress((tmp_path / "list.pt").read_bytes()))
    for file in tmp_path.iterdir():
        assert tokens_of(file, tokenizer, pad_id=-100) == flat, file.name
    torch.save(torch.nn.utils.rnn.pad_sequence(rows, True, tokenizer.eos_id, "left"), tmp_path / "eos.pt")
    assert tokens_of(tmp_path / "eos.pt", tokenizer, pad_id=tokenizer.eos_id) == flat


def test_a_pickle_that_names_code_is_refused_and_not_run(tmp_path, tokenizer):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with zipfile.ZipFile(tmp_path / "code.pt", "w") as archive:
        archive.writestr("code/data.pkl", pickle.dumps(Marker()))
    with pytest.raises(UserError, match=r"\w+\.mkdir"):
        tokens_of(tmp_path / "code.pt", tokenizer)
    assert not (tmp_path / "ran").exists()


@given(
    st.lists(
        st.sampled_from(["fox", "नमस्ते", "日本語", "12", ".", "'s", " ", " ", "  ", "\n", "\n\n"]),
        min_size=200,
        max_size=600,
    )
)
def test_cutting_a_long_document_loses_nothing(tokenizer, parts):
    document = "".join(parts)
    ids = tokenize_in_pieces([document[:77], document[77:]], tokenizer)
    assert tokenizer.decode(ids) == document + "<|endoftext|>"


def test_a_large_text_file_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 10_000)
    (file,) = find_files(str(save(tmp_path, "book.txt", "word " * 600_000)))
    tracemalloc.start()
    length = sum(len(piece.text) for piece in chunks.pieces(Reading(file).documents(None)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == 2_999_999
    assert peak < 300_000


@pytest.mark.parametrize("source", ["", "**/*.txt"])
def test_links_neither_repeat_nor_drop_a_file(tokenizer, tmp_path, source):
    (tmp_path / "sub").mkdir()
    texts = [" ".join(sentences(3, seed)) for seed in (1, 2)]
    (tmp_path / "__a.txt").write_text(texts[0])
    (tmp_path / "sub" / "b.txt").write_text(texts[1])
    (tmp_path / "sub" / "up").symlink_to(tmp_path)
    (tmp_path / "z.txt").symlink_to(tmp_path / "__a.txt")
    assert tokens_of(tmp_path / source, tokenizer) == expected_tokens(texts, tokenizer)
    (tmp_path / "gone.txt").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match="unmounted"):
        tokens_of(tmp_path / source, tokenizer)
