import json
import re
import shutil
from pathlib import Path

import gguf
import huggingface_hub
import markdown_it
import pytest
import safetensors.numpy
import torch
import transformers

import bridge
import jaxlm
from jaxlm.cli import main
from jaxlm.config import updated
from jaxlm.convert.cards import describe_training
from jaxlm.runs.folder import RunFolder
from tests import helpers


def tensors_in(folder):
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= safetensors.numpy.load_file(file)
    return tensors


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_import_then_export_returns_every_bit(dtype, tmp_path):
    helpers.torch_llama().to(dtype).save_pretrained(tmp_path / "in", max_shard_size="40KB")
    assert len(list((tmp_path / "in").glob("*.safetensors"))) > 1
    assert main(["import", str(tmp_path / "in"), str(tmp_path / "run")]) == 0
    (tmp_path / "run").rename(tmp_path / "moved")
    out = jaxlm.export(tmp_path / "moved", tmp_path / "out")
    helpers.assert_same_bits(tensors_in(out), tensors_in(tmp_path / "in"))
    assert helpers.load_in_transformers(out).dtype == dtype


def test_a_model_trained_here_works_in_transformers(trained_run, tmp_path):
    out = jaxlm.export(trained_run, tmp_path / "out")
    model, tokenizer = jaxlm.load(trained_run)
    text = "the quick fox\n\n12 naïve 日本語"
    ids = [transformers.AutoTokenizer.from_pretrained(out)(text).input_ids]
    theirs = helpers.load_in_transformers(out)
    assert ids == [tokenizer.encode(text)]
    helpers.assert_close(model(ids), helpers.torch_logits(theirs, ids))
    assert theirs.generation_config.eos_token_id == tokenizer.eos_id
    assert "12 steps" in (out / "README.md").read_text()
    piped = transformers.pipeline("text-generation", model=str(out))("the", do_sample=False, max_new_tokens=5)
    ours = jaxlm.generate(model, tokenizer, "the", temperature=0, max_new_tokens=5)
    assert piped[0]["generated_text"] == "the" + ours


def test_an_untied_model_keeps_its_chat_template_and_generation_settings_through_training(hf_folder, config, tmp_path):
    source = shutil.copytree(hf_folder, tmp_path / "in")
    (source / "chat_template.jinja").write_text("{% for m in messages %}«{{ m.content }}»{% endfor %}")
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 7], "repetition_penalty": 1.2}))
    run = jaxlm.train(config, {"init_from": str(source), "train.steps": 1})
    out = jaxlm.export(run, tmp_path / "out")
    ids = helpers.random_ids(1, 9)
    helpers.assert_close(jaxlm.load(run)[0](ids), helpers.torch_logits(helpers.load_in_transformers(out), ids))
    chat = [{"role": "user", "content": "hi"}]
    assert transformers.AutoTokenizer.from_pretrained(out).apply_chat_template(chat, tokenize=False) == "«hi»"
    generation = transformers.GenerationConfig.from_pretrained(out)
    assert (generation.eos_token_id, generation.repetition_penalty) == ([0, 7], 1.2)


def test_a_narrower_dtype_rounds_as_torch_does(hf_folder, tmp_path):
    narrow = helpers.load_in_transformers(jaxlm.export(hf_folder, tmp_path, dtype="bfloat16")).state_dict()
    assert all(torch.equal(narrow[key], wide.bfloat16()) for key, wide in helpers.torch_llama().state_dict().items())


def test_a_failed_export_leaves_nothing(tmp_path):
    model = helpers.torch_llama()
    model.lm_head.weight.data[0, 0] = 1e6
    model.save_pretrained(tmp_path / "in")
    with pytest.raises(jaxlm.UserError, match=r"lm_head\.weight.*float16"):
        jaxlm.export(tmp_path / "in", tmp_path / "out", dtype="float16")
    assert [entry.name for entry in tmp_path.iterdir()] == ["in"]


