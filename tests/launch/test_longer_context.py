import pytest
import torch

import jaxlm
from jaxlm import UserError
from jaxlm.config import updated
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.runs.folder import RunFolder
from tests import helpers

YARN = {"data.seq_len": 128, "model.rope_type": "yarn", "model.rope_factor": 4.0}


def test_a_stages_rope_stays_and_the_context_follows_the_rows(config):
    stages = [{"steps": 1}, {"steps": 1, "settings": YARN}, {"steps": 1}]
    first, longer, last = updated(config, {"stages": stages}).in_each_stage()
    assert (first.model, last.model, last.data.seq_len) == (config.model, longer.model, 32)
    assert (longer.model.max_position_embeddings, longer.model.original_context) == (128, 32)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"data.seq_len": 64}, "beyond the model's context"),
        ("llama", {"model.hidden_size": 64}, "cannot be among"),
        ("gpt2", {"model.max_position_embeddings": 64}, "cannot be among"),
    ],
)
def test_a_stage_changes_nothing_else_in_the_model(config, family, settings, message):
    model = {"model_type": family, "num_key_value_heads": None}
    with pytest.raises(UserError, match=message):
        jaxlm.train(config, {"model": model, "stages": [{"steps": 1, "settings": settings}]})


@pytest.mark.slow
def test_a_stage_trains_with_the_new_rope_and_each_checkpoint_exports_its_own(config, tmp_path):
    config = updated(config, {"stages": [{"steps": 6}, {"steps": 3, "settings": YARN}], "checkpoint.every": 1})
    unbroken = jaxlm.train(config, {"run_dir": tmp_path / "unbroken"})
    for step in (6, 7):
        jaxlm.train(config, {"train.stop_at": step})
    run = jaxlm.train(None, {"run_dir": config.run_dir})
    helpers.assert_same_bits(helpers.stored_weights(run), helpers.stored_weights(unbroken))

    short, long = (helpers.load_in_transformers(jaxlm.export(run, tmp_path / str(n), step=n)) for n in (6, 8))
    assert (short.config.max_position_embeddings, short.config.rope_parameters["rope_type"]) == (32, "default")
    assert (long.config.max_position_embeddings, long.config.rope_parameters["factor"]) == (128, 4)
    with helpers.open_corpus(RunFolder(run).tokenizer(), train=list(config.data.train), seq_len=128) as corpus:
        batch = corpus.batch(16, 24)
    logits, targets = torch.tensor(helpers.torch_logits(long, batch.tokens)), torch.tensor(batch.targets).long()
    losses = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none").numpy()
    assert helpers.logged(run, "train/loss")[9] == pytest.approx(losses[batch.weights > 0].mean(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_a_branch_may_take_a_longer_context_and_a_resume_may_not(config, hf_folder, tmp_path, adapter):
    config = updated(config, {"init_from": hf_folder, "adapter.kind": "lora"} if adapter == "lora" else {})
    first = jaxlm.train(config, {"train.stop_at": 2})
    with pytest.raises(UserError, match="cannot resume with another model"):
        jaxlm.train(config, {"model.rope_theta": 9e4}, allow_changes=True)
    settings = YARN | {"branch_from": first, "run_dir": tmp_path / "long", "train.steps": 5}
    jaxlm.train(config, settings | {"train.stop_at": 3})
    jaxlm.train(config, settings | {"train.stop_at": 4})
    run = jaxlm.train(None, {"run_dir": tmp_path / "long"})
    theirs, ids = helpers.load_in_transformers(jaxlm.export(run, tmp_path / "out")), helpers.random_ids(1, 128)
    assert theirs.config.rope_parameters["original_max_position_embeddings"] == (64 if adapter == "lora" else 32)
    assert theirs.config.max_position_embeddings == 128
    helpers.assert_close(jaxlm.load(run)[0](ids), helpers.torch_logits(theirs, ids))


@pytest.mark.slow
def test_a_branch_names_a_context_that_it_does_not_take(config, hf_folder, tmp_path, said):
    tuned = jaxlm.train(config, {"init_from": hf_folder, "train.stop_at": 1})
    file = updated(config, {"data.seq_len": 128, "model.max_position_embeddings": 128})
    branch = {"branch_from": tuned, "run_dir": tmp_path / "branch"}
    said()
    assert resolve(make_request(file, branch)).config.data.seq_len == 64
    assert "max_position_embeddings 64, and not the config's 128. Only a flag" in said()
    assert resolve(make_request(file, branch | {"model.max_position_embeddings": 128})).config.data.seq_len == 128

    stages = [{"steps": 1, "settings": {"model.rope_theta": 9e4}}]
    staged = jaxlm.train(config, {"stages": stages, "run_dir": tmp_path / "staged"})
    with pytest.raises(UserError, match="to a further stage"):
        jaxlm.train(None, YARN | branch | {"branch_from": staged, "train.steps": 2})
