import contextlib
import dataclasses
import math
import shutil

import datasets
import numpy as np
import pytest
import transformers
import trl

import jaxlm
from jaxlm import UserError
from jaxlm.config import updated
from jaxlm.data.packing import Layout
from jaxlm.launch.plan import plan_run
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.objectives.preference import Preference
from jaxlm.runs.folder import RunFolder
from jaxlm.training.reference_scores import ReferenceScores
from tests import helpers
from tests.helpers import logged
from tests.objectives import with_trl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DPO = {"objective.kind": "dpo", "data.task": "preference"}


def make_pairs(count, seed=0):
    """The chosen answer is about a fox."""
    prompts = helpers.sentences(count, seed)
    starts = helpers.sentences(count, seed + 1)
    return [
        {"prompt": prompt[:7], "chosen": f"{start[:3]} fox", "rejected": f"{start[:5]} stone"}
        for prompt, start in zip(prompts, starts, strict=True)
    ]


def as_chats(pair):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {key: [{"role": roles[key], "content": text}] for key, text in pair.items()}


PAIRS = [as_chats(pair) for pair in make_pairs(4)]
TEMPLATE = helpers.CHATML.replace("<|im_end|>\n", "<|im_end|>")  # TRL would score what follows the end token


@pytest.fixture
def dpo(config, tuned, tmp_path):
    file = helpers.write_records(tmp_path / "pairs.jsonl", make_pairs(100))
    settings = {"init_from": tuned, "data": {"train": [file], "seq_len": 64}, "train.steps": 6}
    return updated(config, DPO | settings | {"optimizer.lr": 3e-3})


@pytest.fixture
def four_pairs(one_step, other, tmp_path):
    """A config for one step of DPO on `PAIRS`, which it also validates on."""
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    data = {"chat_template": tmp_path / "chat.jinja"}
    data["train"] = [helpers.write_records(tmp_path / "train.jsonl", PAIRS)]
    data["validation"] = [helpers.write_records(tmp_path / "pairs.jsonl", PAIRS)]
    return updated(one_step, DPO | {"data": data, "objective": {"beta": 0.2, "reference": other}})


def trls_loss(kind, model, reference, folder):
    """Returns TRL's loss on `PAIRS`, and its trainer."""
    trainer = trl.DPOTrainer(
        helpers.load_in_transformers(model),
        helpers.load_in_transformers(reference),
        trl.DPOConfig(loss_type=[kind], beta=0.2, **with_trl.arguments(folder)),
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=transformers.AutoTokenizer.from_pretrained(model, chat_template=TEMPLATE),
    )
    return trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset))), trainer


@pytest.mark.parametrize(("kind", "layout"), [("ipo", "shared prompts"), ("apo_zero", "padded"), ("sigmoid", "packed")])
def test_the_loss_and_its_gradient_are_trls(four_pairs, tuned, other, tmp_path, kind, layout):
    """The other model has a sliding window, within which no pair fits. So with it, no prompt is shared."""
    if layout == "shared prompts":
        other = shutil.copytree(tuned, tmp_path / "other")
        helpers.randomised(helpers.torch_llama(vocab_size=322), std=0.1).save_pretrained(other)
    resolved = resolve(make_request(four_pairs, {"objective.loss": kind, "objective.reference": other}))
    with contextlib.ExitStack() as stack:
        stage = plan_run(resolved, stack).stages[0]
        batch = stage.corpus.batch(0, 4)
    if layout != "padded":
        (batch,) = stage.packer.micro_batches(dataclasses.replace(stage.packer, layouts=(Layout(1, 256),)).pack(batch))
        assert ((batch.branch_ids == 0) & (batch.segment_ids > 0)).any() == (layout == "shared prompts")
    loss, gradients = with_trl.differentiate(
        resolved.objective, jaxlm.load(tuned)[0], batch, reference=jaxlm.load(other)[0]
    )
    expected, trainer = trls_loss(kind, tuned, other, tmp_path)
    with_trl.assert_same_gradients(loss, gradients, expected, trainer.model)