def test_an_earlier_step_can_be_chosen(trained_run, tmp_path):
    out = jaxlm.export(trained_run, tmp_path / "out", step=6)
    helpers.assert_same_bits(helpers.stored_weights(out), helpers.saved(RunFolder(trained_run), 6, "params"))
    with pytest.raises(jaxlm.UserError, match=r"5.*6, 12"):
        jaxlm.load(trained_run, step=5)


@pytest.mark.parametrize("format", ["hf", "torch", "lightning"])
def test_verify_prints_the_largest_difference(trained_run, tmp_path, capsys, format):
    assert main(["export", str(trained_run), str(tmp_path / "out"), "--format", format, "--verify"]) == 0
    assert float(re.search(r"(\d\.\d+e[+-]\d+)", capsys.readouterr().out)[1]) < 1e-4


def test_verify_fails_on_an_export_that_is_another_model(hf_folder, tmp_path, monkeypatch, capsys):
    real = bridge.config_to_hf
    monkeypatch.setattr(bridge, "config_to_hf", lambda config, dtype: real(config | {"rope_theta": 1e4}, dtype))
    assert main(["export", str(hf_folder), str(tmp_path / "out"), "--verify"]) == 2
    assert "logits" in capsys.readouterr().err


@pytest.mark.parametrize("q_lora_rank", [None, 20])
def test_a_deepseek_export_is_the_same_model_as_vllm_reads_it(tmp_path, q_lora_rank, said):
    source = helpers.torch_deepseek(
        tie_word_embeddings=True, rope_interleave=False, q_lora_rank=q_lora_rank, attention_bias=True
    )
    source.save_pretrained(tmp_path / "in")
    out = jaxlm.export(tmp_path / "in", tmp_path / "out")
    ids = helpers.random_ids(2, 9)
    source.set_experts_implementation("eager")
    for assumed in ({}, {"tie_word_embeddings": False, "rope_interleave": True}):
        read = helpers.load_in_transformers(out, experts_implementation="eager", **assumed)
        helpers.assert_close(helpers.torch_logits(read, ids), helpers.torch_logits(source, ids))
    assert re.search("WARNING.*attention_bias", said())


@pytest.mark.parametrize("name", ["model.safetensors", "tuned.safetensors", "last.pt"])
def test_a_config_of_another_architecture_decides_for_a_file_with_llamas_keys(hf_folder, tmp_path, name):
    stored = json.loads((hf_folder / "config.json").read_text()) | {"model_type": "smollm3_like"}
    if name.endswith(".pt"):
        torch.save({"model": helpers.torch_llama().state_dict(), "config": stored}, tmp_path / name)
    else:
        shutil.copy(hf_folder / "model.safetensors", tmp_path / name)
        (tmp_path / "config.json").write_text(json.dumps(stored))
    with pytest.raises(jaxlm.UserError, match="smollm3_like"):
        jaxlm.load(tmp_path / name)
    ids = helpers.random_ids(1, 9)
    found = jaxlm.load(tmp_path / name, model_type="llama")[0](ids)
    helpers.assert_close(found, helpers.torch_logits(helpers.torch_llama(), ids))


