import contextlib
import json
import shutil
from typing import NamedTuple

import numpy as np
import peft
import pytest
import torch
import transformers

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.config import updated
from jaxlm.convert.references import open_model
from jaxlm.launch.adapters import initial_adapter
from jaxlm.runs.folder import RunFolder
from jaxlm.tokenizer.loading import load_tokenizer, train_bpe
from tests import helpers
from tests.helpers import assert_close, logged

IDS = helpers.random_ids(2, 12)
REVIEWS = [("the quick fox .", 1), ("a lazy dog", 0), ("stone", 0), ("the brown fox jumps over a river", 1)]


class Berts(NamedTuple):
    folders: list[str]
    models: list[torch.nn.Module]


@pytest.fixture(scope="module")
def berts(tmp_path_factory):
    """Two BERTs with one tokenizer, of one and of two layers."""
    berts = Berts([], [])
    for seed in range(2):
        folder = tmp_path_factory.mktemp("bert")
        berts.folders.append(str(folder))
        berts.models.append(helpers.bert_folder(folder, seed, num_hidden_layers=seed + 1))
    return berts


@pytest.fixture
def reviews(config, berts, tmp_path):
    (tmp_path / "reviews.tsv").write_text("".join(f"{text}\t{label}\n" for text, label in REVIEWS))
    data = {"train": [str(tmp_path / "reviews.tsv")], "task": "classification", "labels": ["0=bad", "1=good"]}
    adapter = {"kind": "prompt", "length": 5, "init_text": "the dog sleeps"}
    return updated(config, {"init_from": berts.folders, "data": data, "adapter": adapter, "train.batch_size": 4})


def at_the_mask(model, prompt, tokenizer):
    """The logits of a [MASK] (id 4) after each review, with the soft prompt in front."""
    rows = [[*tokenizer.encode(text), 4] for text, _ in REVIEWS]
    inputs = (torch.cat([prompt, model.get_input_embeddings()(torch.tensor(row))]) for row in rows)
    return torch.stack([model(inputs_embeds=x[None]).logits[0, -1] for x in inputs])


@pytest.mark.slow
def test_a_prompts_gradient_over_two_berts_matches_pytorch(reviews, berts, tmp_path, capsys):
    settings = {"optimizer": {"clip_norm": 0, "beta1": 0, "weight_decay": 0}, "train.stop_at": 1}
    run = RunFolder(jaxlm.train(reviews, settings | {"parallel": {"device_count": 2, "fsdp": 2}}))
    tokenizer = run.tokenizer()
    targets = torch.tensor([6 - label for _, label in REVIEWS])  # "good" has the id 5, and "bad" 6
    first_ids = (tokenizer.encode("the dog sleeps")[1:-1] * 2)[:5]
    prompt = berts.models[0].get_input_embeddings().weight[first_ids].detach().requires_grad_()
    logits = [at_the_mask(model, prompt, tokenizer) for model in berts.models]
    losses = torch.stack([torch.nn.functional.cross_entropy(x, targets) for x in logits])
    losses.mean().backward()

    stored = helpers.saved(run, 1, "optimizer")
    assert list(stored["mu"]) == list(helpers.saved(run, 1, "params")) == ["prompt.weight"]
    assert_close(stored["mu"]["prompt.weight"], prompt.grad.numpy())  # with beta1 0, the first moment is the gradient
    (first, _) = helpers.read_jsonl(run.metrics)
    assert [first[f"train/loss{x}"] for x in ("_1", "_2", "")] == pytest.approx(
        [*losses.tolist(), losses.mean().item()], rel=1e-5
    )
    assert first["train/accuracy_2"] == (logits[1][:, 5:7].argmax(1) + 5 == targets).float().mean()
    trained = torch.tensor(open_model(run.path).prompt)
    assert first["train/prompt_distance"] == pytest.approx((trained - prompt).norm().item(), rel=1e-4)

    helpers.bert_folder(tmp_path / "third", seed=7)
    out = jaxlm.export(run.path, tmp_path / "prompt", format="torch")
    assert torch.equal(torch.load(out / "soft_prompt.pt")["weight"], trained)
    assert torch.equal(torch.load(out / "init_soft_prompt.pt"), prompt)
    third = at_the_mask(transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "third"), trained, tokenizer)
    for adapter in (
        [str(run.path)],
        [str(out / "soft_prompt.pt"), "--task=classification", "--labels", "0=bad", "1=good"],
    ):
        capsys.readouterr()
        command = ["evaluate", str(tmp_path / "third"), "--data", *reviews.data.train, "--json", "--adapter", *adapter]
        assert main(command) == 0
        found = json.loads(capsys.readouterr().out)["data"]["reviews"]
        assert found["loss"] == pytest.approx(torch.nn.functional.cross_entropy(third, targets).item(), rel=1e-5)
        assert found["accuracy"] == (third[:, 5:7].argmax(1) + 5 == targets).float().mean()

    wrapped = peft.PeftModel.from_pretrained(berts.models[0], jaxlm.export(run.path, tmp_path / "peft", format="peft"))
    assert_close(jaxlm.load(run.path)[0](IDS % 40), helpers.torch_logits(wrapped, IDS % 40)[:, 5:])


