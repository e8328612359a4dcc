"""Layers that hold a state: nothing may leak between packed documents or from padding.

transformers itself leaks in packed rows on a CPU, so the reference is always transformers on each text alone.
"""

import json
import runpy
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from flax import nnx

import bridge
import jaxlm
from jaxlm import UserError, nn
from jaxlm.config import AdapterConfig, ModelConfig
from jaxlm.convert.references import open_model
from jaxlm.data.batch import pack
from jaxlm.inference.continuations import Continuation, score_continuations
from jaxlm.launch.costs import count_parameters, training_flops_per_token
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.models.building import build_model
from jaxlm.models.execution import Workload
from jaxlm.models.weights import fresh_weights, weights_of, with_weights
from tests import family_models, helpers
from tests.helpers import assert_close, torch_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STATEFUL = ["qwen3_5_text", "lfm2"]
NEWER = [*STATEFUL, "gpt_neox", "granite", "granitemoehybrid"]
OWN_RECURRENCE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_recurrence.py"))["build"]
SIZES = {"vocab_size": 320, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}


@pytest.fixture(scope="module", params=STATEFUL)
def stored(request, tmp_path_factory, tokenizer):
    """A model in transformers, and its folder."""
    folder = tmp_path_factory.mktemp(request.param)
    model = family_models.build(request.param, max_position_embeddings=256)
    model.save_pretrained(folder)
    tokenizer.save(folder)
    return model, folder


def packed_documents():
    """Returns documents that end inside a chunk of the delta rule, on its edge and one token on, and their row."""
    documents = [[*(1 + helpers.random_ids(length - 1, seed=length) % 300), 0] for length in (23, 41, 1, 2, 83)]
    return documents, pack([np.concatenate([*documents, [0]])], 150, eos_id=0, mask_documents=True)


def log_prob(model, ids, length):
    """Returns the log-probability of the last `length` ids in transformers."""
    log_probs = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    return log_probs[range(len(ids) - 1), ids[1:]][-length:].sum()


@pytest.mark.parametrize("family", NEWER)
def test_a_packed_document_gives_the_logits_that_it_gives_alone(family, tmp_path):
    theirs = family_models.build(family, max_position_embeddings=256)
    theirs.save_pretrained(tmp_path)
    documents, batch = packed_documents()
    expected = np.concatenate([torch_logits(theirs, [document]) for document in documents], axis=1)
    assert_close(jax.jit(lambda model: model.logits(batch))(jaxlm.load(tmp_path)[0]), expected)


def test_padding_on_either_side_changes_nothing_and_a_gap_is_refused(stored):
    theirs, folder = stored
    model, _ = jaxlm.load(folder)
    ids = helpers.random_ids(2, 21)
    logits = model(ids, [[0] * 6 + [1] * 15, [1] * 15 + [0] * 6])
    assert_close(logits[:1, 6:], torch_logits(theirs, ids[:1, 6:]))
    assert_close(logits[1:, :15], torch_logits(theirs, ids[1:, :15]))
    with pytest.raises(UserError, match="padding between tokens"):
        model(ids, [[1] * 6 + [0] + [1] * 14] * 2)


def test_prompts_that_reuse_a_slot_get_transformers_greedy_ids(stored, monkeypatch):
    theirs, folder = stored
    monkeypatch.setattr("jaxlm.inference.decoding._MAX_CPU_SLOTS", 2)
    prompts = [helpers.random_ids(length, seed=length).tolist() for length in (1, 16, 70, 2, 9)]
    answers = jaxlm.generate_ids(jaxlm.load(folder)[0], prompts, temperature=0, max_new_tokens=8)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer == torch_logits(theirs, [prompt + answer])[0, len(prompt) - 1 : -1].argmax(-1).tolist()


def test_the_choices_of_a_question_do_not_see_each_other(stored):
    theirs, folder = stored
    choices = [Continuation([5, 6, 7, 8, *ending], len(ending)) for ending in ([9, 10, 11], [12, 13], [14, 15, 16])]
    scores = [result.log_prob for result in score_continuations(jaxlm.load(folder)[0], choices)]
    assert_close(scores, [log_prob(theirs, *choice).item() for choice in choices])


