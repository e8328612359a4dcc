import contextlib
import shutil
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from trl.experimental.gkd import GKDTrainer

import jaxlm
from jaxlm import UserError
from jaxlm.config import ObjectiveConfig, updated
from jaxlm.data.batch import pack
from jaxlm.data.corpus import open_corpus
from jaxlm.data.sources import open_sources
from jaxlm.launch.plan import plan_run
from jaxlm.launch.request import make_request
from jaxlm.launch.resolve import resolve
from jaxlm.objectives.distillation import Distillation
from jaxlm.runs.folder import RunFolder
from jaxlm.tokenizer.loading import train_bpe
from tests import helpers
from tests.helpers import logged
from tests.objectives import with_trl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BATCH = pack(list(helpers.random_ids(2, 21)), 20, 0, False)


def first_batch(config, tokenizer):
    with open_corpus(config.data, open_sources(config.data, {}), tokenizer, 0, causal=True, packed=True) as corpus:
        return corpus.batch(0, config.train.batch_size)


@pytest.fixture
def chats(tmp_path):
    records = [{"prompt": text[:5], "completion": f"a {text[5:9]}"} for text in helpers.sentences(60)]
    return {"task": "chat", "train": [helpers.write_records(tmp_path / "chats.jsonl", records)]}


def trls_loss(student, teacher, batch, objective):
    labels = torch.tensor(np.where(batch.weights, batch.targets, -100)).long()
    logits = student(torch.tensor(batch.tokens).long()).logits
    teacher_logits = torch.tensor(helpers.torch_logits(teacher, batch.tokens))
    divergence = GKDTrainer.generalized_jsd_loss(logits, teacher_logits, labels, objective.mix, objective.temperature)
    return torch.lerp(divergence, torch.nn.functional.cross_entropy(logits.mT, labels), objective.cross_entropy)


@pytest.mark.parametrize("mix", [0.0, 1.0], ids=["forward KL", "reverse KL"])
def test_the_loss_and_its_gradient_are_trls(tuned, other, mix):
    config = ObjectiveConfig(kind="distill", mix=mix)
    loss, gradients = with_trl.differentiate(
        Distillation(config), jaxlm.load(tuned)[0], BATCH, teacher=jaxlm.load(other)[0]
    )
    student = helpers.load_in_transformers(tuned)
    expected = trls_loss(student, helpers.load_in_transformers(other), BATCH, config)
    with_trl.assert_same_gradients(loss, gradients, expected, student)


@pytest.mark.slow
def test_a_sharded_step_on_chats_with_a_mix_of_losses_is_trls(one_step, tuned, other, chats):
    objective = ObjectiveConfig(kind="distill", teacher=str(other), mix=0.3, temperature=2.0, cross_entropy=0.2)
    config = updated(one_step, {"objective": objective, "data": chats | {"pack": False}, "kernels.loss_chunk": 3})
    run = jaxlm.train(config)
    batch = first_batch(config, RunFolder(run).tokenizer())
    student = helpers.load_in_transformers(tuned)
    with_trl.assert_same_step(run, trls_loss(student, helpers.load_in_transformers(other), batch, objective), student)


@pytest.mark.parametrize(("student_rows", "teacher_rows"), [(330, 322), (322, 340)])
def test_either_model_may_have_padded_rows(one_step, tuned, tmp_path, student_rows, teacher_rows):
    student = helpers.torch_llama(vocab_size=student_rows, num_hidden_layers=1)
    teacher = helpers.torch_llama(vocab_size=teacher_rows, num_hidden_layers=1)
    student.save_pretrained(shutil.copytree(tuned, tmp_path / "student"))
    teacher.save_pretrained(shutil.copytree(tuned, tmp_path / "teacher"))
    settings = {"init_from": tmp_path / "student", "objective": {"kind": "distill", "teacher": tmp_path / "teacher"}}
    resolved = resolve(make_request(one_step, settings))
    with contextlib.ExitStack() as stack:
        plan_run(resolved, stack)  # it does not refuse them
    loss, gradients = with_trl.differentiate(
        resolved.objective, jaxlm.load(tmp_path / "student")[0], BATCH, teacher=jaxlm.load(tmp_path / "teacher")[0]
    )

    tokens = torch.tensor(BATCH.tokens).long()
    log_q = student(tokens).logits.log_softmax(-1)[..., :322]
    log_p = teacher(tokens).logits[..., :322].log_softmax(-1).detach()
    with_trl.assert_same_gradients(loss, gradients, (log_p.exp() * (log_p - log_q)).sum(-1).mean(), student)


