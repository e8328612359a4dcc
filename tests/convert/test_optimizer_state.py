"""A run moves from PyTorch to jaxlm and back."""

import functools
import logging

import lightning
import numpy as np
import pytest
import torch
import transformers
from torch.optim import lr_scheduler

import jaxlm
from jaxlm.cli import main
from jaxlm.convert.references import open_model
from jaxlm.optimizers.schedule import schedule_of
from jaxlm.runs.folder import RunFolder
from tests import helpers, torch_models
from tests.torch_models import FAMILIES, import_run

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def one_group(model):
    return model.parameters()


def by_axes(model):
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    return [{"params": vectors, "weight_decay": 0}, {"params": matrices}]


def by_name(model):
    decayed = []
    others = []
    for name, parameter in model.named_parameters():
        group = others if "emb" in name or "0." in name else decayed
        group.append((name, parameter))
    return [{"params": decayed}, {"params": others, "weight_decay": 0}]


ONE_CYCLE = {"pct_start": 0.45, "cycle_momentum": False, "div_factor": 5}


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 1e-3, 30, **ONE_CYCLE)


def warm_cosine(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 1 / 14, total_iters=13),
        lr_scheduler.CosineAnnealingLR(optimizer, 16, 1e-4),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [14])


def build_parts(family, groups=one_group, schedule=lambda optimizer: None):
    """Returns a model, its optimizer and its scheduler."""
    model = torch_models.build(family, std=0.02)
    optimizer = torch.optim.AdamW(groups(model), 1e-3, (0.8, 0.9), 1e-7, weight_decay=2.0)
    return model, optimizer, schedule(optimizer)


def save(parts, file):
    names = ("model_state_dict", "optimizer_state_dict", "scheduler_state_dict")
    torch.save({name: part.state_dict() for name, part in zip(names, parts, strict=True) if part}, file)
    return file


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "groups", "schedule"),
    [
        ("llama", by_axes, one_cycle),
        ("gpt_rope", by_name, lambda optimizer: None),
        ("latent_moe", one_group, warm_cosine),
        ("deepseek_v3", by_axes, lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30)),
    ],
)
def test_ten_steps_on_each_side_and_ten_more_match_thirty(
    family, groups, schedule, batches, continue_in_jaxlm, tmp_path
):
    straight = build_parts(family, groups, schedule)
    expected = torch_models.train(*straight, batches)

    parts = build_parts(family, groups, schedule)
    losses = torch_models.train(*parts, batches[:10])
    assert import_run(save(parts, tmp_path / "in.pt"), family) == 0
    losses += continue_in_jaxlm({} if parts[2] else {"train.steps": 30})
    stored = torch.load(jaxlm.export(tmp_path / "run", tmp_path / "out.pt", format="torch"))
    parts = build_parts(family, groups, schedule)
    for part, name in zip(parts, ("model", "optimizer", "scheduler"), strict=True):
        if part:
            part.load_state_dict(stored[f"{name}_state_dict"])
    losses += torch_models.train(*parts, batches[20:])
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert not parts[2] or stored["scheduler_state_dict"].keys() == parts[2].state_dict().keys()
    assert parts[1].param_groups[0]["lr"] == pytest.approx(straight[1].param_groups[0]["lr"], abs=1e-12)


