"""LoRA with whole modules and tokens' rows, to and from PEFT."""

import json
import re
import shutil

import huggingface_hub
import numpy as np
import peft
import pytest
import torch
import transformers

import jaxlm
from jaxlm import UserError
from jaxlm.runs.folder import RunFolder
from tests import family_models, helpers
from tests.chats import turns

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = np.array([[5, 7, 300, 9, 7, 319, 5, 41]])


def save_adapter(folder, tied, vocab_size=320, **options):
    """Saves `base` and `adapter` in the folder, and returns the logits that PEFT gives when it loads them."""

    def load_base():
        base = helpers.load_in_transformers(folder / "base")
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
        return base

    helpers.torch_llama(tie_word_embeddings=tied).save_pretrained(folder / "base")
    model = peft.get_peft_model(load_base(), peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | options))
    for tensor in model.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor) * tensor.requires_grad
    model.save_pretrained(folder / "adapter")
    return helpers.torch_logits(peft.PeftModel.from_pretrained(load_base(), folder / "adapter").eval(), IDS)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "input_layernorm"]},
        {"modules_to_save": ["lm_head"], "target_modules": "all-linear"},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [7, 300]},
        {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [9, 41]}},
        {"trainable_token_indices": [7, 321], "vocab_size": 322},
        {"vocab_size": 322},
        {"target_modules": "all-linear", "alpha_pattern": {"v_proj": 64}, "rank_pattern": {"1.mlp.*": 3}},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"], "vocab_size": 322},
        {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
        {"target_modules": "all-linear", "use_dora": True, "use_rslora": True},
        {"target_modules": ["v_proj", "embed_tokens", "lm_head"], "use_dora": True},
    ],
    ids=str,
)
def test_an_adapter_saved_by_peft_gives_the_same_logits(tmp_path, tied, options):
    expected = save_adapter(tmp_path, tied, **options)
    helpers.assert_close(jaxlm.load(tmp_path / "base", adapter=tmp_path / "adapter")[0](IDS), expected)


@pytest.mark.parametrize("start", ["gaussian", "orthogonal", "mica", "nora", False])
def test_an_initialisation_that_leaves_the_base_unchanged_is_read(tmp_path, start, said):
    expected = save_adapter(tmp_path, False, init_lora_weights=start)
    helpers.assert_close(jaxlm.load(tmp_path / "adapter")[0](IDS), expected)
    assert "WARNING" not in said()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"lora_bias": True}, "lora_bias"),
    ],
)
def test_an_adapter_that_would_give_other_logits_is_refused(tmp_path, options, message):
    save_adapter(tmp_path, False, **options)
    with pytest.raises(UserError, match=message):
        jaxlm.load(tmp_path / "adapter")


def test_an_adapter_has_a_card_whose_code_loads_it(tmp_path):
    expected = save_adapter(tmp_path, False)
    out = jaxlm.export(tmp_path / "adapter", tmp_path / "mine", format="peft")
    card = huggingface_hub.ModelCard.load(out / "README.md")
    assert card.data.library_name == "peft"
    assert card.text.split()[:2] == ["#", "mine"]
    assert str(tmp_path) not in card.content
    code = re.search(r"(?s)```python\n(.*?)```", card.text)[1]
    names = {}
    exec(code.replace("path/to/this/folder", str(out)), names)
    helpers.assert_close(helpers.torch_logits(names["model"].eval(), IDS), expected)


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_an_unknown_option_is_refused_unless_it_is_off(tmp_path):
    expected = save_adapter(tmp_path, False)
    edit_config(tmp_path / "adapter", idle_idea=None)
    helpers.assert_close(jaxlm.load(tmp_path / "adapter")[0](IDS), expected)
    edit_config(tmp_path / "adapter", use_later_idea=True)
    with pytest.raises(UserError, match="use_later_idea"):
        jaxlm.load(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "targets"), [("gpt2", ["c_attn", "c_fc", "wpe", "wte"]), ("gemma3_text", ["embed_tokens", "up_proj"])]
)
@pytest.mark.parametrize("use_dora", [False, True])
def test_fused_transposed_and_scaled_matrices_are_adapted_as_in_peft(tmp_path, family, targets, use_dora):
    base = family_models.build(family)
    base.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=targets, use_dora=use_dora)).eval()
    for tensor in model.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor) * tensor.requires_grad
    model.save_pretrained(tmp_path / "adapter")
    ours = jaxlm.load(tmp_path / "base", adapter=tmp_path / "adapter")[0]
    helpers.assert_close(ours(IDS), helpers.torch_logits(model, IDS))
    with pytest.raises(UserError, match="DoRA"):
        jaxlm.export(tmp_path / "base", tmp_path / "out", adapter=tmp_path / "adapter", format="peft")


