import shutil
import types

import numpy as np
import pytest
import torch
from trl.experimental.gkd import GKDTrainer

import jaxlm
from jaxlm import UserError
from jaxlm.config import ObjectiveConfig, updated
from jaxlm.data.corpus import open_corpus
from jaxlm.data.sources import open_sources
from jaxlm.objectives.distillation import Distillation
from jaxlm.runs.folder import RunFolder
from jaxlm.tokenizer.loading import train_bpe
from tests import helpers
from tests.helpers import logged
from tests.objectives import with_trl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def first_batch(config, tokenizer):
    with open_corpus(config.data, open_sources(config.data, {}), tokenizer, 0, causal=True, packed=True) as corpus:
        return corpus.batch(0, config.train.batch_size)


@pytest.fixture
def chats(tmp_path):
    records = [{"prompt": text[:5], "completion": f"a {text[5:9]}"} for text in helpers.sentences(60)]
    return {"task": "chat", "train": [helpers.write_records(tmp_path / "chats.jsonl", records)]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"mix": 1.0}, {"mix": 0.3, "temperature": 2.0, "cross_entropy": 0.2}], ids=str
)
def test_the_loss_and_its_gradient_are_trls(one_step, tuned, other, chats, settings):
    objective = ObjectiveConfig(kind="distill", teacher=str(other), **settings)
    data = {}  # the default settings are tried on text, and the others on chats
    if settings:
        data = chats | {"pack": False}
    config = updated(one_step, {"objective": objective, "data": data, "kernels.loss_chunk": 3})
    run = jaxlm.train(config)

    batch = first_batch(config, RunFolder(run).tokenizer())
    student = helpers.load_in_transformers(tuned)
    labels = torch.tensor(np.where(batch.weights, batch.targets, -100)).long()
    logits = student(torch.tensor(batch.tokens).long()).logits
    taught = torch.tensor(helpers.torch_logits(helpers.load_in_transformers(other), batch.tokens))
    divergence = GKDTrainer.generalized_jsd_loss(logits, taught, labels, objective.mix, objective.temperature)
    expected = torch.lerp(divergence, torch.nn.functional.cross_entropy(logits.mT, labels), objective.cross_entropy)
    with_trl.assert_same_step(run, expected, student)


@pytest.mark.slow
@pytest.mark.parametrize(("student_rows", "teacher_rows"), [(330, 322), (322, 340)])
def test_either_model_may_have_padded_rows(one_step, tuned, tmp_path, student_rows, teacher_rows):
    student = helpers.torch_llama(vocab_size=student_rows, num_hidden_layers=1)
    teacher = helpers.torch_llama(vocab_size=teacher_rows, num_hidden_layers=1)
    student.save_pretrained(shutil.copytree(tuned, tmp_path / "student"))
    teacher.save_pretrained(shutil.copytree(tuned, tmp_path / "teacher"))
    objective = {"kind": "distill", "teacher": tmp_path / "teacher"}
    run = jaxlm.train(one_step, {"init_from": tmp_path / "student", "objective": objective})

    tokens = torch.tensor(first_batch(one_step, RunFolder(run).tokenizer()).tokens).long()
    log_q = student(tokens).logits.log_softmax(-1)[..., :322]
    log_p = teacher(tokens).logits[..., :322].log_softmax(-1).detach()
    with_trl.assert_same_step(run, (log_p.exp() * (log_p - log_q)).sum(-1).mean(), student)


def test_a_teacher_that_does_not_fit_is_refused(one_step, other, tmp_path):
    def distil(teacher, **settings):
        jaxlm.train(one_step, {"objective": {"kind": "distill", "teacher": teacher}, **settings})

    train_bpe(["other words entirely, and more of them"] * 9, 280).save(shutil.copytree(other, tmp_path / "foreign"))
    with pytest.raises(UserError, match="foreign.*tokenizer"):
        distil(tmp_path / "foreign")
    with pytest.raises(UserError, match="teacher.*64"):
        distil(other, model={"max_position_embeddings": 99}, data={"seq_len": 99})
    with pytest.raises(UserError, match=r"objective\.teacher"):
        distil(None)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["text", "masked", "chat"])
