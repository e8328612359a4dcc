"""Small models, small data and the comparisons that many tests share.

Large libraries are imported where they are used, so that pytest starts quickly when a test needs none of them.
"""

import io
import json
import random
import re
import shutil
import socket
import struct
import types
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config import Config, DataConfig, updated
from jaxlm.convert.references import open_model
from jaxlm.data import chunks
from jaxlm.data.corpus import Corpus
from jaxlm.data.parts import parts
from jaxlm.data.sources import open_sources
from jaxlm.data.stream import TokenStream
from jaxlm.training.monitor import Monitor

WORDS = "the a quick lazy brown fox dog jumps sleeps over under river stone and then 12 naïve 日本語 नमस्ते"


def sentences(count, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS.split(), k=chance.randint(3, 30))) + "." for _ in range(count)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_jsonl(path, texts):
    return write_records(path, ({"text": text} for text in texts))


def write_config(path, config):
    """Writes a Python config file that returns `config`."""
    path.write_text(f"from jaxlm.config import *\ndef config():\n    return {config!r}\n")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def logged(run, key):
    """Returns one metric of a run's metrics.jsonl, by step."""
    return {record["step"]: record[key] for record in read_jsonl(run / "metrics.jsonl") if key in record}


def count_held_out(run, newest_file=False):
    """Counts the tokens of a run's holdout. With `newest_file`, only those from the last file that it drew on."""
    passages = json.loads((run / "data" / "holdout.json").read_text())["passages"]
    if newest_file:
        passages = [passage for passage in passages if passage[0] == passages[-1][0]]
    return sum(len(ids) for _, ids, _ in passages)


def tensorboard_values(run):
    """Yields the step and the value of each entry in a run's TensorBoard files."""
    from tensorboardX.proto.event_pb2 import Event

    data = b"".join(file.read_bytes() for file in sorted((run / "tensorboard").iterdir()))
    while data:
        (length,) = struct.unpack("Q", data[:8])
        event = Event.FromString(data[12 : 12 + length])  # a checksum of 4 bytes lies on either side
        data = data[16 + length :]
        yield from ((event.step, value) for value in event.summary.value)


def assert_same_run(run, unbroken):
    """Asserts that two runs have the same weights and metrics, and that no log has a step twice.

    Returns the steps whose loss is in train.log.
    """
    assert_same_bits(stored_weights(run), stored_weights(unbroken))
    for key in ("train/loss", "train/smoothed_loss", "train/lr", "train/grad_norm", "train/tokens"):
        assert logged(run, key) == logged(unbroken, key)
    assert logged(run, "val/holdout/loss").items() >= logged(unbroken, "val/holdout/loss").items()
    steps = list(logged(unbroken, "train/loss"))
    assert [record["step"] for record in read_jsonl(run / "metrics.jsonl") if "train/loss" in record] == steps
    assert [step for step, value in tensorboard_values(run) if value.tag == "train/loss"] == steps
    entries = re.findall(r"(?m)^\S+ \S+ step (\d+)(?:/\d+)?  (\w+)", (run / "train.log").read_text())
    assert len(entries) == len(set(entries))
    return [int(step) for step, word in entries if word == "loss"]


def after_step(monkeypatch, step, action):
    """Calls `action` once this step has been dispatched."""

    def add_step(self, progress, *rest, real=Monitor.add_step):
        real(self, progress, *rest)
        if progress.step == step:
            action()

    monkeypatch.setattr(Monitor, "add_step", add_step)


class Killed(BaseException):
    """Stands in for SIGKILL: jaxlm saves nothing when it is raised."""


def train_and_die(config, settings, step, **options):
    """Trains until `step` has been dispatched, and then stops as a killed process would, without saving."""

    def die():
        raise Killed

    with pytest.MonkeyPatch.context() as patch:
        after_step(patch, step, die)
        with pytest.raises(Killed):
            jaxlm.train(config, settings, **options)


def copy_at_step(run, step, folder):
    """Copies a run without its checkpoints after `step`, as a kill would leave it. That saves training it again."""
    shutil.copytree(run, folder)
    checkpoints = Path(folder, "checkpoints")
    assert (checkpoints / str(step)).exists()
    for checkpoint in list(checkpoints.iterdir()):
        if int(checkpoint.name) > step:
            shutil.rmtree(checkpoint)


def flip_a_bit(checkpoint):
    file = max((checkpoint / "params").rglob("*"), key=lambda path: path.stat().st_size if path.is_file() else 0)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def small_config(data):
    model = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    model |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32}
    return updated(
        Config(),
        {
            "model": model,
            "data": {"train": [str(data)], "seq_len": 32},
            "train": {"steps": 12, "batch_size": 8},
            "optimizer.lr": 1e-2,
            "schedule.warmup": 4,
            "parallel.device_count": 1,
            "log.every": 1,
            "validation.every": 6,
            "sample": {"every": 0, "max_new_tokens": 8, "prompts": ["the"]},
        },
    )


def randomised(model, std=0.2):
    """Gives a torch model large random weights, norms and biases included, so that any wrong wiring shows."""
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            tensor.normal_(1 if name.endswith("norm.weight") else 0, std)
    return model.eval()


def torch_llama(**changes):
    import transformers

    sizes = {"vocab_size": 320, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 64}
    sizes |= {"rms_norm_eps": 1e-2, "rope_theta": 500.0, "bos_token_id": 0, "eos_token_id": 0}
    return randomised(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | changes)))


