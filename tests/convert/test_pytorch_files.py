"""PyTorch files in and out, without their optimizers."""

import argparse
import json

import pytest
import torch

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from tests import helpers, torch_models
from tests.helpers import assert_close, random_ids
from tests.torch_models import FAMILIES

IDS = random_ids(2, 20)


def expected(model):
    return torch_models.logits(model, IDS).detach().numpy()


def assert_same_tensors(found, wanted):
    assert list(found) == list(wanted)
    assert all(found[key].dtype == wanted[key].dtype and torch.equal(found[key], wanted[key]) for key in wanted)


@pytest.mark.parametrize(
    ("family", "dtype", "prefix", "place"),
    [
        ("llama", torch.bfloat16, "module._orig_mod.", None),
        ("gpt_rope", torch.float32, "model._orig_mod.", "state_dict"),
        ("latent_moe", torch.float16, "net.", "model"),
        ("deepseek_v3", torch.float32, "", "model_state_dict"),
    ],
)
def test_a_file_gives_its_logits_and_comes_back_as_it_was(family, dtype, prefix, place, tmp_path):
    model = torch_models.build(family)
    tensors = {prefix + key: tensor.to(dtype) for key, tensor in model.state_dict().items()}
    model.load_state_dict({key.removeprefix(prefix): tensor for key, tensor in tensors.items()})
    torch.save({place: tensors, "step": 7} if place else tensors, tmp_path / "in.pt")
    given = FAMILIES[family][1]
    assert_close(jaxlm.load(tmp_path / "in.pt", **given)[0](IDS), expected(model))

    assert torch_models.import_run(tmp_path / "in.pt", family) == 0
    found = torch.load(jaxlm.export(tmp_path / "run", tmp_path / "out.pt", format="torch"))
    assert_same_tensors(found[place] if place else found, tensors)
    if place:  # the export also holds its config, so it opens without settings
        assert found["step"] == 7
        assert jaxlm.load(tmp_path / "out.pt")[0].config == jaxlm.load(tmp_path / "run")[0].config


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_rope", "latent_moe"])
def test_the_variants_train_sample_and_export_to_their_own_layout(family, config, tmp_path):
    run = jaxlm.train(config, {"model": torch_models.JAXLM_CONFIGS[family]})
    losses = helpers.logged(run, "train/loss")
    assert losses[12] < losses[1] - 0.5
    theirs = FAMILIES[family][0]()
    stored = torch.load(jaxlm.export(run, tmp_path / "out.pt", format="torch"))
    theirs.load_state_dict(stored["model_state_dict"])
    parameters = [key for key in stored["model_state_dict"] if key in dict(theirs.named_parameters())]
    assert parameters == list(dict(theirs.named_parameters()))

    model, tokenizer = jaxlm.load(tmp_path / "out.pt")
    assert_close(model(IDS), expected(theirs))
    ids = tokenizer.encode("the quick")
    for _ in range(8):
        ids.append(int(torch_models.logits(theirs, [ids])[0, -1].argmax()))
    greedy = tokenizer.decode(ids).partition("<|endoftext|>")[0]
    assert "the quick" + jaxlm.generate(model, tokenizer, "the quick", temperature=0, max_new_tokens=8) == greedy
    with pytest.raises(UserError, match="--format torch or --format lightning"):
        jaxlm.export(run, tmp_path / "hf")


def test_sharded_bin_files_load_in_place_of_safetensors(tmp_path):
    model = helpers.torch_llama()
    model.config.save_pretrained(tmp_path)
    names = {key: f"pytorch_model-0000{index % 2 + 1}-of-00002.bin" for index, key in enumerate(model.state_dict())}
    for name in set(names.values()):
        torch.save({key: x for key, x in model.state_dict().items() if names[key] == name}, tmp_path / name)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": names}))
    assert_close(jaxlm.load(tmp_path)[0](IDS), expected(model))
    (tmp_path / name).unlink()
    with pytest.raises(UserError, match=name):
        jaxlm.load(tmp_path)


def test_the_architecture_is_found_or_asked_for(tmp_path, capsys):
    model = helpers.torch_llama()
    file = tmp_path / "model.pt"
    torch.save(model.state_dict(), file)
    assert main(["import", str(file), str(tmp_path / "run")]) == 2
    assert "--set num_attention_heads=N rope_theta=N rms_norm_eps=N" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"--set rope_theta=N$"):
        jaxlm.load(file, num_attention_heads=6, rms_norm_eps=1e-2)
    given = {"num_attention_heads": 6, "rope_theta": 500, "rms_norm_eps": 1e-2}
    assert_close(jaxlm.load(file, **given)[0](IDS), expected(model))
    with pytest.raises(UserError, match="rope_original_max_position_embeddings"):
        jaxlm.load(file, **given, rope_type="yarn", rope_factor=4, max_position_embeddings=256)

    (tmp_path / "config.yaml").write_text("model:\n  n_head: 6\n  rope_theta: 5e2\n  norm_eps: 1e-2\n")
    assert_close(jaxlm.load(file)[0](IDS), expected(model))
    (tmp_path / "config.yaml").write_text("hidden_size: 576\nnum_attention_heads: 3\n")
    with pytest.raises(UserError, match="num_attention_heads=N"):
        jaxlm.load(file)

    tables = {"model.rotary_emb.inv_freq": model.model.rotary_emb.inv_freq.half()}
    args = argparse.Namespace(model=argparse.Namespace(rms_norm_eps=1e-2, hidden_act="gelu"))
    torch.save({"state_dict": model.state_dict() | tables, "hyper_parameters": {"config": args}}, file)
    assert_close(jaxlm.load(file)[0](IDS), expected(model))
    assert "gelu" in capsys.readouterr().err
    torch.save({"model": model.state_dict(), "config": model.config}, file)
    assert_close(jaxlm.load(file)[0](IDS), expected(model))
    torch.save({"model": model.state_dict(), "config": model.config.to_dict() | {"hidden_act": "gelu"}}, file)
    with pytest.raises(UserError, match=r"hidden_act.*gelu"):
        jaxlm.load(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda x: {key.replace("self_attn", "attn"): y for key, y in x.items()},
            r"(?s)0\.attn\.k_proj.*gpt_rope",
        ),
        (lambda x: x | {"model.layers.0.q_norm.weight": torch.ones(8)}, r"(?s)0\.q_norm.*gpt_rope"),
        (lambda x: {key: y for key, y in x.items() if "1.mlp.up" not in key}, r"Missing: model\.layers\.1\.mlp\.up"),
        (lambda x: x | {"model.norm.weight": torch.ones(48, dtype=torch.int8)}, "model.norm.weight.*int8"),
        (lambda x: {"epoch": 3, "loss": 0.5}, "state_dict.*epoch, loss"),
        (lambda x: torch.nn.Linear(2, 2), r"torch\.nn.*Linear.*state_dict\(\)"),
    ],
)
def test_a_file_without_a_known_model_is_refused_with_its_keys(change, message, tmp_path):
    torch.save(change(helpers.torch_llama().state_dict()), tmp_path / "model.pt")
    with pytest.raises(UserError, match=message):
        jaxlm.load(tmp_path / "model.pt", num_attention_heads=6, rope_theta=500, rms_norm_eps=1e-2)
