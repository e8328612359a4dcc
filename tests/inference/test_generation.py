import dataclasses
import re

import jax
import numpy as np
import pytest
import torch
import transformers

import jaxlm
from jaxlm.config.sections import Sampling
from jaxlm.inference import decoding
from jaxlm.inference.generation import complete
from jaxlm.inference.sampling import sample
from tests import chats
from tests.helpers import load_in_transformers, random_ids, torch_llama, torch_logits

PROMPTS = ["the", "a quick brown fox jumps over the lazy river stone", "日本語"]


@pytest.fixture(scope="module")
def loaded(hf_folder):
    return jaxlm.load(hf_folder)


def test_a_greedy_batch_matches_transformers_on_each_prompt_alone(loaded, hf_folder):
    reference = load_in_transformers(hf_folder)
    for completion in complete(*loaded, PROMPTS, Sampling(max_new_tokens=25, temperature=0)):
        ids = loaded[1].encode(completion.prompt)
        expected = reference.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=25)[0, len(ids) :]
        assert completion.token_ids == expected.tolist()


@pytest.mark.slow
def test_a_seeded_sample_is_the_same_in_a_batch_and_alone_also_past_the_context(loaded):
    settings = {"max_new_tokens": 90, "temperature": 1, "top_k": 50, "top_p": 0.9, "seed": 3}
    together = jaxlm.generate(*loaded, [*PROMPTS, PROMPTS[0]], **settings)
    assert together[:3] == [jaxlm.generate(*loaded, prompt, **settings) for prompt in PROMPTS]
    assert together[3] != together[0]
    assert jaxlm.generate(*loaded, PROMPTS[0], **settings | {"seed": 4}) != together[0]


@pytest.mark.parametrize("length", [5, 64])
def test_at_the_context_limit_the_oldest_quarter_is_dropped(loaded, hf_folder, length):
    reference, window = load_in_transformers(hf_folder), random_ids(length).tolist()
    steps = list(decoding.decode(loaded[0], [window], Sampling(max_new_tokens=85, temperature=0), stop_ids=()))
    assert len(steps) == 85
    for tokens in steps:
        assert tokens[0] == torch_logits(reference, [window])[0, -1].argmax()
        window = [*window, tokens[0]]
        window = window[-48:] if len(window) > 64 else window


def test_a_row_stops_at_its_end_token_while_others_go_on(loaded, hf_folder):
    greedy = Sampling(max_new_tokens=6, temperature=0)
    first, second = complete(*loaded, PROMPTS[:2], greedy)
    stop = next(token for token in first.token_ids[1:] if token not in second.token_ids)
    stopped, going = complete(*jaxlm.load(hf_folder, eos_token_id=stop), PROMPTS[:2], greedy)
    assert stopped.token_ids == first.token_ids[: first.token_ids.index(stop) + 1]
    assert stopped.text == loaded[1].decode(stopped.token_ids[:-1])
    assert (stopped.finish_reason, going) == ("stop", second)


def test_streamed_pieces_never_split_a_character(loaded, monkeypatch):
    text = " żółw 🙂 中文"
    steps = [{0: token} for token in loaded[1].encode(text)]
    monkeypatch.setattr("jaxlm.inference.generation.decode", lambda *_: steps)
    pieces = []
    assert jaxlm.generate(*loaded, "a", on_text=lambda _, piece: pieces.append(piece)) == text
    assert "".join(pieces) == text
    assert 5 < len(pieces) < len(steps)


@pytest.mark.slow
def test_prompts_of_similar_length_share_their_programs(loaded, compiled):
    def run(length):
        return list(decoding.decode(loaded[0], [[1] * length] * 5, Sampling(max_new_tokens=3), ()))

    run(17)
    assert "jit(_prefill)" in compiled
    compiled.clear()
    for length in (18, 25, 32):
        run(length)
    assert compiled == []


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.7, 0, 1), (1.5, 4, 1), (1, 0, 0.8), (2, 6, 0.6), (1, 99, 1e-6)]
)
def test_draws_follow_the_distribution_that_transformers_defines(temperature, top_k, top_p):
    logits = np.random.default_rng(0).normal(size=(1, 12)).astype(np.float32)
    warpers = [transformers.TemperatureLogitsWarper(float(temperature)), transformers.TopKLogitsWarper(top_k or 12)]
    warped = transformers.LogitsProcessorList([*warpers, transformers.TopPLogitsWarper(top_p)])(
        None, torch.tensor(logits)
    )
    expected = warped.softmax(-1)[0].numpy()
    seeds = jax.random.bits(jax.random.key(0), (20_000, 2))
    draws = sample(logits.repeat(20_000, 0), seeds, 0, temperature=temperature, top_k=top_k, top_p=top_p)
    found = np.bincount(draws, minlength=12) / 20_000
    np.testing.assert_array_equal(found > 0, expected > 0)
    np.testing.assert_allclose(found, expected, atol=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0.5, 6])
def test_top_p_draws_the_same_from_a_shortlist_as_from_the_sorted_vocabulary(spread):
    logits = np.random.default_rng(0).normal(0, spread, size=(100, 3000)).astype(np.float32)
    seeds = jax.random.bits(jax.random.key(0), (100, 2))
    found, expected = (sample(logits, seeds, 7, temperature=0.9, top_k=k, top_p=0.9) for k in (0, 3000))
    np.testing.assert_array_equal(found, expected)
    ranks = (logits > np.take_along_axis(logits, np.asarray(found)[:, None], 1)).sum(1)
    assert (ranks.max() >= 1024) == (spread < 1)


