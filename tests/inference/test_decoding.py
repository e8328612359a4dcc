"""The decoding loop's memory, compilation and context limit. tests/models compares each family with transformers."""

import re

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.sections import Sampling
from jaxlm.inference import decoding
from jaxlm.inference.decoding import decode
from tests import family_models
from tests.helpers import load_in_transformers, random_ids, torch_logits

GREEDY = Sampling(max_new_tokens=25, temperature=0)


@pytest.fixture(scope="module")
def model(hf_folder):
    return jaxlm.load(hf_folder)[0]


def start_decoding(model, prompts):
    """Takes one step. Returns the remaining steps, and the new device arrays that they hold on to."""
    before = {id(array): array for array in jax.live_arrays()}
    steps = decode(model, prompts, GREEDY, stop_ids=())
    next(steps)
    return steps, [array for array in jax.live_arrays() if id(array) not in before]


@pytest.mark.parametrize("length", [5, 64])
def test_at_the_context_limit_the_oldest_quarter_is_dropped(model, hf_folder, length):
    theirs = load_in_transformers(hf_folder)
    window = random_ids(length).tolist()
    steps = list(decode(model, [window], Sampling(max_new_tokens=85, temperature=0), stop_ids=()))
    assert len(steps) == 85
    for tokens in steps:
        assert tokens[0] == torch_logits(theirs, [window])[0, -1].argmax()
        window.append(tokens[0])
        if len(window) > 64:
            window = window[-48:]


def answers_of(steps):
    answers = {}
    for tokens in steps:
        for row, token in tokens.items():
            answers.setdefault(row, []).append(token)
    return [answers[row] for row in sorted(answers)]


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1, "repetition_penalty": 1.5}], ids=str)
def test_a_finished_row_is_refilled_and_each_prompt_gets_the_answer_that_it_gets_alone(model, monkeypatch, settings):
    monkeypatch.setattr(decoding, "_MAX_CPU_SLOTS", 4)
    sampling = Sampling(max_new_tokens=25, **settings)
    stop_ids = range(30)
    prompts = [random_ids(length, seed=length).tolist() for length in range(60, 0, -3)]  # some outgrow the context
    steps = list(decode(model, prompts, sampling, stop_ids))
    answers = answers_of(steps)
    assert answers == [answers_of(decode(model, [prompt], sampling, stop_ids))[0] for prompt in prompts]
    assert len({len(answer) for answer in answers}) > 5

    last_start = next(number for number, tokens in enumerate(steps) if len(prompts) - 1 in tokens)
    assert {len(tokens) for tokens in steps[:last_start]} == {4}


def test_prompts_of_similar_length_share_their_programs(model, compiled):
    def decode_prompts_of(length):
        list(decode(model, [[1] * length] * 5, Sampling(max_new_tokens=3, temperature=0), stop_ids=()))

    decode_prompts_of(17)
    assert compiled
    compiled.clear()
    for length in (18, 25, 32):
        decode_prompts_of(length)
    assert compiled == []


def test_a_sliding_layers_cache_holds_only_its_window(tmp_path):
    """Of this model's three layers, two have a window of 5 tokens, and one sees the whole context of 64."""
    theirs = family_models.build("gemma3_text")
    theirs.save_pretrained(tmp_path)
    _, held = start_decoding(jaxlm.load(tmp_path)[0], [[1, 2, 3], [4] * 13])
    keys_and_values_per_token = 2 * theirs.config.num_key_value_heads * theirs.config.head_dim
    cache_size = sum(array.size for array in held if array.ndim > 2)
    assert cache_size == 2 * (5 + 64 + 5) * keys_and_values_per_token


def test_a_step_donates_its_cache_to_the_next(model):
    steps, held = start_decoding(model, [[1, 2, 3]])
    cache = [array for array in held if array.ndim > 2]
    next(steps)
    assert cache
    assert all(array.is_deleted() for array in cache)


def test_the_layers_update_a_donated_cache_without_copying_it(model):
    def step(model, tokens, positions, cache):
        return model.hidden(model.embed(tokens), positions, cache=cache)

    cache = jax.eval_shape(lambda ids: model.hidden(model.embed(ids)).cache, random_ids(1, 64))
    lowered = jax.jit(step, donate_argnames="cache").lower(model, random_ids(1, 1), np.array([[3]], np.int32), cache)
    shape = ",".join(str(size) for size in jax.tree.leaves(cache)[0].shape)
    operations = re.findall(rf"= f32\[(?:1,)?{shape}\]\S* ([\w-]+)\(", lowered.compile().as_text())
    assert operations
    assert "copy" not in operations


def test_decoding_in_bf16_casts_the_matrices_once(hf_folder):
    model, _ = jaxlm.load(hf_folder, precision="bf16")
    matrices = [array for array in jax.tree.leaves(model) if array.ndim > 1]
    assert {matrix.dtype.name for matrix in matrices} == {"float32"}
    steps, held = start_decoding(model, [[1, 2, 3]])
    copies = [array for array in held if array.ndim == 2 and array.dtype.name == "bfloat16"]
    assert sorted(copy.shape for copy in copies) == sorted(matrix.shape for matrix in matrices)

    for matrix in matrices:
        matrix.delete()  # a step that still read it would now fail
    assert len(list(steps)) == GREEDY.max_new_tokens - 1
