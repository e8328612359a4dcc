"""GGUF files, read back with the gguf package and, where its programs are on the PATH, run in llama.cpp."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import sentencepiece
import transformers

import jaxlm
from jaxlm import UserError
from tests import helpers

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-simple"), reason="llama.cpp is not installed")


def llama_cpp(program, *arguments):
    done = subprocess.run(
        [f"llama-{program}", *map(str, arguments)], capture_output=True, check=True, stdin=subprocess.DEVNULL
    )
    return done.stdout.decode(errors="replace")


def source(folder, tokenizer, **changes):
    model = helpers.torch_llama(**{"hidden_size": 64, "num_attention_heads": 4, "vocab_size": 330} | changes)
    model.save_pretrained(folder)
    tokenizer.save(folder)
    return model


@pytest.mark.parametrize(
    ("dtype", "kind", "error"), [("float32", "F32", 0), ("float16", "F16", 2**-11), ("q8_0", "Q8_0", 2**-7)]
)
def test_tensors_and_settings_are_as_llama_cpp_names_them(tokenizer, tmp_path, dtype, kind, error):
    weights = source(tmp_path / "in", tokenizer).state_dict()
    reader = gguf.GGUFReader(jaxlm.export(tmp_path / "in", tmp_path / "out.gguf", format="gguf", dtype=dtype))
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    assert len(tensors) == len(weights)
    kinds = [tensors[f"blk.1.{name}.weight"].tensor_type.name for name in ("attn_k", "attn_norm", "ffn_down")]
    assert kinds == [kind, "F32", "F16" if dtype == "q8_0" else kind]  # rows of 80 make no blocks of 32
    keys = gguf.dequantize(tensors["blk.1.attn_k.weight"].data, tensors["blk.1.attn_k.weight"].tensor_type)
    pairs = [16 * head + channel + half for head in range(2) for channel in range(8) for half in (0, 8)]
    helpers.assert_close(keys, weights["model.layers.1.self_attn.k_proj.weight"][pairs].numpy(), error)
    fields = {name: field.contents() for name, field in reader.fields.items()}
    assert (fields["llama.rope.freq_base"], fields["llama.attention.head_count_kv"]) == (500, 2)
    assert (fields["tokenizer.ggml.pre"], fields["tokenizer.ggml.add_bos_token"]) == ("gpt-2", False)
    assert len(fields["tokenizer.ggml.tokens"]) == 330


def test_an_unknown_pre_tokenizer_and_another_family_are_refused(hf_folder, tmp_path):
    folder = shutil.copytree(hf_folder, tmp_path / "in")
    definition = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(definition | {"pre_tokenizer": {"type": "Whitespace"}}))
    with pytest.raises(UserError, match=r"other ids.*Whitespace.*gpt-2, smollm"):
        jaxlm.export(folder, tmp_path / "out.gguf", format="gguf")
    helpers.torch_deepseek().save_pretrained(folder)
    with pytest.raises(UserError, match="Use --format hf or"):
        jaxlm.export(folder, tmp_path / "out.gguf", format="gguf")
    assert [entry.name for entry in tmp_path.iterdir()] == ["in"]


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@needs_llama_cpp
@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
        {"rope_parameters": YARN},
        {"rope_parameters": LLAMA3},
    ],
)
def test_llama_cpp_writes_the_same_greedy_text(tokenizer, tmp_path, changes):
    source(tmp_path / "in", tokenizer, max_position_embeddings=256, vocab_size=320, **changes)
    file, prompt = jaxlm.export(tmp_path / "in", tmp_path / "out.gguf", format="gguf"), "the quick fox, 12 日本語"
    theirs = llama_cpp("simple", "-m", file, "-n", 24, prompt)
    ours = jaxlm.generate(*jaxlm.load(tmp_path / "in"), prompt, temperature=0, max_new_tokens=24)
    assert len(ours) > 10
    assert theirs.rstrip() == (prompt + ours).rstrip()


@pytest.fixture
def llama2(tmp_path):
    """A tokenizer.model, and the tokenizer.json that transformers makes of it."""
    (tmp_path / "tokenizer.model").write_bytes(helpers.train_llama2_tokenizer())
    transformers.LlamaTokenizer.from_pretrained(tmp_path).backend_tokenizer.save(str(tmp_path / "converted.json"))
    return tmp_path


def test_a_tokenizer_json_of_llama_2s_kind_is_written_as_its_sentencepiece_model(hf_folder, llama2):
    def export(name):
        file = jaxlm.export(hf_folder, llama2 / f"{name}.gguf", format="gguf", tokenizer=str(llama2 / name))
        return {key.removeprefix("tokenizer.ggml."): x.contents() for key, x in gguf.GGUFReader(file).fields.items()}

    original, converted = export("tokenizer.model"), export("converted.json")
    for key in ("model", "tokens", "token_type", "add_space_prefix", "eos_token_id"):
        assert converted[key] == original[key]
    merged = [n for n, text in enumerate(original["tokens"]) if len(text) > 1 and original["token_type"][n] == 1]
    assert sorted(merged, key=converted["scores"].__getitem__) == sorted(merged, key=original["scores"].__getitem__)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["tokenizer.model", "converted.json"])
def test_llama_cpp_gives_sentencepieces_ids(hf_folder, llama2, name):
    file = jaxlm.export(hf_folder, llama2 / "out.gguf", format="gguf", tokenizer=str(llama2 / name))
    text = "the  quick fox\n12 naïve Ω"
    expected = sentencepiece.SentencePieceProcessor(model_file=str(llama2 / "tokenizer.model")).encode(text)
    np.testing.assert_array_equal(json.loads(llama_cpp("tokenize", "-m", file, "-p", text, "--ids")), expected)