def test_an_adapter_beside_a_model_is_applied_once_as_in_transformers(tmp_path):
    save_adapter(tmp_path, False)
    both = shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    expected = helpers.torch_logits(transformers.AutoModelForCausalLM.from_pretrained(both), IDS)
    bare = helpers.torch_logits(helpers.torch_llama(), IDS)
    assert np.abs(expected - bare).max() > 0.1
    helpers.assert_close(jaxlm.load(both)[0](IDS), expected)
    helpers.assert_close(jaxlm.load(both, adapter=both)[0](IDS), expected)
    helpers.assert_close(jaxlm.load(both / "model.safetensors")[0](IDS), bare)
    save_adapter(tmp_path / "second", False, r=3)
    with pytest.raises(UserError, match="replace"):
        jaxlm.load(both, adapter=tmp_path / "second/adapter")


def test_an_adapter_whose_template_has_tokens_without_rows_is_refused(tokenizer, tmp_path):
    save_adapter(tmp_path, False)
    helpers.chat_tokenizer(tokenizer, tmp_path / "adapter")
    with pytest.raises(UserError, match=r"322 tokens.*320"):
        jaxlm.load(tmp_path / "adapter")


@pytest.mark.slow
@pytest.mark.parametrize("when", ["start", "stage"])
def test_a_runs_new_rope_goes_with_its_adapter_and_peft_is_refused(config, hf_folder, tmp_path, when):
    longer = {"data.seq_len": 128, "model.rope_theta": 5e4}
    settings = {"stages": [{"steps": 1, "settings": longer}]} if when == "stage" else longer | {"train.steps": 1}
    run = jaxlm.train(config, settings | {"init_from": hf_folder, "adapter.kind": "lora"})
    merged = helpers.load_in_transformers(jaxlm.export(run, tmp_path / "merged"))
    assert (merged.config.rope_parameters["rope_theta"], merged.config.max_position_embeddings) == (5e4, 128)
    helpers.assert_close(jaxlm.load(hf_folder, adapter=run)[0](IDS), helpers.torch_logits(merged, IDS))
    for ref, adapter in ((run, None), (hf_folder, run)):
        with pytest.raises(UserError, match=r"rope_theta.*--format hf"):
            jaxlm.export(ref, tmp_path / "peft", format="peft", adapter=adapter)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tied", "adapter"),
    [
        (False, {"modules_to_save": ["norm"], "tokens": ["<|endoftext|>", " the"]}),
        (True, {"modules_to_save": ["lm_head"], "tokens": [" the"]}),
    ],
    ids=str,
)
def test_rows_and_whole_modules_train_resume_and_cross_to_peft(config, tokenizer, tmp_path, tied, adapter):
    base = tmp_path / "base"
    helpers.torch_llama(tie_word_embeddings=tied, num_hidden_layers=1).save_pretrained(base)
    tokenizer.save(base)
    settings = {"init_from": base, "adapter": adapter | {"kind": "lora", "targets": ["all-linear"]}, "train.steps": 3}
    settings |= {"parallel": {"device_count": 2, "fsdp": 2}}
    ids = [tokenizer.encode("a the<|endoftext|> the fox")]
    live = {}

    def keep(run):
        live["logits"] = run.model(ids)
        live["export"] = jaxlm.export(run.model, tmp_path / "live")

    run = jaxlm.train(config, settings | {"checkpoint.every": 2}, callbacks=[jaxlm.every(3, keep)])
    merged = helpers.stored_weights(run)
    shutil.rmtree(RunFolder(run).checkpoint(3))
    assert RunFolder(run).steps() == [2]
    resumed = jaxlm.train(config, settings)
    assert RunFolder(resumed).steps() == [2, 3]
    helpers.assert_same_bits(helpers.stored_weights(resumed), merged)
    helpers.assert_same_bits(helpers.stored_weights(live["export"]), merged)

    before = helpers.stored_weights(base)
    head = "embed_tokens.weight" if tied else "lm_head.weight"
    moved = np.flatnonzero((merged[head] != before[head]).any(1)).tolist()
    assert moved == (list(range(320)) if "lm_head" in adapter["modules_to_save"] else [0, *tokenizer.encode(" the")])
    out = jaxlm.export(run, tmp_path / "peft", format="peft")
    theirs = peft.PeftModel.from_pretrained(helpers.load_in_transformers(base), out).eval()
    for logits in (helpers.torch_logits(theirs, ids), jaxlm.load(out)[0](ids), jaxlm.load(run)[0](ids)):
        helpers.assert_close(logits, live["logits"])