@pytest.mark.slow
def test_a_sharded_step_of_the_sigmoid_loss_and_its_rewards_are_trls(four_pairs, tuned, other, tmp_path):
    run = jaxlm.train(four_pairs)
    expected, trainer = trls_loss("sigmoid", tuned, other, tmp_path)
    with_trl.assert_same_step(run, expected, trainer.model)
    assert logged(run, "val/pairs/loss")[0] == pytest.approx(expected.item(), rel=1e-4)
    names = {"chosen_reward": "chosen", "rejected_reward": "rejected", "margin": "margins", "accuracy": "accuracies"}
    for ours, theirs in names.items():
        found = [logged(run, f"train/{ours}")[1], logged(run, f"val/pairs/{ours}")[0]]
        assert found == pytest.approx(trainer._metrics["train"][f"rewards/{theirs}"] * 2, rel=1e-4, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adapter", "copies"),
    [({"kind": "lora", "tokens": [" the"]}, 1), ({"kind": "lora", "modules_to_save": ["norm"]}, 2)],
    ids=str,
)
def test_under_an_adapter_the_reference_is_the_start_which_the_run_keeps(dpo, tuned, tmp_path, adapter, copies):
    """The base is also the reference. Only if some of its own weights are trained does the run keep a second copy."""
    start = shutil.copytree(tuned, tmp_path / "start")
    dpo = updated(dpo, {"init_from": start, "adapter": adapter})
    named = jaxlm.train(dpo, {"run_dir": tmp_path / "named", "objective.reference": tuned})
    jaxlm.train(dpo, {"train.stop_at": 2})
    shutil.rmtree(start)
    run = jaxlm.train(None, {"run_dir": dpo.run_dir})
    assert logged(run, "train/loss") == pytest.approx(logged(named, "train/loss"), rel=1e-4)
    assert logged(run, "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert logged(run, "val/holdout/accuracy")[6] == 1
    assert len(list(run.glob("base/*/"))) == copies
    assert_exports_as_it_loads(run, tmp_path / "out")


@pytest.mark.slow
def test_the_reference_is_the_start_which_each_checkpoint_keeps(dpo, tuned, tmp_path):
    named = jaxlm.train(dpo, {"run_dir": tmp_path / "named", "objective.reference": tuned})
    start = shutil.copytree(tuned, tmp_path / "start")
    run = jaxlm.train(dpo, {"init_from": start, "train.stop_at": 2})
    shutil.rmtree(start)
    assert len(list(run.glob("base/*/"))) == 1
    with pytest.raises(UserError, match=r"objective\.beta"):
        jaxlm.train(None, {"run_dir": run, "objective.beta": 0.3})

    resumed = jaxlm.train(None, {"run_dir": shutil.copytree(run, tmp_path / "resumed")})
    helpers.assert_same_run(resumed, named)
    assert logged(resumed, "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert logged(resumed, "val/holdout/accuracy")[6] == 1
    assert_exports_as_it_loads(resumed, tmp_path / "out")

    # The run goes on with another reference, and a branch from before the change still gets the first one.
    other = shutil.copytree(tuned, tmp_path / "other")
    helpers.randomised(helpers.torch_llama(vocab_size=322, num_hidden_layers=1), std=0.1).save_pretrained(other)
    jaxlm.train(None, {"run_dir": run, "objective.reference": other}, allow_changes=True)
    branch = {"branch_from": run, "from_step": 2}
    helpers.assert_same_run(jaxlm.train(None, branch | {"run_dir": tmp_path / "branch"}), named)
    shutil.rmtree(run / "base")
    with pytest.raises(UserError, match="reference"):
        jaxlm.train(None, branch | {"run_dir": tmp_path / "lost"})


@pytest.mark.slow
def test_packing_changes_no_loss_and_the_reference_reads_each_pair_once(dpo, tmp_path, monkeypatch):
    files = [helpers.write_records(tmp_path / f"{count}.jsonl", make_pairs(count, count)) for count in (21, 13, 5)]
    settings = {"data": {"train": files[:2], "validation": files[2:]}, "train.steps": 14, "validation.every": 7}
    settings |= {"checkpoint": {"every": 7}, "parallel": {"device_count": 2, "fsdp": 2, "fsdp_gather": "layer"}}
    dpo = updated(dpo, settings)
    scored_pairs = []

    def count_pairs(self, run, batch, real=ReferenceScores._score, **options):
        scored_pairs.append(batch.weights[::2].any(1).sum())
        return real(self, run, batch, **options)

    monkeypatch.setattr(ReferenceScores, "_score", count_pairs)
    packed = jaxlm.train(dpo)
    assert sum(scored_pairs) == 21 + 13 + 5

    helpers.copy_at_step(packed, 7, tmp_path / "resumed")  # in the second epoch, whose scores are then computed anew
    resumed = jaxlm.train(dpo, {"run_dir": tmp_path / "resumed"})
    helpers.assert_same_bits(helpers.stored_weights(resumed), helpers.stored_weights(packed))

    def in_padded_rows(model, batch, reference):
        assert batch.extras is None
        assert batch.segment_ids is None
        return Preference(dpo.objective)(model, batch, reference=reference)

    in_padded_rows.frozen_models = {"reference": dpo.init_from[0]}
    own = {
        "run_dir": tmp_path / "padded",
        "objective.kind": "cross_entropy",
        "parallel": {"device_count": 1, "fsdp": 1},
    }
    padded = jaxlm.train(dpo, own, objective=in_padded_rows)
    for name in ("train/loss", "train/grad_norm", "train/margin", "val/5/loss"):
        assert logged(packed, name) == pytest.approx(logged(padded, name), rel=1e-3, abs=1e-5)
    assert logged(packed, "train/tokens")[14] < logged(padded, "train/tokens")[14]


@pytest.mark.slow
def test_each_pair_keeps_its_own_reference_when_a_stage_changes_the_batch_size(dpo):
    """The model hardly moves from its reference, so every loss is log 2."""
    stages = [{"steps": 2, "settings": {"train.batch_size": size}} for size in (8, 4, 16)]
    losses = logged(jaxlm.train(dpo, {"stages": stages, "optimizer.lr": 1e-12}), "train/loss")
    assert list(losses.values()) == pytest.approx([math.log(2)] * 6, abs=1e-4)


def assert_exports_as_it_loads(run, out):
    ids = helpers.random_ids(1, 9)
    exported = helpers.load_in_transformers(jaxlm.export(run, out))
    helpers.assert_close(helpers.torch_logits(exported, ids), jaxlm.load(run)[0](ids))
    assert "`dpo`" in (out / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_a_branch_of_a_chat_run_compares_with_the_step_that_it_leaves(dpo, tmp_path, adapter):
    chats = {"objective.kind": "cross_entropy", "data": {"task": "chat", "fields": ["chosen=completion"]}}
    first = jaxlm.train(updated(dpo, chats), {"run_dir": tmp_path / "chat", "adapter.kind": adapter, "train.steps": 2})
    settings = DPO | {"run_dir": dpo.run_dir, "branch_from": first, "data.fields": [], "train.steps": 4}
    jaxlm.train(None, settings | {"train.stop_at": 3})
    shutil.rmtree(first)
    losses = logged(jaxlm.train(None, {"run_dir": dpo.run_dir}), "train/loss")
    assert losses[3] == pytest.approx(math.log(2), abs=1e-5)
    assert losses[4] < losses[3] - 0.01


@pytest.mark.slow
def test_experts_learn_from_plain_pairs_in_epochs_and_evaluate_counts_the_likelier(dpo, tokenizer, tmp_path):
    helpers.torch_deepseek(num_hidden_layers=1, first_k_dense_replace=0).save_pretrained(tmp_path / "in")
    tokenizer.save(tmp_path / "in")
    run = jaxlm.train(dpo, {"init_from": tmp_path / "in", "train.epochs": 1, "sample.every": 100})
    assert RunFolder(run).progress(12).samples == 95
    assert logged(run, "train/loss")[12] < 0.5  # of a batch that is not full

    pairs = make_pairs(9, seed=5)
    theirs = helpers.load_in_transformers(tmp_path / "in", experts_implementation="eager")

    def score(text):
        ids = [*tokenizer.encode(text), tokenizer.eos_id]
        logits = helpers.torch_logits(theirs, [ids])[0, :-1]
        return (logits[range(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(1))).sum()

    wins = np.mean([score(x["prompt"] + x["chosen"]) > score(x["prompt"] + x["rejected"]) for x in pairs])
    file = helpers.write_records(tmp_path / "held.jsonl", pairs)
    scores = jaxlm.evaluate(tmp_path / "in", data=[file], task="preference")["data"]["held"]
    assert scores["likelihood_accuracy"] == pytest.approx(wins)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.task": "chat"}, "data.task preference"),
        ({"objective.kind": "cross_entropy"}, "objective.kind dpo"),
        ({"from_scratch": True}, "trained"),
        ({"objective.teacher": "any"}, r"objective\.teacher"),
        ({"objective.kind": "cross_entropy", "data.task": "text"}, "pairs.jsonl.*preference"),
        ({"objective.kind": "cross_entropy", "data.task": "chat"}, "line 1.*preference"),
    ],
    ids=str,
)
def test_settings_that_do_not_fit_are_refused(dpo, settings, message):
    with pytest.raises(UserError, match=message):
        jaxlm.train(dpo, settings)