class Module(lightning.LightningModule):
    def __init__(self, batches):
        super().__init__()
        self.model, self.optimizer, self.scheduler = build_parts("llama", one_group, one_cycle)
        self.batches = batches
        self.losses = []

    def training_step(self, _):
        loss = torch_models.loss(self.model, self.batches[self.global_step])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return [self.optimizer], [{"scheduler": self.scheduler, "interval": "step"}]

    def fit(self, steps, **options):
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        quiet = {
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        lightning.Trainer(max_steps=steps, accelerator="cpu", **quiet).fit(self.train(), range(100), **options)
        return self


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_from_the_exported_checkpoint(batches, continue_in_jaxlm, tmp_path, capsys):
    first = Module(batches).fit(10)
    first.trainer.save_checkpoint(tmp_path / "in.ckpt")
    assert import_run(tmp_path / "in.ckpt", "llama") == 0
    said = capsys.readouterr().err
    assert f"{first.scheduler.get_last_lr()[0]:.6g}" in said
    assert "beginning" in said
    middle = continue_in_jaxlm()
    last = Module(batches).fit(30, ckpt_path=jaxlm.export(tmp_path / "run", tmp_path / "out.ckpt", format="lightning"))
    np.testing.assert_allclose(first.losses + middle + last.losses, Module(batches).fit(30).losses, rtol=1e-4)


def test_a_run_begun_here_goes_on_in_transformers_model(config, trained_run, tmp_path):
    theirs = helpers.load_in_transformers(jaxlm.export(trained_run, tmp_path / "hf"))
    stored = torch.load(jaxlm.export(trained_run, tmp_path, format="torch", step=6))
    optimizer = torch.optim.AdamW(by_axes(theirs)[::-1])
    theirs.load_state_dict(stored["model_state_dict"])
    optimizer.load_state_dict(stored["optimizer_state_dict"])
    with helpers.open_corpus(RunFolder(trained_run).tokenizer(), train=list(config.data.train), seq_len=32) as corpus:
        torch_models.loss(theirs, corpus.batch(48, 56)).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        after = torch_models.loss(theirs, corpus.batch(56, 64)).item()
    assert after == pytest.approx(helpers.logged(trained_run, "train/loss")[8], rel=1e-5)


def test_what_the_file_lacks_is_asked_for(batches, continue_in_jaxlm, tmp_path, capsys):
    parts = build_parts(
        "llama", schedule=lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    )
    torch_models.train(*parts, batches[:3])
    assert import_run(save(parts, tmp_path / "in.pt"), "llama") == 0
    said = capsys.readouterr().err
    assert all(part in said for part in ("--schedule.kind", "--optimizer.lr 0.001", "0.00025", "--train.steps N"))
    with pytest.raises(jaxlm.UserError, match=r"--schedule\.kind"):
        continue_in_jaxlm({"train.steps": 30})
    with pytest.raises(jaxlm.UserError, match=r"step 3.*--train\.steps"):
        continue_in_jaxlm({"schedule.kind": "constant"})


@pytest.mark.parametrize(
    "options",
    [
        {},
        slow({"lr_scheduler_type": "cosine", "warmup_steps": 0.15}),
        slow({"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 2e-4}, "warmup_steps": 2}),
        slow({"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 2}),
        slow({"lr_scheduler_type": "inverse_sqrt", "warmup_steps": 2}),
    ],
    ids=str,
)
def test_a_checkpoint_of_the_trainer_goes_on_at_the_trainers_rates(tmp_path, options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=10, save_steps=4, learning_rate=1e-3, **quiet | options
    )
    rows = [{"input_ids": row, "labels": row} for row in helpers.random_ids(80, 4).tolist()]
    trainer = transformers.Trainer(helpers.torch_llama(), arguments, train_dataset=rows)
    trainer.train()
    assert main(["import", str(tmp_path / "checkpoint-4"), str(tmp_path / "run")]) == 0
    run = RunFolder(tmp_path / "run")
    assert run.layout().lacks_schedule == (options.get("lr_scheduler_type") == "inverse_sqrt")
    if not run.layout().lacks_schedule:
        rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
        assert [schedule_of(run.config(), 0)(step) for step in range(4, 10)] == pytest.approx(rates[4:])


def test_optimizer_state_in_shards_is_not_dropped_unasked(tmp_path, capsys):
    helpers.torch_llama().save_pretrained(tmp_path / "checkpoint-2")
    (tmp_path / "checkpoint-2/global_step2").mkdir()
    assert import_run(tmp_path / "checkpoint-2", "llama") == 2
    assert "global_step2" in capsys.readouterr().err
    assert import_run(tmp_path / "checkpoint-2", "llama", "--weights-only") == 0


@pytest.mark.slow
def test_a_schedule_that_was_lengthened_here_goes_on_in_pytorch(batches, continue_in_jaxlm, tmp_path):
    parts = build_parts("llama", schedule=one_cycle)
    torch_models.train(*parts, batches[:10])
    assert import_run(save(parts, tmp_path / "in.pt"), "llama") == 0
    continue_in_jaxlm({"train.steps": 50})
    stored = torch.load(jaxlm.export(tmp_path / "run", tmp_path / "out.pt", format="torch"))
    longer = functools.partial(lr_scheduler.OneCycleLR, max_lr=1e-3, total_steps=50, **ONE_CYCLE)
    resumed = build_parts("llama", schedule=longer)
    straight = build_parts("llama", schedule=longer)
    resumed[1].load_state_dict(stored["optimizer_state_dict"])
    resumed[2].load_state_dict(stored["scheduler_state_dict"])
    for (_, optimizer, scheduler), steps in ((resumed, 25), (straight, 45)):
        for _ in range(steps):
            optimizer.step()
            scheduler.step()
    assert resumed[2].get_last_lr() == pytest.approx(straight[2].get_last_lr())


def test_a_run_that_only_starts_from_a_file_counts_its_own_steps(config, hf_folder, tmp_path):
    torch.save({"model": helpers.torch_llama().state_dict(), "step": 700}, tmp_path / "in.pt")
    start = {"init_from": str(tmp_path / "in.pt"), "model.num_attention_heads": 6, "data.tokenizer": str(hf_folder)}
    start |= {"model.rope_theta": 500, "model.rms_norm_eps": 1e-2}
    stored = torch.load(jaxlm.export(jaxlm.train(config, start | {"train.steps": 2}), tmp_path, format="torch"))
    assert (stored["step"], stored["scheduler_state_dict"]["last_epoch"], "model" in stored) == (2, 2, True)


@pytest.mark.parametrize(("name", "ref"), [("optimizer.pt", ""), ("optimizer.bin", "model.safetensors")])
def test_a_folder_of_the_trainer_or_of_accelerate_brings_its_optimizer(batches, tmp_path, name, ref):
    model, optimizer, _ = parts = build_parts("llama", by_axes)
    torch_models.train(*parts, batches[:2])
    model.save_pretrained(tmp_path / "checkpoint-2")
    torch.save(optimizer.state_dict(), tmp_path / "checkpoint-2" / name)
    source = tmp_path / "checkpoint-2" / ref
    assert import_run(source, "llama") == 0
    found = torch.load(jaxlm.export(source.parent / "run", tmp_path / "out.pt", format="torch"))["optimizer_state_dict"]
    torch.testing.assert_close(found["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


def halves(model, **second):
    named = list(model.named_parameters())
    return [{"params": named[::2]}, {"params": named[1::2], **second}]


def without_names(groups):
    return [{"params": [parameter for _, parameter in group["params"]]} for group in groups]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda model: torch.optim.AdamW(without_names(halves(model))), "several"),
        (lambda model: torch.optim.AdamW(list(model.parameters())[::-1]), "order"),
        (lambda model: torch.optim.AdamW(list(model.parameters())[1:]), "19.*20"),
        (lambda model: torch.optim.AdamW(halves(model, lr=0.5)), r"rates.*0\.001, 0\.5"),
        (lambda model: torch.optim.AdamW(halves(model, weight_decay=0.5)), r"decays.*0\.01, 0\.5"),
        (lambda model: torch.optim.AdamW(model.parameters(), amsgrad=True), "amsgrad"),
        (lambda model: torch.optim.Adam(model.parameters(), weight_decay=0.1), "gradient"),
        (lambda model: torch.optim.SGD(model.parameters(), momentum=0.9), "exp_avg"),
    ],
)
def test_an_optimizer_that_cannot_be_continued_is_refused(build, message, batches, tmp_path):
    model = torch_models.build("llama")
    parts = (model, build(model), None)
    torch_models.train(*parts, batches[:1])
    stored = open_model(save(parts, tmp_path / "in.pt"), overrides=FAMILIES["llama"][1])
    with pytest.raises(jaxlm.UserError, match=f"(?s){message}.*--weights-only"):
        stored.read_training_state()


def test_weights_only_imports_a_file_whose_optimizer_is_refused(batches, tmp_path):
    model = torch_models.build("llama")
    parts = (model, torch.optim.SGD(model.parameters(), momentum=0.9), None)
    torch_models.train(*parts, batches[:1])
    assert import_run(save(parts, tmp_path / "in.pt"), "llama") == 2
    assert import_run(tmp_path / "in.pt", "llama", "--weights-only") == 0
    assert RunFolder(tmp_path / "run").steps() == [0]