def test_the_ways_to_start_a_prompt(reviews, berts, tmp_path):
    bases = [open_model(ref) for ref in berts.folders]
    tokenizer = load_tokenizer(berts.folders[0])
    ids = (tokenizer.encode("the dog sleeps")[1:-1] * 2)[:5]
    one, two = (model.get_input_embeddings().weight[ids].detach().numpy() for model in berts.models)

    def start(seed=0, **adapter):
        config = updated(reviews, {"adapter": adapter, "model": bases[0].config, "train.seed": seed})
        return initial_adapter(config, {}, bases, tokenizer)["prompt.weight"]

    assert_close(start(length=2), one[:2], 0)
    assert_close(start(init_embeddings="mean"), (one + two) / 2, 0)
    assert_close(start(init_embeddings="chunks"), np.concatenate([one[:3], two[3:]]), 0)
    assert_close(start(init_models=berts.folders[::-1]), two, 0)
    assert np.array_equal(start(init_text=None), start(init_text=None))
    assert not np.array_equal(start(init_text=None), start(seed=1, init_text=None))
    assert start(init_text=None).std() == pytest.approx(0.2, rel=0.2)
    torch.save({"weight": torch.tensor(two)}, tmp_path / "saved.pt")
    assert_close(start(init_prompt=str(tmp_path / "saved.pt")), two, 0)
    with pytest.raises(UserError, match=r"adapter\.length"):
        start(init_prompt=str(tmp_path / "saved.pt"), length=6)


@pytest.mark.slow
def test_the_same_command_resumes_over_models_of_different_contexts(reviews, berts, tmp_path):
    helpers.bert_folder(tmp_path / "short", max_position_embeddings=20, num_hidden_layers=1)
    settings = {"init_from": [berts.folders[0], str(tmp_path / "short")], "train.steps": 2}
    jaxlm.train(reviews, settings | {"train.stop_at": 1})
    assert RunFolder(jaxlm.train(reviews, settings)).config().data.seq_len == 15


@pytest.mark.slow
def test_peft_is_told_only_of_a_base_that_transformers_can_load(config, trained_run, hf_folder, tmp_path):
    settings = {"init_from": str(trained_run), "from_step": 6, "adapter.kind": "lora", "train.steps": 1}
    with pytest.raises(UserError, match="base"):
        jaxlm.train(config, settings | {"run_dir": str(trained_run)}, fresh=True)
    with pytest.raises(UserError, match="base"):
        jaxlm.load(jaxlm.export(jaxlm.train(config, settings), tmp_path / "lora", format="peft"))
    torch.save(torch.ones(3, 48), tmp_path / "prompt.pt")
    out = jaxlm.export(hf_folder, tmp_path / "prompt", format="peft", adapter=tmp_path / "prompt.pt")
    assert_close(
        jaxlm.load(out)[0](IDS), helpers.torch_logits(peft.AutoPeftModelForCausalLM.from_pretrained(out), IDS)[:, 3:]
    )