def torch_deepseek(**changes):
    """Returns a small DeepSeek V3 of transformers. No setting is at its default, and no two sizes are equal."""
    import transformers

    sizes = {"vocab_size": 320, "hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 3, "num_key_value_heads": 3, "max_position_embeddings": 64}
    sizes |= {"q_lora_rank": 20, "kv_lora_rank": 14, "qk_nope_head_dim": 10, "qk_rope_head_dim": 16, "v_head_dim": 6}
    sizes |= {"first_k_dense_replace": 1, "moe_intermediate_size": 28, "n_routed_experts": 12, "n_shared_experts": 2}
    sizes |= {"num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
    sizes |= {"rms_norm_eps": 1e-2, "rope_theta": 500.0, "bos_token_id": 1, "eos_token_id": 0}
    return randomised(transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**sizes | changes)))


def small_deepseek(config):
    model = {"model_type": "deepseek_v3", "num_key_value_heads": None, "first_k_dense_replace": 1}
    model |= {"kv_lora_rank": 12, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 6}
    return updated(config, {"model": model | {"moe_intermediate_size": 20, "n_routed_experts": 4}})


def one_layer_deepseek(config):
    """Like `small_deepseek`, but with the expert layer alone, which compiles sooner."""
    return updated(small_deepseek(config), {"model": {"num_hidden_layers": 1, "first_k_dense_replace": 0}})


def load_in_transformers(folder, **options):
    import transformers

    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model.eval()


def torch_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor(np.asarray(ids)).long()).logits.numpy()


def random_ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(320, size=shape, dtype=np.int32)


def assert_close(actual, expected, tolerance=1e-4):
    """Asserts that no error is more than `tolerance` times the largest expected value."""
    actual = np.asarray(actual, np.float32)
    expected = np.asarray(expected, np.float32)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def assert_same_bits(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name in expected:
        assert actual[name].dtype == expected[name].dtype, name
        assert actual[name].shape == expected[name].shape, name
        assert actual[name].tobytes() == expected[name].tobytes(), name


def stored_weights(ref, step=None):
    return dict(open_model(ref, step).read())


def saved(run, step, item):
    """Reads an item of a checkpoint, such as params or optimizer, with Orbax alone. A missing item is empty."""
    import orbax.checkpoint as ocp

    folder = run.checkpoint(step) / item
    with warnings.catch_warnings(action="ignore"):  # that the shardings come from the file
        return ocp.PyTreeCheckpointer().restore(folder) if folder.exists() else {}


def snapshot(folder):
    return {str(file): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def closed_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def point_hub_at(monkeypatch, endpoint):
    import datasets
    import huggingface_hub

    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", endpoint)
    huggingface_hub.HfFileSystem.clear_instance_cache()
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


def open_corpus(tokenizer, seed=0, **settings):
    config = updated(DataConfig(seq_len=16), {key: _as_text(value) for key, value in settings.items()})
    return Corpus(config, open_sources(config, {}), tokenizer, seed)


def _as_text(value):
    if isinstance(value, list):
        return [str(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def tokens_of(source, tokenizer, **settings):
    """Returns all of a source's tokens, in the order of its text."""
    with open_corpus(tokenizer, train=[source], **settings) as corpus:
        return read_whole(corpus)


def read_whole(corpus):
    """Returns all tokens of the corpus's first source, those of the holdout included."""
    return TokenStream(parts(corpus.sources.train[0]), corpus.cache).read(0, 10**9).tolist()


def tokenize_in_pieces(blocks, tokenizer):
    """Tokenizes one document in the pieces into which the token cache would cut it."""
    return chunks.tokenize(list(chunks.pieces([blocks])), tokenizer)


def expected_tokens(texts, tokenizer):
    tokens = []
    for text in texts:
        tokens += [*tokenizer.encode(text), tokenizer.eos_id]
    return tokens


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ 'a:' * add_generation_prompt }}"
)


def chat_tokenizer(tokenizer, folder):
    """Adds ChatML's two tokens and template to the tokenizer, saves it in `folder`, and returns transformers' copy."""
    import transformers

    tokenizer.save(folder)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    theirs.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    theirs.chat_template = CHATML
    theirs.save_pretrained(folder)
    return theirs


def train_llama2_tokenizer():
    """Returns the bytes of a SentencePiece model of 318 pieces, trained with Llama 2's settings."""
    import sentencepiece

    model = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    options |= {"remove_extra_whitespaces": False, "vocab_size": 318, "model_writer": model}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(sentences(200)), **options)
    return model.getvalue()


def bert_folder(folder, seed=0, **changes):
    """Saves a small BERT and its tokenizer in `folder`, and returns the torch model."""
    import torch
    import transformers

    sizes = {"vocab_size": 40, "hidden_size": 24, "intermediate_size": 36, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 3, "max_position_embeddings": 48, "layer_norm_eps": 1e-3}
    torch.manual_seed(seed)
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes | changes)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "LayerNorm.weight" in name else 0, 0.2)
    model.save_pretrained(folder)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "##ly", ".", *WORDS.split()[:15]]
    (folder / "vocab.txt").write_text("\n".join(words))
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    return model


def accelerator(capability=None):
    """Returns a stand-in for a device: an NVIDIA card of this compute capability, or a TPU if that is None."""
    if capability is None:
        return types.SimpleNamespace(platform="tpu", device_kind="chip", process_index=0)
    return types.SimpleNamespace(platform="gpu", device_kind="card", process_index=0, compute_capability=capability)


def unfused_attention(*qkv, implementation, real=jax.nn.dot_product_attention, **options):
    """Runs XLA's plain attention, as a stand-in for cuDNN's."""
    return real(*qkv, **options)
