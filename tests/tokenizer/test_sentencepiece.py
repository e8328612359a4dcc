import io
import json

import pytest
import sentencepiece
import transformers
from hypothesis import given
from hypothesis import strategies as st

import jaxlm
from jaxlm.data import chunks
from jaxlm.tokenizer.loading import load_tokenizer
from tests.helpers import WORDS, sentences, tokenize_in_pieces

KINDS = {
    "unigram": {"vocab_size": 70},
    "bpe": {"vocab_size": 100, "model_type": "bpe", "user_defined_symbols": ["<sep>"], "pad_id": 3},
    "llama": {
        **{"vocab_size": 320, "model_type": "bpe", "byte_fallback": True, "split_digits": True},
        **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
    },
}
PARTS = [*WORDS.split(), " ", " ", "  ", "\n", ".", "<sep>", "ﬁ", "e\u0301", "🙂", "Ω", "क़ि"]


@pytest.fixture(scope="module", params=KINDS)
def model_file(request, tmp_path_factory):
    model = io.BytesIO()
    file = tmp_path_factory.mktemp("sp") / "mine.model"
    options = {"model_writer": model, "minloglevel": 2, "hard_vocab_limit": False, **KINDS[request.param]}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([*sentences(200), "<s/>"] * 2), **options)
    file.write_bytes(model.getvalue())
    return file


@pytest.fixture(scope="module")
def implementations(model_file, tmp_path_factory):
    """The same model in the SentencePiece library, in jaxlm after a save, and in transformers from that save."""
    folder = tmp_path_factory.mktemp("saved")
    load_tokenizer(str(model_file)).save(folder)
    original = sentencepiece.SentencePieceProcessor(model_file=str(model_file))
    return original, load_tokenizer(str(folder)), transformers.AutoTokenizer.from_pretrained(folder)


@given(st.lists(st.sampled_from(PARTS), max_size=30).map("".join))
def test_ids_are_sentencepieces_own_here_and_in_transformers(implementations, text):
    original, ours, theirs = implementations
    assert ours.encode(text) == original.encode(text) == theirs(text).input_ids
    if original.unk_id() not in original.encode(text):
        assert ours.decode(ours.encode(text)) == original.decode(original.encode(text))


def test_a_special_spelling_stays_text_in_a_document(implementations, tmp_path):
    original, ours, theirs = implementations
    assert ours.encode("fox</s>dog") == theirs("fox</s>dog").input_ids
    assert ours.encode("fox</s>dog").count(original.eos_id()) == 1
    theirs.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    for tokenizer in (ours, load_tokenizer(str(tmp_path))):
        assert tokenizer.encode_plain(["fox</s>dog"]) == [original.encode("fox</s>dog")]


def test_a_long_document_is_cut_without_a_trace_and_opens_as_a_prompt_does(model_file, monkeypatch, tmp_path):
    monkeypatch.setattr(chunks, "PIECE_CHARACTERS", 60)
    (tmp_path / "spiece.model").write_bytes(model_file.read_bytes())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": True}))
    tokenizer = load_tokenizer(str(tmp_path))
    text = " ".join(sentences(20))
    ids = tokenize_in_pieces([text], tokenizer)
    original = sentencepiece.SentencePieceProcessor(model_file=str(model_file))
    assert ids.tolist() == original.encode(text, add_bos=True, add_eos=True)
    tokenizer.save(tmp_path / "saved")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")(text).input_ids == ids[:-1].tolist()
    assert load_tokenizer(str(tmp_path / "saved")).fingerprint == tokenizer.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("model_file", ["bpe"], indirect=True)
def test_it_travels_with_a_run_and_its_export(model_file, config, tmp_path):
    out = jaxlm.export(jaxlm.train(config, {"data.tokenizer": str(model_file), "train.steps": 1}), tmp_path / "out")
    assert (out / "tokenizer.model").read_bytes() == model_file.read_bytes()
    model, tokenizer = jaxlm.load(out)
    greedy = {"temperature": 0, "max_new_tokens": 5}
    original = sentencepiece.SentencePieceProcessor(model_file=str(model_file))
    prompt = original.encode("the fox")
    (ids,) = jaxlm.generate_ids(model, [prompt], **greedy)
    assert "the fox" + jaxlm.generate(model, tokenizer, "the fox", **greedy) == original.decode(prompt + ids)
