"""A run with Muon moves from PyTorch to jaxlm and back."""

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import jaxlm
from jaxlm.runs.folder import RunFolder
from tests import helpers, torch_models


@pytest.fixture(autouse=True)
def orthogonalize_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor.float().clone())


class Script:
    """A PyTorch training script with AdamW, Muon and a scheduler for each."""

    def __init__(self, model, is_for_muon=lambda name: "proj" in name, **muon_options):
        self.model = model
        matrices = [parameter for name, parameter in model.named_parameters() if is_for_muon(name)]
        rest = [parameter for name, parameter in model.named_parameters() if not is_for_muon(name)]
        groups = [
            {"params": [parameter for parameter in rest if parameter.ndim > 1]},
            {"params": [parameter for parameter in rest if parameter.ndim == 1], "weight_decay": 0},
        ]
        self.optimizers = [
            torch.optim.AdamW(groups, 1e-3, weight_decay=2.0),
            torch.optim.Muon(matrices, 5e-3, **muon_options),
        ]
        self.schedulers = [lr_scheduler.CosineAnnealingLR(one, 30, one.defaults["lr"] / 10) for one in self.optimizers]

    def train(self, batches):
        losses = []
        for batch in batches:
            self.model.zero_grad()
            loss = torch_models.loss(self.model, batch)
            loss.backward()
            for part in (*self.optimizers, *self.schedulers):
                part.step()
            losses.append(loss.item())
        return losses


def apart(script):
    adamw, muon = script.optimizers
    adamw_lr, muon_lr = script.schedulers
    return {"model": script.model, "muon": muon, "muon_lr": muon_lr, "adamw": adamw, "adamw_lr": adamw_lr}


def in_lists(script):
    return {"model": script.model, "optimizers": script.optimizers[::-1], "lr_schedulers": script.schedulers[::-1]}


def save(parts, file):
    def state_of(part):
        return [x.state_dict() for x in part] if isinstance(part, list) else part.state_dict()

    torch.save({name: state_of(part) for name, part in parts.items()}, file)
    return file


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lay_out", "muon"), [(apart, {"weight_decay": 0.5}), (in_lists, {"adjust_lr_fn": "match_rms_adamw"})]
)
def test_ten_steps_on_each_side_and_ten_more_match_thirty(lay_out, muon, batches, continue_in_jaxlm, tmp_path):
    straight, first, last = (Script(torch_models.build("llama", std=0.02), momentum=0.8, **muon) for _ in range(3))
    losses = first.train(batches[:10])
    assert torch_models.import_run(save(lay_out(first), tmp_path / "in.pt"), "llama") == 0
    losses += continue_in_jaxlm()
    stored = torch.load(jaxlm.export(tmp_path / "run", tmp_path / "out.pt", format="torch"))
    for name, part in lay_out(last).items():
        if isinstance(part, list):
            for one, state in zip(part, stored[name], strict=True):
                one.load_state_dict(state)
        else:
            part.load_state_dict(stored[name])
    np.testing.assert_allclose(losses + last.train(batches[20:]), straight.train(batches), rtol=1e-4)


@pytest.mark.slow
def test_a_run_of_the_recipe_goes_on_in_pytorch(config, tmp_path):
    run = jaxlm.train(config, {"recipe": "fast", "checkpoint": {"every": 6, "keep": 9}})
    script = Script(helpers.load_in_transformers(jaxlm.export(run, tmp_path / "hf", step=6)))
    stored = torch.load(jaxlm.export(run, tmp_path, format="torch", step=6))
    for optimizer, state in zip(script.optimizers, stored["optimizer_state_dict"], strict=True):
        optimizer.load_state_dict(state)
    with helpers.open_corpus(RunFolder(run).tokenizer(), train=list(config.data.train), seq_len=32) as corpus:
        torch_models.loss(script.model, corpus.batch(48, 56)).backward()
        torch.nn.utils.clip_grad_norm_(script.model.parameters(), 1.0)
        for optimizer in script.optimizers:
            optimizer.step()
        after = torch_models.loss(script.model, corpus.batch(56, 64)).item()
    assert after == pytest.approx(helpers.logged(run, "train/loss")[8], rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nesterov": False}, "nesterov=False"),
        ({"is_for_muon": lambda name: "mlp" in name}, "layers.0.self_attn.k_proj.weight"),
    ],
)
def test_a_muon_that_cannot_be_continued_says_why(options, message, batches, tmp_path, capsys):
    script = Script(torch_models.build("llama"), **options)
    script.train(batches[:1])
    assert torch_models.import_run(save(apart(script), tmp_path / "in.pt"), "llama") == 2
    assert message in capsys.readouterr().err