@pytest.mark.slow
def test_lora_learns_to_end_a_turn_with_a_token_that_the_base_lacks(config, tokenizer, tmp_path, said):
    base = tmp_path / "base"
    helpers.torch_llama(tie_word_embeddings=True, num_hidden_layers=1).save_pretrained(base)
    tokenizer.save(base)
    helpers.chat_tokenizer(tokenizer, tmp_path / "chatty")
    file = helpers.write_records(tmp_path / "chats.jsonl", [{"messages": turns(x, "the")} for x in ("a", "dog")])
    data = {"train": [str(file)], "task": "chat", "tokenizer": str(tmp_path / "chatty")}
    settings = {"init_from": base, "adapter.kind": "lora", "data": data, "train": {"steps": 60, "batch_size": 2}}
    settings |= {"validation.every": 0}
    jaxlm.train(config, settings | {"train.stop_at": 1})
    run = jaxlm.train(config, settings)
    assert RunFolder(run).config().adapter.tokens == ("<|im_start|>", "<|im_end|>")
    assert "assistant\n  | ⟦the<|im_end|>⟧" in said()
    out = jaxlm.export(run, tmp_path / "peft", format="peft")
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [0, 321]
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(out)
    helpers.assert_close(jaxlm.load(run)[0](IDS + 2), helpers.torch_logits(theirs, IDS + 2))
    for model in (jaxlm.load(run), jaxlm.load(base, adapter=out)):
        assert jaxlm.generate(*model, turns("dog"), temperature=0) == "the"

    with pytest.raises(UserError, match=r"<\|im_start\|>, <\|im_end\|>"):
        jaxlm.train(config, settings | {"run_dir": tmp_path / "other", "adapter.tokens": []})


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        ({"tokens": ["the fox"]}, "'the fox'"),
        ({"modules_to_save": ["head"]}, "modules_to_save.* head.*lm_head"),
        ({"targets": ["lm_head"]}, "adapter.modules_to_save or adapter.tokens"),
        ({"kind": "prompt", "tokens": ["a"]}, "LoRA"),
    ],
)
def test_an_unknown_token_or_module_is_refused(config, hf_folder, adapter, message):
    with pytest.raises(UserError, match=message):
        jaxlm.train(config, {"init_from": hf_folder, "adapter": {"kind": "lora"} | adapter})


def test_an_adapter_brings_a_template_and_end_tokens_without_a_tokenizer(tokenizer, tmp_path):
    save_adapter(tmp_path, False)
    tokenizer.save(tmp_path / "base")
    (tmp_path / "adapter/chat_template.jinja").write_text(helpers.PLAIN_TEMPLATE)
    (tmp_path / "adapter/generation_config.json").write_text('{"eos_token_id": 77}')
    model, found = jaxlm.load(tmp_path / "adapter")
    assert (found.chat_template, model.config.eos_token_id) == (helpers.PLAIN_TEMPLATE, (0, 77))


@pytest.mark.parametrize(
    "edit",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": r".*\.1\..*_proj"},
        {"exclude_modules": ".*v_proj"},
        {"layers_to_transform": 0},
    ],
)
def test_tensors_that_an_edited_config_leaves_out_are_skipped_as_in_peft(tmp_path, edit):
    whole = save_adapter(tmp_path, False, target_modules=["q_proj", "v_proj", "lm_head"])
    edit_config(tmp_path / "adapter", **edit)
    theirs = peft.PeftModel.from_pretrained(helpers.load_in_transformers(tmp_path / "base"), tmp_path / "adapter")
    expected = helpers.torch_logits(theirs, IDS)
    assert np.abs(expected - whole).max() > 0.1
    helpers.assert_close(jaxlm.load(tmp_path / "adapter")[0](IDS), expected)


def test_an_alpha_of_zero_leaves_the_patterns_their_own(tmp_path):
    expected = save_adapter(tmp_path, False, lora_alpha=0, alpha_pattern={"1.self_attn.q_proj": 8})
    helpers.assert_close(jaxlm.load(tmp_path / "adapter")[0](IDS), expected)


def test_an_adapters_template_is_found_in_its_tokenizer_config(tokenizer, tmp_path):
    save_adapter(tmp_path, False)
    tokenizer.save(tmp_path / "base")
    (tmp_path / "adapter/tokenizer_config.json").write_text(json.dumps({"chat_template": {"default": helpers.CHATML}}))
    assert jaxlm.load(tmp_path / "adapter")[1].chat_template == helpers.CHATML
    (tmp_path / "adapter/chat_template.jinja").write_text(helpers.CHATML, "utf-16")
    with pytest.raises(UserError, match="UTF-8"):
        jaxlm.load(tmp_path / "adapter")


@pytest.mark.parametrize("targets", [["q_proj"], ".*_proj"], ids=str)
def test_an_adapter_for_fewer_layers_is_refused(tmp_path, targets):
    save_adapter(tmp_path, False, target_modules=targets)
    helpers.torch_llama(num_hidden_layers=3).save_pretrained(tmp_path / "deeper")
    with pytest.raises(UserError, match="layers_to_transform"):
        jaxlm.load(tmp_path / "deeper", adapter=tmp_path / "adapter")


@pytest.mark.parametrize("options", [{"layers_to_transform": [0]}, {"target_modules": r".*\.0\..*q_proj"}], ids=str)
def test_an_adapter_that_chose_its_layers_is_read(tmp_path, options):
    expected = save_adapter(tmp_path, False, **options)
    helpers.assert_close(jaxlm.load(tmp_path / "adapter")[0](IDS), expected)


def test_a_dense_layers_target_is_not_asked_of_a_layer_of_experts(tmp_path):
    base = helpers.torch_deepseek()
    base.save_pretrained(tmp_path / "base")
    base.set_experts_implementation("eager")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["mlp.down_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    ours = jaxlm.load(tmp_path / "base", adapter=tmp_path / "adapter")[0]
    helpers.assert_close(ours(IDS), helpers.torch_logits(model, IDS))