def test_on_policy_rows_are_the_datas_prompts_with_the_students_answers(one_step, tuned, chats, task):
    model, tokenizer = jaxlm.load(tuned)
    model.lm_head.weight[...] *= 1000  # so that sampling is greedy
    data = {"text": {}, "masked": {"mask_documents": True}, "chat": chats}[task]
    config = updated(one_step, {"data": data})
    run = types.SimpleNamespace(stage=types.SimpleNamespace(config=config), step=3, model=model)
    before = first_batch(config, tokenizer)
    after = Distillation(ObjectiveConfig(on_policy=1, sample_tokens=5)).rollout(run, before)

    sampled = after.weights > 0
    np.testing.assert_array_equal(model.logits(after).argmax(-1)[sampled], after.targets[sampled])
    if task == "chat":
        assert after.segment_ids.max() > 3
        np.testing.assert_array_equal(*(x.tokens[(x.weights == 0) & (x.segment_ids > 0)] for x in (before, after)))
    else:
        assert sampled.sum(1).max() == 5
        for old, new, first in zip(before.tokens, after.tokens, sampled.argmax(1), strict=True):
            np.testing.assert_array_equal(new[: first + 1], old[59 - first : 60])


@pytest.mark.slow
def test_on_policy_under_lora_resumes_exactly_without_the_teachers_folder(one_step, other, chats, tmp_path):
    teacher = shutil.copytree(other, tmp_path / "teacher")
    objective = {"kind": "distill", "teacher": teacher, "on_policy": 0.5, "cross_entropy": 0.1, "sample_tokens": 4}
    config = updated(one_step, {"objective": objective, "data": chats, "adapter.kind": "lora", "train.steps": 8})
    unbroken = jaxlm.train(config, {"run_dir": tmp_path / "unbroken"})
    jaxlm.train(config, {"train.stop_at": 3})
    offline = jaxlm.train(config, {"run_dir": tmp_path / "offline", "objective.on_policy": 0})
    shutil.rmtree(teacher)
    helpers.assert_same_run(jaxlm.train(config), unbroken)
    steps = [np.diff([0, *logged(run, "train/tokens").values()]) for run in (unbroken, offline)]
    assert 0 < (steps[0] != steps[1]).sum() < 8
    divergences = logged(unbroken, "val/holdout/objective")
    assert divergences[8] < divergences[0]


@pytest.mark.slow
def test_a_resume_copies_a_new_teacher_at_once_and_inherits_none_from_a_failed_one(one_step, tuned, other, tmp_path):
    run = jaxlm.train(one_step)
    teacher = shutil.copytree(tuned, tmp_path / "teacher")
    distill = {"objective": {"kind": "distill", "teacher": teacher}, "train.steps": 3}
    expected = jaxlm.train(None, distill | {"branch_from": run, "run_dir": tmp_path / "b", "objective.teacher": other})
    helpers.train_and_die(one_step, distill, step=2, allow_changes=True)
    shutil.rmtree(teacher)
    shutil.copytree(other, teacher)
    remove = jaxlm.every(2, lambda run: shutil.rmtree(teacher))
    jaxlm.train(one_step, distill, allow_changes=True, callbacks=[remove])
    helpers.assert_same_bits(helpers.stored_weights(run), helpers.stored_weights(expected))


def test_a_run_is_not_set_aside_while_it_is_to_be_the_teacher(config, trained_run):
    run = shutil.copytree(trained_run, config.run_dir)
    with pytest.raises(UserError, match="teacher"):
        jaxlm.train(config, {"objective": {"kind": "distill", "teacher": run}}, fresh=True)
    assert RunFolder(run).steps() == RunFolder(trained_run).steps()
