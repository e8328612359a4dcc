"""Prompts and references of the records that are not chats. tests/inference/test_answer_file.py has the chats."""

import pytest

from jaxlm.config import DataConfig
from jaxlm.data.prompts import PromptReader
from jaxlm.data.readers.items import OWN_DATA, Items
from jaxlm.data.sources import open_sources
from jaxlm.errors import UserError
from tests.chats import TOOL_CALLS, call, say


def read(record, tokenizer, **settings):
    config = DataConfig(train=(OWN_DATA,), **settings)
    (source,) = open_sources(config, {}, [Items([record])]).train
    (prompt,) = PromptReader(config, tokenizer, context=500).read(source)
    return tokenizer.decode(prompt.ids), prompt.reference


def test_a_labelled_text_has_its_labels_word_as_the_reference(tokenizer):
    settings = {"task": "classification", "labels": ("0=the", "1=river")}
    assert read({"sentence": "the river", "label": 1.0}, tokenizer, **settings) == ("the river", "river")
    assert read({"sentence": "the river"}, tokenizer, **settings) == ("the river", None)


def test_ids_are_cut_before_their_last_supervised_span(tokenizer):
    first, answer, second, last = (tokenizer.encode(text) for text in ("the", " fox", " a", " lazy dog"))
    ids = [*first, *answer, *second, *last, tokenizer.end_id]
    labels = [*[-100] * len(first), *answer, *[-100] * len(second), *last, tokenizer.end_id]
    assert read({"input_ids": ids, "labels": labels}, tokenizer) == ("the fox a", " lazy dog")


def test_a_pair_of_plain_texts_has_their_common_words_as_its_prompt(tokenizer):
    assert read({"chosen": "the lazy dog", "rejected": "the lazy fox"}, tokenizer) == ("the lazy", " dog")


def test_the_users_names_for_keys_apply(tokenizer):
    record = {"ask": "the fox", "said": "jumps"}
    assert read(record, tokenizer, fields=("ask=prompt", "said=completion")) == ("the fox", "jumps")


def test_a_call_of_a_tool_is_the_reference_as_the_template_writes_it(chatty):
    ours, theirs = chatty
    messages = [say("user", "the river"), call("tide", {"harbour": "stone"}, content="")]
    prompt, reference = read({"messages": messages}, ours.with_chat_template(TOOL_CALLS), task="chat")
    whole = theirs.apply_chat_template(messages, chat_template=TOOL_CALLS, tokenize=False)
    assert "tide" not in prompt
    assert whole.endswith(f"assistant\n{reference}<|im_end|>\n")


def test_a_record_without_any_key_is_refused_as_empty(tokenizer):
    with pytest.raises(UserError, match="it is empty"):
        read({}, tokenizer)
