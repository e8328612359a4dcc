import dataclasses

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import jaxlm
from jaxlm.config import ModelConfig
from jaxlm.config.sections import Sampling
from jaxlm.inference.generation import Conversation, complete
from jaxlm.models.building import build_own_model
from tests import chats, helpers

PROMPTS = ["the", "a quick brown fox jumps over the lazy river stone", "日本語"]
GREEDY = Sampling(max_new_tokens=25, temperature=0)


@pytest.fixture(scope="module")
def model(hf_folder):
    return jaxlm.load(hf_folder)[0]


def test_a_greedy_batch_matches_transformers_on_each_prompt_alone(model, tokenizer, hf_folder):
    theirs = helpers.load_in_transformers(hf_folder)
    by_penalty = {}
    for penalty in (1.0, 1.7):
        by_penalty[penalty] = complete(
            model, tokenizer, PROMPTS, dataclasses.replace(GREEDY, repetition_penalty=penalty)
        )
        for completion in by_penalty[penalty]:
            ids = torch.tensor([tokenizer.encode(completion.prompt)])
            expected = theirs.generate(ids, do_sample=False, max_new_tokens=25, repetition_penalty=penalty)
            assert completion.token_ids == expected[0, ids.shape[1] :].tolist()
    assert by_penalty[1.0] != by_penalty[1.7]


@pytest.mark.slow
def test_a_seeded_sample_is_the_same_in_a_batch_and_alone_also_past_the_context(model, tokenizer):
    def generate(prompts, seed=3):
        return jaxlm.generate(
            model, tokenizer, prompts, max_new_tokens=90, temperature=1, top_k=50, top_p=0.9, seed=seed
        )

    *together, repeat = generate([*PROMPTS, PROMPTS[0]])
    assert together == [generate(prompt) for prompt in PROMPTS]
    assert repeat != together[0]
    assert generate(PROMPTS[0], seed=4) != together[0]


def test_an_empty_prompt_starts_a_document(model, tokenizer):
    expected = jaxlm.generate(model, tokenizer, "<|endoftext|>", temperature=0)
    assert jaxlm.generate(model, tokenizer, "", temperature=0) == expected


def test_no_prompts_give_no_texts(model, tokenizer):
    assert jaxlm.generate(model, tokenizer, []) == []


def test_messages_are_answered_as_in_transformers(chatty, tmp_path):
    theirs = helpers.torch_llama(vocab_size=322, max_position_embeddings=256)
    theirs.save_pretrained(tmp_path)
    model, _ = jaxlm.load(tmp_path)
    tokenizer, their_tokenizer = chatty
    tokenizer = tokenizer.with_chat_template(chats.TOOL_CALLS)
    with_tool_call = [*chats.turns("a"), chats.call("tide", {"x": 1}), chats.say("tool", "6")]
    conversations = [chats.turns("the fox"), with_tool_call]

    end_ids = [0, 321]
    expected = []
    for messages in conversations:
        options = {"chat_template": chats.TOOL_CALLS, "add_generation_prompt": True, "return_tensors": "pt"}
        ids = their_tokenizer.apply_chat_template(messages, tools=[chats.TIDE], **options)["input_ids"]
        new_ids = theirs.generate(ids, do_sample=False, max_new_tokens=9, eos_token_id=end_ids)[0, ids.shape[1] :]
        expected.append(tokenizer.decode(token for token in new_ids.tolist() if token not in end_ids))
    settings = {"tools": [chats.TIDE], "temperature": 0, "max_new_tokens": 9}
    assert jaxlm.generate(model, tokenizer, conversations, **settings) == expected
    assert jaxlm.generate(model, tokenizer, conversations[0], **settings) == expected[0]


class Scripted(nnx.Module):
    """Predicts the next token of a fixed script, which the first token of a row selects."""

    def __init__(self, scripts):
        self.scripts = nnx.Variable(jax.numpy.asarray(scripts))  # [vocab, context + 1]

    def __call__(self, ids):
        next_ids = self.scripts[...][ids[:, 0], 1 : ids.shape[1] + 1]
        return jax.nn.one_hot(next_ids, len(self.scripts[...]))


def scripted_model(tokenizer, answers, eos_token_id=(0,)):
    """Returns a model that continues each prompt in `answers` with those ids, and then with the end token, 0."""
    config = ModelConfig(vocab_size=330, max_position_embeddings=64, eos_token_id=eos_token_id)
    scripts = np.zeros((config.vocab_size, config.max_position_embeddings + 1), np.int32)
    for prompt, answer in answers.items():
        ids = tokenizer.encode(prompt) + answer
        scripts[ids[0], : len(ids)] = ids
    return build_own_model(lambda: Scripted(scripts), config, seed=0)


