import re

import jax
import numpy as np
import pytest
import torch
import transformers

import jaxlm
from jaxlm.config.sampling import Sampling
from jaxlm.inference import decoding
from jaxlm.inference.generation import complete
from jaxlm.inference.sampling import sample
from tests.helpers import load_in_transformers, random_ids, torch_logits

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
