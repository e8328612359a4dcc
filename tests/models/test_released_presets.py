"""The Qwen3 and Gemma 3 presets, whose models the tests cannot download, on small models with the same quirks.

The chat templates are written for these tests, and behave like the released ones.
"""

import io
import json
import shutil
import subprocess

import numpy as np
import peft
import pytest
import sentencepiece
import torch
import transformers

import jaxlm
from jaxlm.cli import main
from jaxlm.config import load_config
from jaxlm.runs.folder import RunFolder
from jaxlm.tokenizer.loading import train_bpe
from tests import helpers
from tests.chats import say, turns

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXT = "the quick fox\n    12 naïve dogs,\n         a river  <think>"
CHAT = [say("system", "a river"), *turns("the fox", "a dog", "the stone", "12 dogs")]
SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 4, "head_dim": 16}  # heads * 16 > 24

# Only the last answer has a <think> block, which is written even if it is empty.
QWEN3_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# This writes the start token, puts the system text into the first turn, calls the assistant `model`, and trims texts.
GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
    "{% for m in (messages[1:] if has_system else messages) %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ messages[0].content + '\n\n' if has_system and loop.first else '' }}{{ m.content | trim }}<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def save_model(folder, preset, **settings):
    released = load_config(preset).model
    kept = {"rms_norm_eps": released.rms_norm_eps, "max_position_embeddings": released.max_position_embeddings}
    config = transformers.AutoConfig.for_model(released.model_type, **SIZES, **kept, **settings)
    helpers.randomised(transformers.AutoModelForCausalLM.from_config(config)).bfloat16().save_pretrained(folder)


def save_qwen3(folder):
    """Qwen3 has more rows than tokens, <think> as an ordinary token, and a start id that is never written."""
    train_bpe(helpers.sentences(300), 320, as_qwen=True).save(folder)
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder, bos_token=None, unk_token=None)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>"], "eos_token": "<|im_end|>"})
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.chat_template = QWEN3_TEMPLATE
    tokenizer.save_pretrained(folder)
    ids = {"bos_token_id": 0, "eos_token_id": tokenizer.eos_token_id}
    shape = {"vocab_size": 352, "num_hidden_layers": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
    save_model(folder, "qwen3_0_6b", rope_theta=1e6, **shape, **ids)
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    ends = {"eos_token_id": [tokenizer.eos_token_id, 0], "pad_token_id": 0}
    (folder / "generation_config.json").write_text(json.dumps(sampling | ids | ends))


def save_gemma3(folder):
    """Gemma 3 has one token more than rows, tokens for runs of spaces, and ends a turn with another token than EOS."""
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 330, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "add_dummy_prefix": False}
    options |= {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
    markers = ["<mask>", "<start_of_turn>", "<end_of_turn>"]
    options |= {"user_defined_symbols": [*markers, "\n", "\n\n", *("▁" * count for count in range(2, 13))]}
    model = io.BytesIO()
    sentences = iter(helpers.sentences(200))
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=model, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    tokenizer = transformers.GemmaTokenizer.from_pretrained(folder, add_bos_token=True, extra_special_tokens=[])
    tokenizer.add_special_tokens({"additional_special_tokens": [*markers[1:], "<image_soft_token>"]})
    tokenizer.chat_template = GEMMA3_TEMPLATE
    tokenizer.save_pretrained(folder)
    assert tokenizer.convert_tokens_to_ids("<image_soft_token>") == 330
    shape = {"vocab_size": 330, "num_hidden_layers": 6, "num_key_value_heads": 1, "sliding_window": 8}
    save_model(folder, "gemma3_270m", query_pre_attn_scalar=16, **shape)
    ends = [1, tokenizer.convert_tokens_to_ids("<end_of_turn>")]
    sampling = {"do_sample": True, "top_k": 64, "top_p": 0.95, "cache_implementation": "hybrid"}
    (folder / "generation_config.json").write_text(json.dumps(sampling | {"eos_token_id": ends}))


SAVERS = {"qwen3_0_6b": save_qwen3, "gemma3_270m": save_gemma3}


@pytest.fixture(scope="module", params=SAVERS)
def release(request, tmp_path_factory):
    """A preset's name, and the folder of a small model like its own."""
    folder = tmp_path_factory.mktemp(request.param)
    SAVERS[request.param](folder)
    return request.param, folder


def in_transformers(folder):
    return helpers.load_in_transformers(folder, dtype=torch.float32)


def test_ids_and_logits_match_transformers_after_import_and_export(release, tmp_path):
    _, folder = release
    model, tokenizer = jaxlm.load(folder)
    out = jaxlm.export(folder, tmp_path / "out")
    original = transformers.AutoTokenizer.from_pretrained(folder)
    exported = transformers.AutoTokenizer.from_pretrained(out)
    ids = original.encode(TEXT)
    assert tokenizer.encode(TEXT) == exported.encode(TEXT) == ids
    assert exported.apply_chat_template(CHAT)["input_ids"] == original.apply_chat_template(CHAT)["input_ids"]
    assert max(tokenizer.encode("<image_soft_token>")) < model.config.vocab_size
    helpers.assert_close(model([ids]), helpers.torch_logits(in_transformers(folder), [ids]))
    helpers.assert_same_bits(helpers.stored_weights(out), helpers.stored_weights(folder))
    before = transformers.GenerationConfig.from_pretrained(folder)
    after = transformers.GenerationConfig.from_pretrained(out)
    assert after.eos_token_id == before.eos_token_id
    assert after.top_k == before.top_k


@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama.cpp is not installed")
def test_llama_cpp_tokenizes_indentation_as_transformers_does(release, tmp_path):
    _, folder = release
    command = ["llama-tokenize", "-m", jaxlm.export(folder, tmp_path / "out.gguf", format="gguf"), "-p", TEXT]
    ids = subprocess.check_output([*command, "--ids"], stderr=subprocess.DEVNULL)
    pieces = subprocess.check_output(command, stderr=subprocess.DEVNULL)
    assert json.loads(ids) == transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    assert "▁".encode() not in pieces


@pytest.mark.slow
def test_a_chat_lora_has_transformers_loss_and_loads_in_peft_on_the_unchanged_base(release, tmp_path):
    preset, folder = release
    file = helpers.write_records(tmp_path / "chats.jsonl", [{"messages": CHAT}])
    flags = ["--config", preset, "--init-from", folder, "--tokenizer", folder, "--run-dir", tmp_path / "run"]
    flags += ["--adapter.kind", "lora", "--data.task", "chat", "--data.turns", "last", "--data.train", file]
    flags += ["--data.seq-len", 96, "--train.steps", 2, "--train.batch-size", 1, "--optimizer.lr", 0.01]
    flags += ["--log.every", 1, "--sample.every", 0, "--parallel.device-count", 1]
    assert main(["train", *map(str, flags)]) == 0

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT[:-1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(CHAT)["input_ids"][:-1]  # without the newline after the turn's end
    labels = [-100] * len(prompt) + ids[len(prompt) :]
    loss = in_transformers(folder)(torch.tensor([ids]), labels=torch.tensor([labels])).loss
    assert helpers.logged(tmp_path / "run", "train/loss")[1] == pytest.approx(loss.item(), rel=1e-4)
    assert RunFolder(tmp_path / "run").config().adapter.tokens == ()

    out = jaxlm.export(tmp_path / "run", tmp_path / "peft", format="peft")
    assert ids[-1] in np.ravel(transformers.GenerationConfig.from_pretrained(out).eos_token_id)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    helpers.assert_close(jaxlm.load(tmp_path / "run")[0]([ids]), helpers.torch_logits(theirs, [ids]))