@pytest.mark.slow
def test_packed_pairs_have_the_gradient_of_dpo_on_each_answer_alone(stored, config, tokenizer, tmp_path):
    theirs, folder = stored
    pairs = []
    for index, text in enumerate(helpers.sentences(6)):
        words = text.split()
        pairs.append({"prompt": " ".join(words[:2]), "chosen": f" {words[-1]} fox", "rejected": " 12" * (index + 1)})
    file = helpers.write_records(tmp_path / "pairs.jsonl", pairs)
    held_out = helpers.write_records(tmp_path / "held_out.jsonl", [pairs[0] | {"prompt": "a"}])
    settings = {"init_from": folder, "optimizer": {"clip_norm": 0, "beta1": 0}, "train": {"steps": 1, "batch_size": 6}}
    settings |= {"data": {"task": "preference", "train": [file], "validation": [held_out], "seq_len": 64}}
    run = jaxlm.train(config, settings | {"objective": {"kind": "dpo", "beta": 0.1}})

    theirs.zero_grad()
    for pair in pairs:  # at the first step, the derivative of DPO's loss by the margin is -beta / 2
        prompt = tokenizer.encode(pair["prompt"])
        for side, sign in (("chosen", -1), ("rejected", 1)):
            ids = [*tokenizer.encode(pair["prompt"] + pair[side]), tokenizer.end_id]
            (sign * 0.05 / len(pairs) * log_prob(theirs, ids, len(ids) - len(prompt))).backward()
    first_moments = open_model(run).read_training_state().adamw.mu
    gradients = bridge.tensors_to_hf(first_moments, bridge.config_from_hf(theirs.config.to_dict()))
    largest = max(parameter.grad.abs().max().item() for parameter in theirs.parameters())
    for key, parameter in theirs.named_parameters():
        np.testing.assert_allclose(gradients[key], parameter.grad, rtol=0, atol=1e-4 * largest, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize("family", NEWER[:4])
def test_a_new_model_learns_with_muon_in_bf16_and_then_from_a_reward(family, config, tmp_path):
    model = {"model_type": family, "num_hidden_layers": 2, "num_key_value_heads": None}
    if family in STATEFUL:
        model["layer_types"] = ["conv" if family == "lfm2" else "linear_attention", "full_attention"]
    if family == "qwen3_5_text":
        model |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        model |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    settings = {"model": model, "recipe": "fast", "train": {"steps": 20, "precision": "bf16"}, "log.every": 1}
    run = jaxlm.train(config, settings | {"optimizer.kind": "muon"})
    losses = list(helpers.logged(run, "train/loss").values())
    assert losses[-1] < losses[0] - 1

    def count_foxes(completions, **_):
        return [completion.count("fox") for completion in completions]

    prompts = helpers.write_records(tmp_path / "prompts.jsonl", [{"prompt": x[:9]} for x in helpers.sentences(40)])
    settings = {"init_from": run, "run_dir": tmp_path / "grpo", "data.train": [prompts], "optimizer.lr": 0.01}
    settings |= {"objective": {"kind": "grpo", "reward": [count_foxes], "sample_tokens": 6}}
    settings |= {"train": {"steps": 16, "batch_size": 4}, "log.every": 1, "parallel.device_count": 2}
    rewards = list(helpers.logged(jaxlm.train(None, settings), "train/reward").values())
    assert rewards[-1] > rewards[0] + 2


def test_fresh_decay_rates_and_zero_outputs_are_those_of_the_family():
    config = ModelConfig(model_type="qwen3_5_text", num_hidden_layers=1, linear_num_value_heads=64, **SIZES)
    weights = fresh_weights(build_model(config), 0.02, seed=0, zero_outputs=True)
    rates = np.exp(weights["layers.0.linear_attn.A_log"])
    assert 0.01 <= rates.min() < 2 < 14 < rates.max() <= 16
    assert (weights["layers.0.linear_attn.dt_bias"] == 1).all()
    assert (weights["layers.0.linear_attn.norm.weight"] == 1).all()
    assert not weights["layers.0.linear_attn.out_proj.weight"].any()


def test_a_mixers_cost_has_the_size_of_its_real_cache_and_no_term_in_the_length(stored):
    model, _ = jaxlm.load(stored[1])
    caches = jax.eval_shape(model.prefill, np.zeros((1, 32), np.int32), np.array([5])).cache
    sizes = [sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)) for cache in caches]
    assert [cost.cache_bytes for cost in model.mixer_costs(Workload(32, masked=False))] == sizes
    one_attention_layer = 12 * 6 * 12 * 100  # 12 d T
    assert training_flops_per_token(model, 200) - training_flops_per_token(model, 100) == one_attention_layer


@pytest.mark.parametrize(("preset", "count"), [("qwen3_5_0_8b", 752_393_024), ("lfm2_350m", 354_483_968)])
def test_a_preset_has_its_models_published_size(preset, count):
    assert count_parameters(build_model(jaxlm.config.load_config(preset).model)).total == count


# A user's own recurrent layer