def test_a_teacher_that_does_not_fit_is_refused(one_step, other, tmp_path):
    def distil(teacher, **settings):
        jaxlm.train(one_step, {"objective": {"kind": "distill", "teacher": teacher}, **settings})

    train_bpe(["other words entirely, and more of them"] * 9, 280).save(shutil.copytree(other, tmp_path / "foreign"))
    with pytest.raises(UserError, match=r"foreign.*tokenizer"):
        distil(tmp_path / "foreign")
    with pytest.raises(UserError, match=r"teacher.*64"):
        distil(other, model={"max_position_embeddings": 99}, data={"seq_len": 99})
    with pytest.raises(UserError, match=r"objective\.teacher"):
        distil(None)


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
def test_on_policy_under_lora_resumes_exactly_without_the_teachers_folder(config, tuned, other, chats, tmp_path):
    teacher = shutil.copytree(other, tmp_path / "teacher")
    objective = {"kind": "distill", "teacher": teacher, "on_policy": 0.5, "cross_entropy": 0.1, "sample_tokens": 4}
    settings = {"init_from": tuned, "objective": objective, "data": chats | {"seq_len": 64}, "adapter.kind": "lora"}
    settings |= {"train": {"steps": 8, "batch_size": 4}, "checkpoint": {"every": 4}}
    config = updated(config, settings | {"validation": {"every": 0, "at_start": True}})
    with mock.patch("jaxlm.objectives.distillation.generate_ids", wraps=jaxlm.generate_ids) as sample:
        unbroken = jaxlm.train(config, {"run_dir": tmp_path / "unbroken"})
    assert 0 < sample.call_count < 8
    divergences = logged(unbroken, "val/holdout/objective")
    assert divergences[8] < divergences[0]

    helpers.copy_at_step(unbroken, 4, config.run_dir)
    shutil.rmtree(teacher)
    helpers.assert_same_run(jaxlm.train(config), unbroken)


@pytest.mark.slow
def test_a_resume_copies_a_new_teacher_at_once_and_inherits_none_from_a_failed_one(config, one_layer_llama, tmp_path):
    config = updated(config, {"init_from": one_layer_llama, "train.steps": 1})
    run = jaxlm.train(config)
    teacher = shutil.copytree(one_layer_llama, tmp_path / "teacher")
    distill = {"objective": {"kind": "distill", "teacher": teacher}, "train.steps": 3}
    second = shutil.copytree(one_layer_llama, tmp_path / "second")
    helpers.randomised(helpers.torch_llama(num_hidden_layers=1), std=0.1).save_pretrained(second)
    branch = jaxlm.train(None, distill | {"branch_from": run, "run_dir": tmp_path / "b", "objective.teacher": second})

    helpers.train_and_die(config, distill, step=2, allow_changes=True)
    shutil.copytree(second, teacher, dirs_exist_ok=True)
    remove = jaxlm.every(2, lambda run: shutil.rmtree(teacher))
    jaxlm.train(config, distill, allow_changes=True, callbacks=[remove])
    helpers.assert_same_bits(helpers.stored_weights(run), helpers.stored_weights(branch))


def test_a_run_is_not_set_aside_while_it_is_to_be_the_teacher(config, trained_run):
    run = shutil.copytree(trained_run, Path(config.run_dir))
    with pytest.raises(UserError, match="teacher"):
        jaxlm.train(config, {"objective": {"kind": "distill", "teacher": run}}, fresh=True)
    assert RunFolder(run).steps() == RunFolder(trained_run).steps()
