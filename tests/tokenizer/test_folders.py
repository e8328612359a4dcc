"""A tokenizer folder gives the same ids as in transformers, whichever of its files hold the settings."""

import json

import pytest
import sentencepiece
import transformers

from jaxlm import UserError
from jaxlm.tokenizer.chat import Chat
from jaxlm.tokenizer.loading import load_tokenizer, tokenizer_in
from jaxlm.tokenizer.messages import Dialogue
from tests import helpers
from tests.chats import TIDE, turns


def configure(folder, **settings):
    file = folder / "tokenizer_config.json"
    existing = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(existing | settings))
    return folder


def assert_same_ids(folder, *texts):
    ours = load_tokenizer(str(folder))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ours.save(folder / "saved")
    for one in (
        ours,
        load_tokenizer(str(folder / "saved")),
        transformers.AutoTokenizer.from_pretrained(folder / "saved"),
    ):
        assert [one.encode(text) for text in texts] == [theirs.encode(text) for text in texts]
    return ours


def list_added(first):
    tokens = {"<|end|>": True, "<cite>": False}
    return {str(n): {"content": x, "special": tokens[x], "normalized": False} for n, x in enumerate(tokens, first)}


@pytest.fixture
def llama2(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(helpers.train_llama2_tokenizer())
    return configure(tmp_path, tokenizer_class="LlamaTokenizer", bos_token="<s>", eos_token="</s>", unk_token="<unk>")


@pytest.mark.parametrize("file", ["tokenizer_config.json", "added_tokens.json"])
def test_tokens_added_beside_a_sentencepiece_model_keep_their_ids(llama2, file):
    configure(llama2, add_bos_token=True)
    if "config" in file:
        configure(llama2, added_tokens_decoder=list_added(318))
    else:
        (llama2 / file).write_text(json.dumps({"<|end|>": 318, "<cite>": 319}))
    ours = assert_same_ids(llama2, "the fox<|end|>", "a<cite> dog <|end|>the")
    assert ours.encode("fox<cite><|end|>")[-2:] == [319, 318]


def test_llamas_class_opens_with_the_start_token_unless_told_not_to(llama2):
    original = sentencepiece.SentencePieceProcessor(model_file=str(llama2 / "tokenizer.model"))
    assert load_tokenizer(str(llama2)).encode("the fox") == original.encode("the fox", add_bos=True)
    assert load_tokenizer(str(configure(llama2, add_bos_token=False))).encode("the fox") == original.encode("the fox")


def test_tokens_that_only_the_config_lists_or_names_are_added(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    configure(tmp_path, added_tokens_decoder=list_added(320), pad_token="q")
    ours = assert_same_ids(tmp_path, "the<|end|> a <cite>", "a quick fox")
    assert (ours.encode("<cite>"), ours.encode_plain(["<cite>"])) == ([321], [[321]])
    assert 320 not in ours.encode_plain(["<|end|>"])[0]
    assert tokenizer_in(tmp_path, of_a_run=True).fingerprint == tokenizer.fingerprint


def test_the_config_decides_on_spaces_and_on_the_end_token(tokenizer, llama2):
    assert_same_ids(configure(llama2, add_prefix_space=False, add_bos_token=True), "the fox")
    folder = llama2 / "other"
    tokenizer.save(folder)
    (folder / "special_tokens_map.json").write_text('{"eos_token": "q"}')
    assert load_tokenizer(str(folder)).eos_id == transformers.AutoTokenizer.from_pretrained(folder).eos_token_id != 0
    stripping = {"0": {"content": "<|endoftext|>", "special": True, "lstrip": True, "rstrip": True}}
    assert_same_ids(configure(folder, added_tokens_decoder=stripping), "the <|endoftext|> fox")


def test_a_config_that_contradicts_the_tokenizer_is_named(tokenizer, tmp_path, said):
    tokenizer.save(tmp_path)
    assert_same_ids(configure(tmp_path, add_bos_token=True), "the fox")
    assert "add_bos_token" in said()
    load_tokenizer(str(configure(tmp_path, pad_token="<nowhere>")))
    assert "<nowhere>" in said()
    with pytest.raises(UserError, match=r"<\|end\|>.* 400"):
        load_tokenizer(str(configure(tmp_path, added_tokens_decoder=list_added(400))))


def test_a_template_for_tools_serves_the_conversations_that_have_some(tokenizer, tmp_path):
    theirs = helpers.chat_tokenizer(tokenizer, tmp_path)
    theirs.chat_template = {"default": helpers.CHATML, "tool_use": "{{ tools | tojson }}" + helpers.CHATML}
    theirs.save_pretrained(tmp_path)
    load_tokenizer(str(tmp_path)).save(tmp_path / "saved")
    for variables in ({}, {"tools": [TIDE]}):
        expected = theirs.apply_chat_template(turns("a"), add_generation_prompt=True, **variables)["input_ids"]
        assert Chat(load_tokenizer(str(tmp_path / "saved"))).prompt(Dialogue(turns("a"), variables)) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"eos_token": "<nowhere>"}, "eos_token.*<nowhere>"), ({"add_prefix_space": True}, "add_prefix_space")],
)
def test_a_contradiction_that_would_change_the_ids_of_documents_is_refused(tokenizer, tmp_path, settings, message):
    tokenizer.save(tmp_path)
    with pytest.raises(UserError, match=message):
        load_tokenizer(str(configure(tmp_path, **settings)))
