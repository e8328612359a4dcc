import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from jaxlm import UserError
from jaxlm.tokenizer.loading import load_tokenizer, train_bpe
from tests.helpers import sentences

TEXTS = ["a\n\n1. item", " two  spaces ", "it 's 2024 , ok ?", "日本語 नमस्ते 🙂", "a<|endoftext|>b", ""]


@given(st.text())
def test_a_trained_bpe_gives_any_text_back(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_training_twice_gives_the_same_tokenizer(tokenizer):
    assert train_bpe(sentences(300), 320).fingerprint == tokenizer.fingerprint
    assert train_bpe(sentences(300), 319).fingerprint != tokenizer.fingerprint


def test_a_special_spelling_is_a_token_in_a_prompt_and_text_in_a_document(tokenizer):
    (plain,) = tokenizer.encode_plain(["a<|endoftext|>b"])
    assert tokenizer.eos_id in tokenizer.encode("a<|endoftext|>b")
    assert tokenizer.eos_id not in plain
    assert tokenizer.decode(plain) == "a<|endoftext|>b"


def test_transformers_reads_a_saved_tokenizer_alike(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [theirs(text).input_ids for text in TEXTS] == [tokenizer.encode(text) for text in TEXTS]
    assert [theirs.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS
    assert theirs.eos_token_id == tokenizer.eos_id
    assert load_tokenizer(str(tmp_path)).fingerprint == tokenizer.fingerprint


def test_truncation_and_padding_in_the_file_are_ignored(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=100)
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8-sig")
    bare = load_tokenizer(str(tmp_path / "bare" / "tokenizer.json"))
    assert bare.encode(TEXTS[2]) == tokenizer.encode(TEXTS[2])
    assert bare.eos_id == tokenizer.eos_id


def test_a_folder_with_only_a_vocabulary_and_merges_loads(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "new")
    tokenizers.Tokenizer.from_file(str(tmp_path / "new" / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    assert load_tokenizer(str(tmp_path)).encode(TEXTS[2]) == tokenizer.encode(TEXTS[2])


def test_what_is_no_tokenizer_is_refused(tmp_path):
    with pytest.raises(UserError, match=tmp_path.name):
        load_tokenizer(str(tmp_path))
    (tmp_path / "tokenizer.json").write_text('{"version":')
    with pytest.raises(UserError, match=r"/tokenizer\.json"):
        load_tokenizer(str(tmp_path))
    with pytest.raises(UserError, match="vocab_size 256"):
        train_bpe(["text"], 256)