@pytest.mark.slow
def test_peft_is_not_told_of_a_base_that_differs_from_the_frozen_one(config, one_layer_llama, tmp_path):
    source = shutil.copytree(one_layer_llama, tmp_path / "source")
    with contextlib.chdir(tmp_path):
        run = jaxlm.train(config, {"init_from": "source", "adapter.kind": "lora", "train.steps": 1})

    def named(name, **overrides):
        out = jaxlm.export(run, tmp_path / name, format="peft", **overrides)
        return json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"]

    assert named("same") == str(source)
    with pytest.raises(UserError, match="rope_theta"):
        named("other-config", rope_theta=5)
    helpers.randomised(helpers.torch_llama(num_hidden_layers=1), std=0.1).save_pretrained(source)
    assert named("other-weights") is None
    shutil.rmtree(source)
    with pytest.raises(UserError, match="--adapter"):
        jaxlm.load(tmp_path / "same")
    (run / "base" / "models.json").write_text("{}")
    with pytest.raises(UserError, match=r"models\.json|damaged"):
        jaxlm.load(run)


def test_an_adapter_brings_its_chat_template_and_never_drops_a_prompt(hf_folder, tokenizer, tmp_path):
    torch.save(torch.ones(3, 48), tmp_path / "prompt.pt")
    prompt = jaxlm.export(hf_folder, tmp_path / "prompt", format="peft", adapter=tmp_path / "prompt.pt")
    with pytest.raises(UserError, match="adapter"):
        jaxlm.load(prompt, adapter=prompt)

    base = helpers.torch_llama(vocab_size=322)
    base.save_pretrained(tmp_path / "base")
    tokenizer.save(tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    turn_end = helpers.chat_tokenizer(tokenizer, tmp_path / "lora").convert_tokens_to_ids("<|im_end|>")
    out = jaxlm.export(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora")
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == helpers.CHATML
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [0, turn_end]

    train_bpe(helpers.sentences(20, seed=9), 300).save(tmp_path / "base")
    with pytest.raises(UserError, match="tokenizer"):
        jaxlm.load(tmp_path / "base", adapter=tmp_path / "lora")


def test_what_cannot_be_adapted_is_refused(reviews, berts, hf_folder, tmp_path):
    other = shutil.copytree(berts.folders[1], tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("river", "brook"))
    for changes, message in [
        ({"init_from": [berts.folders[0], str(hf_folder)]}, "24.*48"),
        ({"init_from": [berts.folders[0], str(other)]}, "tokenizer"),
        ({"adapter.kind": "lora"}, "soft prompt"),
        ({"init_from": []}, "init.from"),
        ({"data.task": "text"}, "BERT"),
        ({"data.seq_len": 44}, "43"),
        ({"init_from": berts.folders[0], "adapter": {"kind": "lora", "targets": ["query"]}}, "query.*down_proj"),
    ]:
        with pytest.raises(UserError, match=message):
            jaxlm.train(reviews, changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "adapter",
    [{"kind": "prompt", "length": 4}, {"kind": "lora", "rank": 3, "alpha": 5, "targets": ["q_proj", "down_proj"]}],
)
def test_peft_loads_the_adapter_and_the_run_outlives_its_base(config, hf_folder, adapter, tmp_path):
    source = shutil.copytree(hf_folder, tmp_path / "source")
    mirror = f"file://{tmp_path}/mirror"
    config = updated(
        config, {"init_from": str(source), "adapter": adapter, "sample.every": 12, "sample.temperature": 0}
    )
    straight = jaxlm.train(config, {"run_dir": str(tmp_path / "straight")})
    jaxlm.train(config, {"train.stop_at": 5, "checkpoint.mirror": mirror})
    shutil.rmtree(source)
    run = jaxlm.train(None, {"run_dir": str(tmp_path / "elsewhere"), "checkpoint.mirror": mirror})
    assert logged(run, "train/loss") == logged(straight, "train/loss")
    assert logged(run, "val/holdout/loss")[12] < logged(run, "val/holdout/loss")[5]
    params, buffers, optimizer = (helpers.saved(RunFolder(run), 12, x) for x in ("params", "buffers", "optimizer"))
    assert all("lora_" in name or "prompt." in name for name in [*params, *buffers, *optimizer["mu"]])

    ours, tokenizer = jaxlm.load(mirror)
    out = jaxlm.export(run, tmp_path / "peft", format="peft")
    theirs = peft.PeftModel.from_pretrained(helpers.load_in_transformers(hf_folder), out)
    expected = helpers.torch_logits(theirs, IDS)[:, -12:]
    assert np.abs(expected - helpers.torch_logits(helpers.torch_llama(), IDS)).max() > 0.1
    assert_close(ours(IDS), expected)
    theirs.save_pretrained(tmp_path / "theirs")
    assert_close(jaxlm.load(hf_folder, adapter=tmp_path / "theirs")[0](IDS), expected)

    ids = tokenizer.encode("the")
    for _ in range(8):
        ids.append(int(helpers.torch_logits(theirs, [ids])[0, -1].argmax()))
    assert "the" + helpers.read_jsonl(run / "samples.jsonl")[-1]["text"] == tokenizer.decode(ids).partition("<|end")[0]
    if adapter["kind"] == "lora":
        merged = helpers.load_in_transformers(jaxlm.export(run, tmp_path / "merged"))
        assert_close(helpers.torch_logits(merged, IDS), expected)
    else:
        with pytest.raises(UserError, match="merge"):
            jaxlm.export(run, tmp_path / "merged")


@pytest.mark.slow
def test_lora_on_deepseek_leaves_the_routers_alone_and_decodes_as_it_is_merged(config, tokenizer, tmp_path):
    helpers.torch_deepseek(num_hidden_layers=1, first_k_dense_replace=0).save_pretrained(tmp_path / "base")
    tokenizer.save(tmp_path / "base")
    settings = {"init_from": str(tmp_path / "base"), "adapter.kind": "lora", "sample.every": 4, "sample.temperature": 0}
    run = jaxlm.train(config, settings | {"train.steps": 4, "optimizer.lr": 0.1})
    before = helpers.stored_weights(tmp_path / "base")
    after = helpers.stored_weights(run)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {name for name in before if "proj" in name and ".experts." not in name}
    sample = helpers.read_jsonl(run / "samples.jsonl")[0]["text"]
    assert sample == jaxlm.generate(*jaxlm.load(run), "the", temperature=0, max_new_tokens=8)


@pytest.mark.slow
@pytest.mark.hub
def test_a_hub_base_is_pinned_and_not_copied(config, smollm2, monkeypatch):
    # Compiling and training would take a minute, and the base is recorded before either.
    monkeypatch.setattr("jaxlm.training.trainer.Trainer.start_compiling", lambda *arguments: None)
    monkeypatch.setattr("jaxlm.training.trainer.Trainer.train", lambda *arguments: None)
    run = jaxlm.train(config, {"init_from": smollm2, "adapter.kind": "lora"})
    (base,) = json.loads((run / "base" / "models.json").read_text())["models"]
    assert base["hub"] == f"{smollm2}@{jaxlm.hub.folder_of(smollm2, ['config.json']).name}"
    assert sum(map(len, helpers.snapshot(run / "base").values())) < 10_000