def own_model(build=OWN_RECURRENCE):
    shapes = build_model(ModelConfig(num_hidden_layers=2, **SIZES), own=build)
    return with_weights(shapes, fresh_weights(shapes, 0.4, seed=0))


def test_an_own_recurrence_keeps_packed_documents_apart():
    model = own_model()
    documents, batch = packed_documents()
    alone = model([document + [0] * (83 - len(document)) for document in documents])
    expected = np.concatenate([row[: len(document)] for row, document in zip(alone, documents, strict=True)])
    assert_close(model.logits(batch)[0], expected)


def test_an_own_recurrence_generates_from_its_cache(monkeypatch):
    model = own_model()
    widths = []
    prefill = nn.Decoder.prefill

    def record(self, tokens, lengths):
        widths.append(tokens.shape)
        return prefill(self, tokens, lengths)

    monkeypatch.setattr(nn.Decoder, "prefill", record)
    prompts = [[3, 4, 5], [6, 7, 8, 9, 10, 11, 12]]
    answers = jaxlm.generate_ids(model, prompts, temperature=0, max_new_tokens=9)
    assert widths == [(1, 16)]  # without a cache, the whole rows would be read again
    texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    greedy = np.asarray(model([text + [0] * (16 - len(text)) for text in texts])).argmax(-1)
    assert answers == [greedy[0, 2:11].tolist(), greedy[1, 6:15].tolist()]


def test_a_second_mixer_in_a_layer_is_refused_instead_of_ignored():
    config = ModelConfig(model_type="lfm2", num_hidden_layers=1, **SIZES)
    with pytest.raises(UserError, match="conv and self_attn"):
        training_flops_per_token(build_model(config, own=OWN_RECURRENCE), 8)


def test_a_layer_that_is_wrapped_whole_still_generates():
    class Wrapped(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, *arguments):
            return self.inner(*arguments)

    plain = own_model(lambda config: nn.Decoder(config))
    wrapped = nnx.clone(plain)
    wrapped.layers[1] = Wrapped(wrapped.layers[1])
    answers = [jaxlm.generate_ids(model, [[3, 4]], temperature=0, max_new_tokens=4) for model in (plain, wrapped)]
    assert answers[0] == answers[1]


def test_a_fine_tune_on_text_keeps_its_documents_apart(stored, corpus_file, tmp_path):
    request = make_request(None, {"init_from": stored[1], "data.train": [corpus_file], "run_dir": tmp_path})
    assert resolve(request).config.data.mask_documents


def test_lfm2s_out_proj_names_the_same_modules_as_in_peft():
    config = ModelConfig(model_type="lfm2", num_hidden_layers=3, **SIZES)
    model = build_model(config, AdapterConfig(kind="lora", targets=("out_proj",)))
    assert sum(name.endswith("lora_A") for name in weights_of(model)) == 3


# Qwen3.5's multimodal releases


@pytest.fixture
def multimodal(tmp_path):
    text = family_models.build("qwen3_5_text")
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 48}
    vision |= {"num_position_embeddings": 4, "patch_size": 2}
    text_config = text.config.to_dict() | {"mtp_num_hidden_layers": 1}
    config = transformers.Qwen3_5Config(text_config=text_config, vision_config=vision, tie_word_embeddings=True)
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path / "release", state_dict=model.state_dict() | {"mtp.fc.weight": torch.ones(2, 2)})
    return tmp_path / "release"


def test_the_text_model_of_a_multimodal_release_loads_and_the_other_parts_are_named(multimodal, tmp_path, said):
    ids = helpers.random_ids(2, 21)
    expected = torch_logits(transformers.Qwen3_5ForConditionalGeneration.from_pretrained(multimodal), ids)
    assert_close(jaxlm.load(multimodal)[0](ids), expected)
    assert "vision encoder" in said()
    assert "multi-token prediction" in said()
    out = jaxlm.export(multimodal, tmp_path / "out")
    assert "mtp_num_hidden_layers" not in json.loads((out / "config.json").read_text())
    assert_close(torch_logits(helpers.load_in_transformers(out), ids), expected)


def test_an_adapter_of_the_multimodal_class_applies_to_the_text_model(multimodal, tmp_path):
    base = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(multimodal)
    alphas = {"model.language_model.layers.0.linear_attn.in_proj_z": 1}
    lora = peft.LoraConfig(r=2, target_modules="all-linear", alpha_pattern=alphas, init_lora_weights=False)
    theirs = peft.get_peft_model(base, lora).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    ids = helpers.random_ids(2, 21)
    assert_close(jaxlm.load(tmp_path / "adapter")[0](ids), torch_logits(theirs, ids))