def test_a_decoding_step_updates_its_cache_in_place(loaded):
    arrays, structure = jax.tree.flatten(loaded[0])
    _, cache = decoding._prefill(structure, arrays, random_ids(1, 16), np.array([3], np.int32), 64)
    program = decoding._step.lower(structure, arrays, random_ids(1), np.array([3], np.int32), cache).compile().as_text()
    made = re.findall(r"= f32\[(?:1,)?2,64,8\]\S* ([\w-]+)\(", program)
    assert made
    assert "copy" not in made


def test_an_empty_prompt_starts_a_document(loaded):
    assert jaxlm.generate(*loaded, "", temperature=0) == jaxlm.generate(*loaded, "<|endoftext|>", temperature=0)
    assert jaxlm.generate(*loaded, []) == []


def test_mistakes_in_python_get_a_message(hf_folder):
    model, tokenizer = jaxlm.load(hf_folder)
    for call, message in [
        (lambda: model([[1, 2], [3]]), "differ in length"),
        (lambda: model([[1, 2], [3, 4]], [[1, 1]]), r"shape \[1, 2\]"),
        (lambda: jaxlm.generate(model, tokenizer, [1, 2]), "A prompt is a text"),
        (lambda: jaxlm.generate(model, tokenizer, "a", do_sample=True), "There are max_new_tokens, temperature"),
        (lambda: jaxlm.export((model, tokenizer), "out"), "and not a tuple"),
        (lambda: jaxlm.train({"train.steps": 1}), "Settings go second"),
    ]:
        with pytest.raises(jaxlm.UserError, match=message):
            call()


def test_the_repetition_penalty_is_transformers(loaded, hf_folder):
    reference, greedy = load_in_transformers(hf_folder), Sampling(max_new_tokens=25, temperature=0)
    penalized = complete(*loaded, PROMPTS, dataclasses.replace(greedy, repetition_penalty=1.7))
    assert penalized != complete(*loaded, PROMPTS, greedy)
    for completion in penalized:
        ids = torch.tensor([loaded[1].encode(completion.prompt)])
        expected = reference.generate(ids, do_sample=False, max_new_tokens=25, repetition_penalty=1.7)
        assert completion.token_ids == expected[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("top_p", [1.0, 0.6])
def test_min_p_keeps_the_tokens_that_transformers_keeps(top_p):
    scores = torch.tensor([[0.0, -3, -0.4, -1, -9, -1.3, -2]]) / 2
    for warper in (transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(0.55)):
        scores = warper(None, scores)
    logits, seeds = np.tile([0.0, -3, -0.4, -1, -9, -1.3, -2], (300, 1)), np.arange(600, dtype=np.uint32).reshape(-1, 2)
    drawn = sample(logits, seeds, 0, temperature=2, top_k=0, top_p=top_p, min_p=0.55)
    assert set(drawn.tolist()) == set(np.flatnonzero(scores[0].isfinite()))


def test_a_text_ends_before_a_stop_string_and_none_of_that_is_streamed(loaded, monkeypatch):
    texts = [
        loaded[1].encode(text) for text in ("a EN the END fox ENDED", "a dog sleeps over the stone and a river EN")
    ]
    steps = [{row: ids[n] for row, ids in enumerate(texts) if n < len(ids)} for n in range(max(map(len, texts)))]
    monkeypatch.setattr("jaxlm.inference.generation.decode", lambda *_: steps)
    pieces = [[], []]
    first, second = complete(*loaded, ["a", "a"], Sampling(stop=("END", "")), lambda row, x: pieces[row].append(x))
    assert (first.text, first.finish_reason, loaded[1].decode(first.token_ids)) == ("a EN the ", "stop", "a EN the END")
    assert (second.text[-8:], second.finish_reason) == ("river EN", "length")
    assert ["".join(one) for one in pieces] == [first.text, second.text]


def test_messages_are_answered_as_in_transformers(chatty, tmp_path):
    reference = torch_llama(vocab_size=322, max_position_embeddings=256)
    reference.save_pretrained(tmp_path)
    model, tokenizer = jaxlm.load(tmp_path)[0], chatty[0].with_chat_template(chats.TOOL_CALLS)
    asked, expected = (
        [chats.turns("the fox"), [*chats.turns("a"), chats.call("tide", {"x": 1}), chats.say("tool", "6")]],
        [],
    )
    for messages in asked:
        options = {"chat_template": chats.TOOL_CALLS, "add_generation_prompt": True, "return_tensors": "pt"}
        ids = chatty[1].apply_chat_template(messages, tools=[chats.TIDE], **options)["input_ids"]
        new = reference.generate(ids, do_sample=False, max_new_tokens=9, eos_token_id=[0, 321])[0, ids.shape[1] :]
        expected.append(tokenizer.decode(token for token in new.tolist() if token not in (0, 321)))
    settings = {"tools": [chats.TIDE], "temperature": 0, "max_new_tokens": 9}
    assert jaxlm.generate(model, tokenizer, asked, **settings) == expected
    assert jaxlm.generate(model, tokenizer, asked[0], **settings) == expected[0]