@pytest.mark.slow
def test_a_card_says_what_the_model_came_from_and_was_trained_on(config, hf_folder, tmp_path, monkeypatch):
    snapshot = shutil.copytree(hf_folder, tmp_path / "0123abc")
    for module in ("references", "hf", "from_run"):
        monkeypatch.setattr(
            f"jaxlm.convert.{module}.folder_of", lambda ref, _: snapshot if "org/" in ref else Path(ref)
        )
    later = helpers.write_jsonl(tmp_path / "my `best` <b>.jsonl", helpers.sentences(50, seed=1))
    run = jaxlm.train(config, {"init_from": "org/base", "adapter.kind": "lora", "train.steps": 1})
    branch = jaxlm.train(None, {"branch_from": run, "run_dir": tmp_path / "b", "data.train": later, "train.steps": 2})

    card = huggingface_hub.ModelCard.load(jaxlm.export(run, tmp_path / "out") / "README.md")
    assert card.data.base_model == ["org/base"]
    assert re.search(r"`org/base`.*LoRA.* 8.*`corpus\.jsonl`", card.text)
    adapter_card = huggingface_hub.ModelCard.load(jaxlm.export(run, tmp_path / "lora", format="peft") / "README.md")
    assert adapter_card.data.base_model == "org/base"
    text = (jaxlm.export(branch, tmp_path / "branched") / "README.md").read_text()
    assert re.search(r"step 1 .*`run`.*`` my `best` <b>\.jsonl ``", text)
    assert "corpus.jsonl" not in text
    assert str(tmp_path) not in card.text + text


def test_an_export_follows_its_suffix(trained_run, tmp_path):
    assert main(["export", str(trained_run), str(tmp_path / "a.GGUF"), "--dtype", "float16"]) == 0
    assert gguf.GGUFReader(tmp_path / "a.GGUF").fields["general.architecture"].contents() == "llama"
    assert "model_state_dict" in torch.load(jaxlm.export(trained_run, tmp_path / "a.pt"))
    assert "pytorch-lightning_version" in torch.load(jaxlm.export(trained_run, tmp_path / "a.ckpt"))
    assert "model_state_dict" in torch.load(jaxlm.export(trained_run, tmp_path / "b.ckpt", format="torch"))
    for folder in ("smol-1.7b", "b.gguf/"):
        assert (jaxlm.export(trained_run, f"{tmp_path}/{folder}") / "config.json").is_file()


def test_a_soft_prompt_is_not_written_to_a_folder_that_is_named_like_a_file(hf_folder, tmp_path):
    torch.save(torch.ones(3, 48), tmp_path / "prompt.pt")
    with pytest.raises(jaxlm.UserError, match=r"out\.pt"):
        jaxlm.export(hf_folder, tmp_path / "out.pt", adapter=tmp_path / "prompt.pt")


@pytest.mark.parametrize("name", ["smol-1.7b_chat", "*my* `best` <b> _x_ &amp; #"])
def test_a_card_is_titled_by_its_folder(hf_folder, tmp_path, name):
    card = huggingface_hub.ModelCard.load(jaxlm.export(hf_folder, tmp_path / name) / "README.md")
    _, title, *_ = markdown_it.MarkdownIt().parse(card.text)
    assert [token.content for token in title.children] == [name]


def test_a_card_describes_any_objective_and_task_without_local_paths(trained_run, monkeypatch):
    run = RunFolder(trained_run)
    objective = {"kind": "distill", "teacher": "/home/me/models/big", "temperature": 2.5}
    config = updated(run.config(), {"objective": objective, "data.task": "tokenized"})
    monkeypatch.setattr(RunFolder, "config", lambda *_: config)
    text = " ".join(describe_training(run, 12).sentences)
    assert re.search(r"distill.*teacher `big`.*temperature 2\.5.*tokenized", text)
    assert "/home" not in text
    assert "beta" not in text


def test_a_model_with_code_of_its_own_is_refused_and_the_code_is_not_run(hf_folder, tmp_path):
    folder = shutil.copytree(hf_folder, tmp_path / "in")
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    stored = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "mine.Mine"}}
    (folder / "config.json").write_text(json.dumps(stored))
    with pytest.raises(jaxlm.UserError, match=r"mine\.Mine.*--set model_type=llama"):
        jaxlm.load(folder)
    ids = helpers.random_ids(1, 9)
    helpers.assert_close(
        jaxlm.load(folder, model_type="llama")[0](ids), helpers.torch_logits(helpers.torch_llama(), ids)
    )
    assert not (tmp_path / "ran").exists()
