"""The decoding loop's memory, compilation and context limit. tests/models compares each family with transformers."""

import re

import jax
import numpy as np
import pytest
import torch

import jaxlm
from jaxlm import UserError
from jaxlm.config.sections import Sampling
from jaxlm.inference import decoding
from jaxlm.inference.decoding import decode
from jaxlm.inference.slots import Slots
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


@pytest.mark.parametrize("family", ["olmo2", "gemma3_text"])
def test_answers_are_transformers_while_the_cache_grows_shrinks_and_loses_slots(family, tmp_path, monkeypatch):
    """The prefill runs layer by layer, as it does for a deep model."""
    theirs = family_models.build(family, max_position_embeddings=128)
    theirs.save_pretrained(tmp_path)
    monkeypatch.setattr("jaxlm.models.base._MIN_LAYERS_TO_SPLIT", 1)
    for name, value in {"_MAX_CPU_SLOTS": 4, "_FEW_CPU_SLOTS": 2, "_MIN_CAPACITY": 32}.items():
        monkeypatch.setattr(decoding, name, value)
    monkeypatch.setattr(decoding, "_STEPS_BEFORE_SHORTENING", 3)
    shapes = []
    monkeypatch.setattr(Slots, "resize", lambda self, new, real=Slots.resize: real(self, new) or shapes.append(new))

    prompts = [random_ids(length, seed=length).tolist() for length in (30, 3, 4, 5, 6, 7, 8, 9, 10, 11, 29)]
    lengths = [5, 9, 20, 7, 12, 3, 20, 6, 4, 18, 20]
    answers = [[] for _ in prompts]
    ended = set()
    for tokens in decode(jaxlm.load(tmp_path)[0], prompts, Sampling(20, temperature=0), (), ended=ended):
        for row, token in tokens.items():
            answers[row].append(token)
        ended.update(row for row in tokens if len(answers[row]) == lengths[row])
    assert set(shapes) >= {(4, 32), (4, 64), (2, 64)}
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer == torch_logits(theirs, [prompt + answer])[0, len(prompt) - 1 : -1].argmax(-1).tolist()


def test_long_prompts_get_fewer_slots_on_a_cpu(model, monkeypatch):
    for name, value in {"_MAX_CPU_SLOTS": 8, "_FEW_CPU_SLOTS": 2, "_CPU_PROMPT_TOKENS": 128}.items():
        monkeypatch.setattr(decoding, name, value)
    sampling = Sampling(max_new_tokens=4, temperature=0)
    lengths = [5, 30, 50] * 8
    prompts = [random_ids(length, seed=seed).tolist() for seed, length in enumerate(lengths)]
    steps = list(decode(model, prompts, sampling, stop_ids=()))
    assert {(max(lengths[row] for row in tokens), len(tokens)) for tokens in steps} == {(50, 2), (30, 4), (5, 8)}
    assert answers_of(steps) == [answers_of(decode(model, [prompt], sampling, ()))[0] for prompt in prompts]


def test_copies_of_a_prompt_share_one_prefill_even_if_they_start_at_different_steps(model, monkeypatch):
    monkeypatch.setattr(decoding, "_MAX_CPU_SLOTS", 4)
    read = []
    monkeypatch.setattr(Slots, "_read", lambda *args, real=Slots._read: read.append(args[1][0][0]) or real(*args))
    answers = answers_of(decode(model, [[1]] * 7 + [[2]] * 7, Sampling(20, temperature=1), stop_ids=range(40)))
    assert len({len(answer) for answer in answers}) > 3
    assert read == [1, 2]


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


def test_many_prompts_each_get_their_own_ids(tuned):
    model, _ = jaxlm.load(tuned)
    prompts = [row[: 1 + n % 5].tolist() for n, row in enumerate(random_ids(70, 5))]
    theirs = load_in_transformers(tuned)
    expected = [theirs.generate(torch.tensor([x]), do_sample=False, max_new_tokens=3)[0, len(x) :] for x in prompts]
    assert jaxlm.generate_ids(model, prompts, temperature=0, max_new_tokens=3) == [x.tolist() for x in expected]
    assert len({tuple(ids) for ids in jaxlm.generate_ids(model, [[5]] * 128, temperature=2, max_new_tokens=3)}) > 120
    with pytest.raises(UserError, match=r"321|322"):
        jaxlm.generate_ids(model, [[322]])
