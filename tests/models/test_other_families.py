"""The families besides Llama and DeepSeek, against transformers. Every row is longer than any sliding window."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import bridge
import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.config import ModelConfig, load_config, updated
from jaxlm.config.sections import Sampling
from jaxlm.convert.references import open_model
from jaxlm.inference.decoding import decode
from jaxlm.launch.costs import count_parameters
from jaxlm.models.building import build_model
from jaxlm.models.weights import fresh_weights, with_weights
from jaxlm.runs.folder import RunFolder
from jaxlm.tokenizer.loading import train_bpe
from tests import family_models, helpers
from tests.family_models import SETTINGS, SLIDING
from tests.helpers import assert_close, load_in_transformers, torch_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = helpers.random_ids(2, 21)


@pytest.fixture(scope="module", params=SETTINGS)
def stored(request, tmp_path_factory):
    """A family's name, its model in transformers, and that model's folder."""
    family = request.param
    folder = tmp_path_factory.mktemp(family)
    model = family_models.build(family)
    model.save_pretrained(folder)
    train_bpe(helpers.sentences(300), 320, as_qwen=family == "qwen2").save(folder)
    return family, model, folder


def test_logits_match_transformers_after_import_and_export(stored, tmp_path):
    _, theirs, folder = stored
    model, tokenizer = jaxlm.load(folder)
    expected = torch_logits(theirs, IDS)
    assert_close(model(IDS), expected)
    out = jaxlm.export(model, tmp_path / "out", tokenizer=tokenizer)
    assert_close(torch_logits(load_in_transformers(out), IDS), expected)
    helpers.assert_same_bits(dict(bridge.read_weights(out)), dict(bridge.read_weights(folder)))
    text = "the  12 naïve\n fox"
    assert transformers.AutoTokenizer.from_pretrained(out).encode(text) == tokenizer.encode(text)


@pytest.mark.parametrize("family", SETTINGS)
def test_a_fresh_model_with_jaxlms_defaults_is_the_same_in_transformers(family, tmp_path):
    sizes = {"vocab_size": 320, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = ModelConfig(model_type=family, num_hidden_layers=7, sliding_window=5, **sizes)
    shapes = build_model(config)
    model = with_weights(shapes, fresh_weights(shapes, 0.3, seed=0))
    assert_close(torch_logits(load_in_transformers(jaxlm.export(model, tmp_path / "out")), IDS), model(IDS))


def test_a_qwen2_whose_tokenizer_transformers_would_replace_keeps_its_ids_and_logits(tokenizer, tmp_path):
    model = family_models.build("qwen2", use_sliding_window=False, sliding_window=None, layer_types=..., head_dim=...)
    model.save_pretrained(tmp_path / "in")
    out = jaxlm.export(tmp_path / "in", tmp_path / "out", tokenizer=tokenizer)
    text = "the 12 fox"
    assert transformers.AutoTokenizer.from_pretrained(out).encode(text) == tokenizer.encode(text)
    assert_close(torch_logits(load_in_transformers(out), IDS), torch_logits(model, IDS))

    # The export does that by writing the model as a Llama, which cannot have sliding windows.
    family_models.build("qwen2").save_pretrained(tmp_path / "windows")
    with pytest.raises(UserError, match="AutoTokenizer"):
        jaxlm.export(tmp_path / "windows", tmp_path / "refused", tokenizer=tokenizer)


OLD_ROPE_FIELDS = {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("mistral", {}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"sliding_window": 5, "max_window_layers": 1, **OLD_ROPE_FIELDS}),
        ("qwen2", {"sliding_window": 5, "max_window_layers": 1, "use_sliding_window": True}),
        ("qwen3", {}),
        ("smollm3", {"pad_token_id": None}),
        (
            "smollm3",
            {"pad_token_id": None, "no_rope_layer_interval": 2, "sliding_window": 5, "use_sliding_window": True},
        ),
        (
            "gemma3_text",
            {"sliding_window": 5, "sliding_window_pattern": 2, "rope_local_base_freq": 30.0, **OLD_ROPE_FIELDS},
        ),
        ("gemma3_text", {"sliding_window": 5}),
        ("olmo2", {}),
        ("qwen3_5_text", {"linear_num_key_heads": 1, "linear_num_value_heads": 1}),
        ("qwen3_5_text", {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "full_attention_interval": 2}),
        ("lfm2", {}),
        ("lfm2", {"full_attn_idxs": [2], "block_ff_dim": 40, "block_multiple_of": 8, "tie_embedding": False}),
        ("gpt_neox", {"num_attention_heads": 1}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 30, "use_parallel_residual": False}),
        ("gpt_neox", {"rotary_pct": 1.0, "attention_bias": False, "tie_word_embeddings": True}),
        ("granite", {}),
        ("granitemoehybrid", {"layer_types": ["attention"] * 6, "num_local_experts": 0, "mamba_n_heads": 1}),
    ],
    ids=str,
)
def test_missing_and_old_config_fields_mean_what_they_do_to_transformers(family, fields, tmp_path):
    sizes = {"vocab_size": 320, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 6}
    written = json.dumps({"model_type": family, "num_attention_heads": 2, "num_key_value_heads": 1} | sizes | fields)
    (tmp_path / "config.json").write_text(written)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    theirs = family_models.build_from_config(config, std=0.5)
    theirs.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(written)
    # Over six layers of such weights, torch's own rounding in fp32 would take up half the tolerance.
    assert_close(jaxlm.load(tmp_path)[0](IDS), torch_logits(theirs.double(), IDS))


def test_cached_greedy_decoding_matches_transformers_far_past_the_window(stored):
    _, theirs, folder = stored
    prompts = [IDS[0, :3].tolist(), IDS[1, :13].tolist()]
    model, _ = jaxlm.load(folder)
    steps = list(decode(model, prompts, Sampling(max_new_tokens=24, temperature=0), stop_ids=()))
    for row, prompt in enumerate(prompts):
        new_ids = [step[row] for step in steps]
        assert new_ids == torch_logits(theirs, [prompt + new_ids])[0, len(prompt) - 1 : -1].argmax(-1).tolist()


@pytest.mark.slow
def test_gradients_on_two_devices_match_torch_and_the_optimizer_state_goes_to_torch_and_back(stored, config, tmp_path):
    family, _, folder = stored
    settings = {"init_from": folder, "optimizer": {"clip_norm": 0, "beta1": 0, "weight_decay": 0}, "train.steps": 1}
    settings |= {"parallel": {"device_count": 2, "fsdp": 2}, "train.batch_size": 2, "data.seq_len": 20}
    settings |= {"data.validation": config.data.train, "validation.tokens": 40}
    # These are the rows that the run makes of one document. The first begins with the end token, and the second with
    # the last token of the first.
    rows = IDS.copy()
    rows[0, 0] = 0
    rows[1, 0] = rows[0, -1]
    run = jaxlm.train(config, settings, data=[rows[:, 1:].ravel()])

    theirs = family_models.build(family)
    rows = torch.tensor(rows).long()
    torch.nn.functional.cross_entropy(theirs(rows[:, :-1]).logits.mT, rows[:, 1:]).backward()
    saved = torch.load(jaxlm.export(run, tmp_path / "out.pt", format="torch"))
    theirs.load_state_dict(saved["model_state_dict"])
    optimizer = torch.optim.AdamW(theirs.parameters())
    optimizer.load_state_dict(saved["optimizer_state_dict"])
    largest = max(parameter.grad.abs().max() for parameter in theirs.parameters())
    for parameter in theirs.parameters():  # with beta1 0, the first moment is the gradient
        first_moment = optimizer.state[parameter]["exp_avg"]
        torch.testing.assert_close(first_moment, parameter.grad, rtol=1e-3, atol=1e-5 * largest)

    assert main(["import", str(tmp_path / "out.pt"), str(tmp_path / "back")]) == 0
    assert RunFolder(tmp_path / "back").config().model.layers == RunFolder(run).config().model.layers
    before = open_model(run).read_training_state().adamw
    after = open_model(tmp_path / "back").read_training_state().adamw
    helpers.assert_same_bits(dict(after.nu), dict(before.nu))
    assert len(helpers.stored_weights(run)["embed_tokens.weight"]) == 330  # ten more than the tokenizer has


@pytest.mark.slow
def test_a_lora_trained_on_chats_gives_the_same_logits_in_peft(stored, config, tmp_path):
    _, base, folder = stored
    (tmp_path / "chat.jinja").write_text(helpers.PLAIN_TEMPLATE)
    chats = [{"prompt": text[:9], "completion": text[9:18]} for text in helpers.sentences(20)]
    settings = {"init_from": folder, "adapter": {"kind": "lora", "rank": 2, "tokens": [" the"]}, "train.steps": 2}
    settings |= {"data": {"task": "chat", "chat_template": tmp_path / "chat.jinja", "seq_len": 64}}
    run = jaxlm.train(config, settings | {"optimizer.lr": 0.05}, data=chats)
    out = jaxlm.export(run, tmp_path / "peft", format="peft")
    from_run, tokenizer = jaxlm.load(run)
    from_export, _ = jaxlm.load(out)
    ids = [tokenizer.encode("a the fox, the 12 dog the")]
    expected = torch_logits(peft.PeftModel.from_pretrained(load_in_transformers(folder), out).eval(), ids)
    assert_close(from_run(ids), expected)
    assert_close(from_export(ids), expected)
    assert np.abs(expected - torch_logits(base, ids)).max() > 0.01


@pytest.mark.parametrize(
    ("family", "targets", "saved"),
    [
        ("gpt2", ["c_attn", "c_proj"], ["c_fc"]),
        ("gpt_neox", ["query_key_value", "dense"], ["embed_in"]),
        ("granitemoehybrid", ["input_linear", "q_proj"], None),
        ("lfm2", "all-linear", None),
    ],
)
def test_a_peft_lora_on_fused_or_renamed_projections_gives_the_same_logits(family, targets, saved, tmp_path):
    family_models.build(family).save_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=saved, init_lora_weights=False)
    theirs = peft.get_peft_model(load_in_transformers(tmp_path / "base"), lora).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    assert_close(jaxlm.load(tmp_path / "adapter")[0](IDS), torch_logits(theirs, IDS))


def test_the_family_of_a_torch_file_comes_from_its_config_or_else_from_its_keys(stored, tmp_path):
    family, theirs, folder = stored
    torch.save({"model": theirs.state_dict(), "config": theirs.config.to_dict()}, tmp_path / "with.pt")
    assert open_model(tmp_path / "with.pt").config == open_model(folder).config

    torch.save(theirs.state_dict(), tmp_path / "bare.pt")
    given = {"num_attention_heads": 6, "sliding_window": 5, "rope_theta": 500, "rms_norm_eps": 1e-2}
    given |= {"rope_local_base_freq": 30, "query_pre_attn_scalar": 20}
    config = open_model(folder).config
    given |= {name: getattr(config, name) for name in bridge.configs.FAMILIES[family].required}
    found = open_model(tmp_path / "bare.pt", overrides=given)
    has_llamas_keys = family in ("mistral", "smollm3", "granite")
    assert found.config.model_type == ("llama" if has_llamas_keys else family)
    assert {name: x.shape for name, x in found.read().items()} == {
        name: x.shape for name, x in open_model(folder).read().items()
    }


@pytest.mark.parametrize(
    ("family", "fields", "telling"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3_text", {"rope_parameters": {SLIDING: family_models.LINEAR}}, "rope_parameters"),
        ("gemma3_text", {"model_type": "gemma3"}, r"gemma3\b.*gemma3_text"),
        ("mistral", {"layer_types": ["full_attention"] * 3}, "layer_types"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 3}, "layer_types"),
        ("qwen3", {"layer_types": [SLIDING]}, "layer_types"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 4}}, "dual_chunk_attention_config"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("qwen3_5_text", {"layer_types": [SLIDING] * 3}, "layer_types"),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ("qwen3", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("gpt_neox", {"hidden_act": "gelu_fast"}, "hidden_act"),
        ("gpt_neox", {"rope_parameters": {"partial_rotary_factor": 0.25}}, "partial_rotary_factor"),
        ("granitemoehybrid", {"layer_types": ["attention", "mamba", "attention"]}, "Mamba"),
        ("granitemoehybrid", {"layer_types": None}, "Mamba"),
        ("granitemoehybrid", {"num_local_experts": 4}, "experts"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_an_unsupported_field_that_would_change_the_results_is_refused(family, fields, telling, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | SETTINGS[family] | fields))
    with pytest.raises(UserError, match=telling):
        open_model(tmp_path)


def test_gpt2s_projections_into_the_residual_stream_start_smaller():
    config = updated(load_config("gpt2_124m").model, {"hidden_size": 96, "vocab_size": 8, "num_hidden_layers": 2})
    weights = fresh_weights(build_model(config), 0.02, seed=0)
    assert np.asarray(weights["layers.1.mlp.up_proj.weight"]).std() == pytest.approx(0.02, rel=0.02)
    assert np.asarray(weights["layers.1.mlp.down_proj.weight"]).std() == pytest.approx(0.01, rel=0.02)


@pytest.mark.parametrize(
    ("preset", "count"), [("qwen3_0_6b", 596_049_920), ("gemma3_270m", 268_098_176), ("gpt2_124m", 124_475_904)]
)
def test_a_preset_has_its_models_published_size(preset, count):
    assert count_parameters(build_model(load_config(preset).model)).total == count


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-160m", "ibm-granite/granite-4.0-350m"])
def test_a_released_model_gives_transformers_logits_and_text(name):
    try:
        model, tokenizer = jaxlm.load(name)
    except jaxlm.hub.Unreachable as error:
        pytest.skip(str(error))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    prompt = "In 1905, a naïve clerk"
    ids = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt").input_ids
    assert_close(model([tokenizer.encode(prompt)]), torch_logits(theirs, ids))
    expected = theirs.generate(ids, do_sample=False, max_new_tokens=16)[:, ids.shape[1] :].tolist()
    assert jaxlm.generate_ids(model, ids.tolist(), temperature=0, max_new_tokens=16) == expected
