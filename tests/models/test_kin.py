"""Mistral, Qwen, SmolLM3, Gemma 3, OLMo 2 and GPT-2, against transformers. Every row is longer than the window."""

import json

import jax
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
from jaxlm.inference import decoding
from jaxlm.inference.generation import complete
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
    model, folder = family_models.build(request.param), tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    train_bpe(helpers.sentences(300), 320, as_qwen=request.param == "qwen2").save(folder)
    return request.param, model, folder


def test_logits_agree_in_both_directions(stored, tmp_path):
    _, theirs, folder = stored
    expected, (model, tokenizer) = torch_logits(theirs, IDS), jaxlm.load(folder)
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
    out, text = jaxlm.export(tmp_path / "in", tmp_path / "out", tokenizer=tokenizer), "the 12 fox"
    assert transformers.AutoTokenizer.from_pretrained(out).encode(text) == tokenizer.encode(text)
    assert_close(torch_logits(load_in_transformers(out), IDS), torch_logits(model, IDS))
    family_models.build("qwen2").save_pretrained(tmp_path / "windows")
    with pytest.raises(jaxlm.UserError, match="AutoTokenizer splits text in Qwen's way"):
        jaxlm.export(tmp_path / "windows", tmp_path / "refused", tokenizer=tokenizer)


OLDER = {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("mistral", {}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"sliding_window": 5, "max_window_layers": 1, **OLDER}),
        ("qwen2", {"sliding_window": 5, "max_window_layers": 1, "use_sliding_window": True}),
        ("qwen3", {}),
        ("smollm3", {"pad_token_id": None}),
        (
            "smollm3",
            {"pad_token_id": None, "no_rope_layer_interval": 2, "sliding_window": 5, "use_sliding_window": True},
        ),
        ("gemma3_text", {"sliding_window": 5, "sliding_window_pattern": 2, "rope_local_base_freq": 30.0, **OLDER}),
        ("gemma3_text", {"sliding_window": 5}),
        ("olmo2", {}),
    ],
    ids=str,
)
def test_a_sparse_config_in_older_spellings_means_what_it_does_to_transformers(family, fields, tmp_path):
    sizes = {"vocab_size": 320, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 6}
    written = json.dumps({"model_type": family, "num_attention_heads": 2, "num_key_value_heads": 1} | sizes | fields)
    (tmp_path / "config.json").write_text(written)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    theirs = helpers.randomised(transformers.AutoModelForCausalLM.from_config(config), 0.5)
    theirs.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(written)
    # Over six layers of such weights, torch's own rounding in fp32 would take up half the tolerance.
    assert_close(jaxlm.load(tmp_path)[0](IDS), torch_logits(theirs.double(), IDS))


@pytest.mark.slow
def test_cached_generation_agrees_far_past_the_window(stored):
    _, theirs, folder = stored
    prompts = [IDS[0, :3].tolist(), IDS[1, :13].tolist()]
    steps = list(decoding.decode(jaxlm.load(folder)[0], prompts, Sampling(24, temperature=0), stop_ids=()))
    for row, prompt in enumerate(prompts):
        ids = prompt + [step[row] for step in steps]
        assert ids[len(prompt) :] == torch_logits(theirs, [ids])[0, len(prompt) - 1 : -1].argmax(-1).tolist()


def test_a_sampled_row_beyond_the_tokenizer_writes_no_text(tokenizer, tmp_path):
    family_models.build("qwen3", vocab_size=3200).save_pretrained(tmp_path)
    (one,) = complete(jaxlm.load(tmp_path)[0], tokenizer, ["the"], Sampling(40, temperature=9, top_k=0))
    known = [token for token in one.token_ids if token < 320]
    assert 0 < len(known) < len(one.token_ids)
    assert one.text == tokenizer.decode(known)


def test_a_sliding_layers_cache_holds_only_its_window(tmp_path):
    family_models.build("gemma3_text").save_pretrained(tmp_path)
    arrays, structure = jax.tree.flatten(jaxlm.load(tmp_path)[0])
    _, cache = decoding._prefill.eval_shape(structure, arrays, IDS[:, :16], np.array([3, 16]), 64)
    assert [keys.shape[1] for keys, _ in cache] == [5, 64, 5]


@pytest.mark.slow
def test_gradients_agree_over_two_devices_and_the_optimizer_crosses_both_ways(stored, config, tmp_path):
    family, _, folder = stored
    settings = {"init_from": folder, "optimizer": {"clip_norm": 0, "beta1": 0, "weight_decay": 0}, "train.steps": 1}
    settings |= {"parallel": {"device_count": 2, "fsdp": 2}, "train.batch_size": 2, "data.seq_len": 20}
    rows = IDS.copy()
    rows[0, 0], rows[1, 0] = 0, rows[0, -1]
    data = {"data.validation": config.data.train, "validation.tokens": 40}
    run = jaxlm.train(config, settings | data, data=[rows[:, 1:].ravel()])

    theirs, rows = family_models.build(family), torch.tensor(rows).long()
    torch.nn.functional.cross_entropy(theirs(rows[:, :-1]).logits.mT, rows[:, 1:]).backward()
    saved = torch.load(jaxlm.export(run, tmp_path / "out.pt", format="torch"))
    theirs.load_state_dict(saved["model_state_dict"])
    optimizer = torch.optim.AdamW(theirs.parameters())
    optimizer.load_state_dict(saved["optimizer_state_dict"])
    largest = max(parameter.grad.abs().max() for parameter in theirs.parameters())
    for parameter in theirs.parameters():  # with beta1 0, the first moment is the gradient
        torch.testing.assert_close(
            optimizer.state[parameter]["exp_avg"], parameter.grad, rtol=1e-3, atol=1e-5 * largest
        )

    assert main(["import", str(tmp_path / "out.pt"), str(tmp_path / "back")]) == 0
    assert RunFolder(tmp_path / "back").config().model.layers == RunFolder(run).config().model.layers
    back, before = open_model(tmp_path / "back").training().adamw, open_model(run).training().adamw
    helpers.assert_same_bits(dict(back.nu), dict(before.nu))
    assert len(helpers.stored_weights(run)["embed_tokens.weight"]) == 330  # ten more than the tokenizer has


