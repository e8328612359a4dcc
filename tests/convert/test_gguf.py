"""GGUF files, read back with the gguf package and, where its programs are on the PATH, run in llama.cpp."""

import itertools
import json
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.convert import gguf_vocabulary
from tests import family_models, helpers

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-simple"), reason="llama.cpp is not installed")


def llama_cpp(program, *arguments):
    done = subprocess.run(
        [f"llama-{program}", *map(str, arguments)], capture_output=True, check=True, stdin=subprocess.DEVNULL
    )
    return done.stdout.decode(errors="replace")


def save_llama(folder, tokenizer, **changes):
    model = helpers.torch_llama(**{"hidden_size": 64, "num_attention_heads": 4, "vocab_size": 330} | changes)
    model.save_pretrained(folder)
    tokenizer.save(folder)
    return model


@pytest.mark.parametrize(
    ("dtype", "kind", "error"), [("float32", "F32", 0), ("float16", "F16", 2**-11), ("q8_0", "Q8_0", 2**-7)]
)
def test_tensors_and_settings_are_as_llama_cpp_names_them(tokenizer, tmp_path, dtype, kind, error):
    weights = save_llama(tmp_path / "in", tokenizer).state_dict()
    reader = gguf.GGUFReader(jaxlm.export(tmp_path / "in", tmp_path / "out.gguf", format="gguf", dtype=dtype))
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    assert len(tensors) == len(weights)
    kinds = [tensors[f"blk.1.{name}.weight"].tensor_type.name for name in ("attn_k", "attn_norm", "ffn_down")]
    assert kinds == [kind, "F32", "F16" if dtype == "q8_0" else kind]  # rows of 80 make no blocks of 32
    keys = gguf.dequantize(tensors["blk.1.attn_k.weight"].data, tensors["blk.1.attn_k.weight"].tensor_type)
    pairs = [16 * head + channel + half for head, channel, half in itertools.product(range(2), range(8), (0, 8))]
    helpers.assert_close(keys, weights["model.layers.1.self_attn.k_proj.weight"][pairs].numpy(), error)
    fields = {name: field.contents() for name, field in reader.fields.items()}
    assert (fields["llama.rope.freq_base"], fields["llama.attention.head_count_kv"]) == (500, 2)
    assert (fields["tokenizer.ggml.pre"], fields["tokenizer.ggml.add_bos_token"]) == ("gpt-2", False)
    assert len(fields["tokenizer.ggml.tokens"]) == 330


@pytest.mark.parametrize("dtype", ["q4_0", "q4_1", "q5_0", "q5_1", "mxfp4"])
def test_a_file_of_few_bits_keeps_the_embedding_and_the_head_in_eight(tokenizer, tmp_path, dtype):
    save_llama(tmp_path / "in", tokenizer, intermediate_size=96, tie_word_embeddings=False)
    file = jaxlm.export(tmp_path / "in", tmp_path / "out.gguf", dtype=dtype)
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors if len(tensor.shape) > 1}
    assert (kinds.pop("token_embd.weight"), kinds.pop("output.weight")) == ("Q8_0", "Q8_0")
    assert set(kinds.values()) == {dtype.upper()}
    if shutil.which("llama-simple"):
        assert len(llama_cpp("simple", "-m", file, "-n", 8, "the fox").strip()) > len("the fox")


@pytest.mark.parametrize(("name", "dtype"), [("out.gguf", "q4_0"), ("out", "bfloat16")])
def test_verify_reports_the_divergence_of_the_file_as_transformers_reads_it(tokenizer, tmp_path, capsys, name, dtype):
    full = save_llama(tmp_path / "in", tokenizer, vocab_size=320, intermediate_size=96, max_position_embeddings=256)
    text = " ".join(helpers.sentences(4))
    (tmp_path / "text.txt").write_text(text)
    flags = ["--dtype", dtype, "--verify", "--data", str(tmp_path / "text.txt")]
    assert main(["export", str(tmp_path / "in"), str(tmp_path / name), *flags]) == 0
    printed = capsys.readouterr().out

    if dtype == "bfloat16":
        rounded = helpers.load_in_transformers(tmp_path / name).float()
    else:
        rounded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=name, dtype=torch.float32)
    ids = [[tokenizer.eos_id, *tokenizer.encode(text)]]
    p, q = (torch.tensor(helpers.torch_logits(model, ids)[0]).double().log_softmax(-1) for model in (full, rounded))
    divergence = (p.exp() * (p - q)).sum(-1).mean().item()
    assert float(re.search(r"(\S+) nats", printed)[1]) == pytest.approx(divergence, rel=0.01)
    assert f"another one at {(p.argmax(-1) != q.argmax(-1)).double().mean():.1%}" in printed