def test_a_row_stops_at_the_models_end_token_while_others_go_on(tokenizer):
    fox = tokenizer.encode(" fox")
    long_answer = tokenizer.encode(" dog" * 30)
    model = scripted_model(tokenizer, {"a": [*fox, 7, *fox], "the": long_answer}, eos_token_id=(7,))
    stopped, unstopped = complete(model, tokenizer, ["a", "the"], GREEDY)
    assert (stopped.text, stopped.token_ids, stopped.finish_reason) == (" fox", [*fox, 7], "stop")
    assert (unstopped.token_ids, unstopped.finish_reason) == (long_answer[:25], "length")


def test_an_embedding_row_beyond_the_tokenizer_writes_no_text(tokenizer):
    answer = [*tokenizer.encode(" fox"), 325, *tokenizer.encode(" dog")]
    (completion,) = complete(scripted_model(tokenizer, {"a": answer}), tokenizer, ["a"], GREEDY)
    assert 325 in completion.token_ids
    assert completion.text == " fox dog"


def test_streamed_pieces_never_split_a_character(tokenizer):
    text = " żółw 🙂 中文"
    ids = tokenizer.encode(text)
    model = scripted_model(tokenizer, {"a": ids})
    pieces = []
    assert jaxlm.generate(model, tokenizer, "a", temperature=0, on_text=lambda _, piece: pieces.append(piece)) == text
    assert "".join(pieces) == text
    assert 5 < len(pieces) < len(ids)


def test_a_text_ends_before_a_stop_string_and_none_of_that_is_streamed(tokenizer):
    with_stop = tokenizer.encode("a EN the END fox ENDED")
    with_half_a_stop = tokenizer.encode("a dog sleeps over the stone and a river EN")
    model = scripted_model(tokenizer, {"a": with_stop, "the": with_half_a_stop})
    sampling = Sampling(max_new_tokens=len(with_half_a_stop), temperature=0, stop=("END", ""))
    streamed = ["", ""]

    def on_text(row, piece):
        streamed[row] += piece

    first, second = complete(model, tokenizer, ["a", "the"], sampling, on_text)
    assert (first.text, first.finish_reason) == ("a EN the ", "stop")
    assert tokenizer.decode(first.token_ids) == "a EN the END"
    assert second.text.endswith("river EN")
    assert second.finish_reason == "length"
    assert streamed == [first.text, second.text]


@pytest.mark.parametrize(
    ("prompts", "options", "telling"),
    [
        ([1, 2], {}, r"tokenizer\.decode"),
        (chats.say("user", "a"), {}, "dict"),
        ("a", {"tools": [chats.TIDE]}, "tools"),
        ("a", {"do_sample": True}, "do_sample.*temperature"),
    ],
)
def test_wrong_arguments_of_generate_are_refused(model, tokenizer, prompts, options, telling):
    with pytest.raises(jaxlm.UserError, match=telling):
        jaxlm.generate(model, tokenizer, prompts, **options)


@pytest.mark.parametrize(
    ("prompt", "options", "telling"),
    [([], {}, r"\b64\b"), ([1] * 65, {}, r"\b65\b"), ([320], {}, r"\b319\b"), ([1], {"stop": "a"}, "stop")],
)
def test_wrong_arguments_of_generate_ids_are_refused(model, prompt, options, telling):
    with pytest.raises(jaxlm.UserError, match=telling):
        jaxlm.generate_ids(model, [prompt], **options)


def test_a_wrong_type_of_first_argument_is_named(model, tokenizer, tmp_path):
    with pytest.raises(jaxlm.UserError, match="tuple"):
        jaxlm.export((model, tokenizer), tmp_path / "out")
    with pytest.raises(jaxlm.UserError, match=r"config.*dict"):
        jaxlm.train({"train.steps": 1})


def test_a_system_message_or_tools_that_the_template_leaves_out_are_refused(model, tokenizer):
    template = helpers.PLAIN_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    tokenizer = tokenizer.with_chat_template(template)
    with pytest.raises(jaxlm.UserError, match="system"):
        jaxlm.generate(model, tokenizer, [chats.say("system", "Be brief."), *chats.turns("a")])
    with pytest.raises(jaxlm.UserError, match="system"):
        Conversation(model, tokenizer, "Be brief.")
    with pytest.raises(jaxlm.UserError, match=r"template.*tools"):
        jaxlm.generate(model, tokenizer, chats.turns("a"), tools=[chats.TIDE])