@pytest.mark.slow
def test_lora_on_chats_crosses_to_peft(stored, config, tmp_path):
    _, _, folder = stored
    (tmp_path / "chat.jinja").write_text(helpers.PLAIN_TEMPLATE)
    chats = [{"prompt": text[:9], "completion": text[9:18]} for text in helpers.sentences(20)]
    settings = {"init_from": folder, "adapter": {"kind": "lora", "rank": 2, "tokens": [" the"]}, "train.steps": 2}
    settings |= {"data": {"task": "chat", "chat_template": tmp_path / "chat.jinja", "seq_len": 64}}
    run = jaxlm.train(config, settings | {"optimizer.lr": 0.05}, data=chats)
    out, ids = (
        jaxlm.export(run, tmp_path / "peft", format="peft"),
        [jaxlm.load(run)[1].encode("a the fox, the 12 dog the")],
    )
    expected = torch_logits(peft.PeftModel.from_pretrained(load_in_transformers(folder), out).eval(), ids)
    for model, _ in (jaxlm.load(run), jaxlm.load(out)):
        assert_close(model(ids), expected)
    assert np.abs(expected - torch_logits(stored[1], ids)).max() > 0.01


def test_a_lora_of_pefts_on_gpt2s_fused_projection_is_read(tmp_path):
    family_models.build("gpt2").save_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(r=2, target_modules=["c_attn", "c_proj"], modules_to_save=["c_fc"], init_lora_weights=False)
    theirs = peft.get_peft_model(load_in_transformers(tmp_path / "base"), lora).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    assert_close(jaxlm.load(tmp_path / "adapter")[0](IDS), torch_logits(theirs, IDS))


def test_a_weights_file_is_of_the_family_that_its_config_or_its_keys_name(stored, tmp_path):
    family, theirs, _ = stored
    torch.save({"model": theirs.state_dict(), "config": theirs.config.to_dict()}, tmp_path / "with.pt")
    assert open_model(tmp_path / "with.pt").config == open_model(stored[2]).config
    torch.save(theirs.state_dict(), tmp_path / "bare.pt")
    given = {"num_attention_heads": 6, "sliding_window": 5, "rope_theta": 500, "rms_norm_eps": 1e-2}
    given |= {"rope_local_base_freq": 30, "query_pre_attn_scalar": 20}
    found = open_model(tmp_path / "bare.pt", overrides=given)
    assert found.config.model_type == ("llama" if family in ("mistral", "smollm3") else family)


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3_text", {"rope_parameters": {SLIDING: family_models.LINEAR}}, "rope_parameters"),
        ("gemma3_text", {"model_type": "gemma3"}, "'gemma3' is not supported.*gemma3_text, olmo2"),
        ("mistral", {"layer_types": ["full_attention"] * 3}, "layer_types"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 3}, "layer_types"),
        ("qwen3", {"layer_types": [SLIDING]}, "layer_types"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 4}}, "dual_chunk_attention_config"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_what_would_change_the_mathematics_is_refused_by_name(family, fields, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | SETTINGS[family] | fields))
    with pytest.raises(UserError, match=message):
        open_model(tmp_path)


def test_gpt2s_projections_into_the_residual_stream_start_smaller():
    config = updated(load_config("gpt2_124m").model, {"hidden_size": 96, "vocab_size": 8, "num_hidden_layers": 2})
    weights = fresh_weights(build_model(config), 0.02, seed=0)
    spreads = [float(weights[f"layers.1.mlp.{name}_proj.weight"].std()) for name in ("up", "down")]
    assert spreads == pytest.approx([0.02, 0.01], rel=0.02)


@pytest.mark.parametrize(
    ("preset", "count"), [("qwen3_0_6b", 596_049_920), ("gemma3_270m", 268_098_176), ("gpt2_124m", 124_475_904)]
)
def test_a_preset_has_its_models_published_size(preset, count):
    assert count_parameters(build_model(load_config(preset).model)).total == count


@pytest.mark.hub
@pytest.mark.slow
def test_the_released_gpt2_gives_transformers_logits_and_text():
    name = "openai-community/gpt2"
    try:
        model, tokenizer = jaxlm.load(name)
    except jaxlm.hub.Unreachable as error:
        pytest.skip(str(error))
    theirs, prompt = transformers.AutoModelForCausalLM.from_pretrained(name).eval(), "In 1905, a naïve clerk"
    ids = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt").input_ids
    assert_close(model([tokenizer.encode(prompt)]), torch_logits(theirs, ids))
    expected = tokenizer.decode(theirs.generate(ids, do_sample=False, max_new_tokens=16)[0])
    assert prompt + jaxlm.generate(model, tokenizer, prompt, temperature=0, max_new_tokens=16) == expected