def test_an_unknown_pre_tokenizer_and_what_llama_cpp_cannot_compute_are_refused(hf_folder, tmp_path):
    folder = shutil.copytree(hf_folder, tmp_path / "in")
    definition = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(definition | {"pre_tokenizer": {"type": "Whitespace"}}))
    with pytest.raises(UserError, match=r"Whitespace.*gpt-2, smollm"):
        jaxlm.export(folder, tmp_path / "out.gguf", format="gguf")
    family_models.build("smollm3", attention_bias=False, mlp_bias=False).save_pretrained(folder)
    with pytest.raises(UserError, match="no_rope_layers"):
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
    save_llama(tmp_path / "in", tokenizer, max_position_embeddings=256, vocab_size=320, **changes)
    file = jaxlm.export(tmp_path / "in", tmp_path / "out.gguf", format="gguf")
    prompt = "the quick fox, 12 日本語"
    theirs = llama_cpp("simple", "-m", file, "-n", 24, prompt)
    ours = jaxlm.generate(*jaxlm.load(tmp_path / "in"), prompt, temperature=0, max_new_tokens=24)
    assert len(ours) > 10
    assert theirs.rstrip() == (prompt + ours).rstrip()


NO_WINDOW = {"use_sliding_window": False, "sliding_window": None, "layer_types": ..., "attention_bias": ...}
FAMILIES = [
    ("mistral", {"sliding_window": 64}),
    ("qwen2", NO_WINDOW | {"head_dim": ...}),
    ("qwen3", NO_WINDOW),
    ("smollm3", NO_WINDOW | {"no_rope_layers": ..., "num_hidden_layers": 5, "mlp_bias": False}),
    ("gemma3_text", {"attention_bias": False}),
    ("olmo2", {"attention_bias": False, "head_dim": ...}),
    ("gpt2", {}),
    ("qwen3_5_text", {"attention_bias": False, "linear_key_head_dim": 16, "linear_value_head_dim": 16}),
    ("lfm2", {"conv_bias": False, "head_dim": ...}),
    ("gpt_neox", {}),
    ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}),
    ("granite", {"embedding_multiplier": 0.5}),
    ("granitemoehybrid", {"embedding_multiplier": 0.5, "position_embedding_type": "nope"}),
    ("deepseek_v3", {"tie_word_embeddings": True}),
    ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
    ("deepseek_v3", {"rope_parameters": family_models.YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
]


@needs_llama_cpp
@pytest.mark.parametrize(("family", "changes"), FAMILIES, ids=str)
def test_llama_cpp_writes_transformers_greedy_ids_for_each_family(tokenizer, tmp_path, family, changes):
    changes = changes | {"vocab_size": 320}
    model = helpers.torch_deepseek(**changes) if family == "deepseek_v3" else family_models.build(family, **changes)
    model.set_experts_implementation("eager")
    model.save_pretrained(tmp_path / "in")
    tokenizer.save(tmp_path / "in")
    file = jaxlm.export(tmp_path / "in", tmp_path / "out.gguf", format="gguf")
    prompt = "the quick fox, 12 日本語"
    ids = torch.tensor([tokenizer.encode(prompt)])
    expected = model.generate(ids, do_sample=False, max_new_tokens=20, repetition_penalty=1.5)[0].tolist()
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-no-cnv", "--temp", 0, "--repeat-penalty", 1.5]
    # On a busy machine llama-completion drops or repeats pieces of what it prints, so the ids come from its cache.
    saving = ["--prompt-cache", tmp_path / "cache", "--prompt-cache-all"]
    llama_cpp("completion", "-m", file, "-n", 21, "-p", prompt, *exact, *saving)  # the last token is not saved
    _magic, _version, count = np.fromfile(tmp_path / "cache", np.int32, count=3)
    assert len(set(expected[ids.shape[1] :])) > 5
    assert np.fromfile(tmp_path / "cache", np.int32, count=count, offset=12).tolist() == expected


@pytest.fixture(scope="module")
def weights_alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    helpers.torch_llama().save_pretrained(folder)
    return folder


@needs_llama_cpp
@pytest.mark.parametrize("name", ["qwen2", "qwen35", "dbrx", "tekken", "llama-bpe"])
def test_llama_cpp_splits_text_as_each_kind_of_tokenizer_does(weights_alone, tmp_path, name):
    text = "The fox's 12345 McDogs,\n\n  don't/\n naïve 日本語!"
    if name != "tekken":  # llama.cpp's pattern for Tekken leaves out the combining marks
        text += " हिन्दी"
    known = gguf_vocabulary.PRE_TOKENIZERS[name]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=known.ignore_merges))
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = as_bytes  # so that there are merges across every place where it splits
    options = {"initial_alphabet": as_bytes.alphabet(), "special_tokens": ["<|endoftext|>"], "show_progress": False}
    backend.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=300, **options))
    pattern = tokenizers.Regex(known.steps[0]["pattern"]["Regex"])
    split = tokenizers.pre_tokenizers.Split(pattern, "isolated")
    if name == "dbrx":  # OLMo 2's tokenizer.json states the same split in this way
        split = tokenizers.pre_tokenizers.Split(pattern, "removed", invert=True)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, as_bytes])
    backend.normalizer = tokenizers.normalizers.NFC() if name == "qwen2" else None
    backend.save(str(tmp_path / "tokenizer.json"))
    file = jaxlm.export(weights_alone, tmp_path / "out.gguf", format="gguf", tokenizer=str(tmp_path))
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == name
    assert json.loads(llama_cpp("tokenize", "-m", file, "-p", text, "--ids")) == backend.encode(text).ids


@pytest.fixture
def llama2(tmp_path):
    """A tokenizer.model, and the tokenizer.json that transformers makes of it."""
    (tmp_path / "tokenizer.model").write_bytes(helpers.train_llama2_tokenizer())
    transformers.LlamaTokenizer.from_pretrained(tmp_path).backend_tokenizer.save(str(tmp_path / "converted.json"))
    return tmp_path


def test_a_tokenizer_json_of_llama_2s_kind_is_written_as_its_sentencepiece_model(weights_alone, llama2):
    def export(name):
        file = jaxlm.export(weights_alone, llama2 / f"{name}.gguf", format="gguf", tokenizer=str(llama2 / name))
        return {key.removeprefix("tokenizer.ggml."): x.contents() for key, x in gguf.GGUFReader(file).fields.items()}

    original = export("tokenizer.model")
    converted = export("converted.json")
    for key in ("model", "tokens", "token_type", "add_space_prefix", "eos_token_id"):
        assert converted[key] == original[key]
    merged = [n for n, text in enumerate(original["tokens"]) if len(text) > 1 and original["token_type"][n] == 1]
    assert sorted(merged, key=converted["scores"].__getitem__) == sorted(merged, key=original["scores"].__getitem__)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["tokenizer.model", "converted.json"])
def test_llama_cpp_gives_sentencepieces_ids(weights_alone, llama2, name):
    file = jaxlm.export(weights_alone, llama2 / "out.gguf", format="gguf", tokenizer=str(llama2 / name))
    text = "the  quick fox\n12 naïve Ω"
    expected = sentencepiece.SentencePieceProcessor(model_file=str(llama2 / "tokenizer.model")).encode(text)
    np.testing.assert_array_equal(json.loads(llama_cpp("tokenize", "-m", file, "-p", text, "--ids")), expected)


def test_the_models_sampling_settings_and_all_its_end_tokens_are_written(hf_folder, tmp_path):
    folder = shutil.copytree(hf_folder, tmp_path / "in")
    settings = {"do_sample": True, "temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": [0, 7, 8, 9]}))
    fields = gguf.GGUFReader(jaxlm.export(folder, tmp_path / "out.gguf", format="gguf")).fields
    keys = gguf.Keys.General
    written = [
        fields[key].contents() for key in (keys.SAMPLING_TEMP, keys.SAMPLING_TOP_K, keys.SAMPLING_PENALTY_REPEAT)
    ]
    assert written == [0.5, 20, 1.25]
    assert fields["tokenizer.ggml.eos_token_ids"].contents() == [0, 7, 8, 9]
    with pytest.raises(UserError, match="eos_token_id"):
        jaxlm.export(folder, tmp_path / "more.gguf", format="gguf", eos_token_id=list(range(7)))


@needs_llama_cpp
@pytest.mark.parametrize("place", [3, 4, 5])
def test_llama_cpp_stops_at_a_fourth_end_token_and_later_ones(tokenizer, tmp_path, place):
    model = save_llama(tmp_path / "in", tokenizer, vocab_size=320)
    prompt = "the quick fox"
    ids = torch.tensor([tokenizer.encode(prompt)])
    written = model.generate(ids, do_sample=False, max_new_tokens=4)[0, ids.shape[1] :].tolist()
    ends = [*[token for token in range(20) if token not in written][:place], written[3]]
    file = jaxlm.export(tmp_path / "in", tmp_path / "out.gguf", format="gguf", eos_token_id=ends)
    expected = prompt + tokenizer.decode(written[: written.index(written[3])])
    assert llama_cpp("simple", "-m", file, "-n", 12, prompt).rstrip() == expected.rstrip()
