import pytest

import jaxlm
from jaxlm import UserError
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import logged

IDS = helpers.random_ids(2, 12)


def test_a_callback_sees_the_model_of_its_step_logs_and_changes_nothing(config, trained_run):
    models = {}

    def look(run):
        models[run.step] = run.model
        run.log({"mine": run.model.norm.weight[0], "closeness": -abs(run.step - 3)})
        if run.step == 9:
            run.model.norm.weight[...] *= 0  # only the callback's copy changes
        with pytest.raises(UserError, match="'step'"):
            run.log({"step": 1})
        with pytest.raises(UserError, match=r"run\.log"):
            run.log({"mine": [1, 2]})

    ranking = {"checkpoint": {"best_metric": "closeness", "best_mode": "max", "keep": 1}}
    run = jaxlm.train(config, ranking, callbacks=[jaxlm.every(3, look)])
    helpers.assert_same_run(run, trained_run)
    assert list(models) == list(logged(run, "mine")) == [3, 6, 9, 12]
    assert RunFolder(run).steps() == [3, 12]
    helpers.assert_close(models[6](IDS), jaxlm.load(trained_run, step=6)[0](IDS), 0)
    assert logged(run, "mine")[6] == helpers.stored_weights(trained_run, 6)["norm.weight"][0]
    assert [step for step, value in helpers.tensorboard_values(run) if value.tag == "mine"] == [3, 6, 9, 12]


@pytest.mark.slow
def test_stop_ends_as_stop_at_does_and_a_resume_calls_each_step_once(config, trained_run):
    calls = []

    def note(run):
        calls.append((run.step, list(run.history("val/holdout/loss"))))
        if len(calls) in (2, 4):
            raise FileNotFoundError("mine")
        if run.step == 4:
            run.stop()

    callbacks = [jaxlm.every(4, note)]
    run = jaxlm.train(config, callbacks=callbacks)
    assert RunFolder(run).steps() == [4]
    assert "4 of 12" in (run / "summary.txt").read_text()
    for saved in (8, 12):
        with pytest.raises(FileNotFoundError, match="mine"):
            jaxlm.train(config, callbacks=callbacks)
        assert RunFolder(run).steps()[-1] == saved
    helpers.assert_same_run(jaxlm.train(config, callbacks=callbacks), trained_run)
    assert calls == [(4, []), (8, [4, 6]), (8, [4, 6]), (12, [4, 6, 12]), (12, [4, 6, 12])]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "format"), [("lora", "hf"), ("prompt", "peft")])
def test_a_callback_exports_and_evaluates_an_adapter_in_training(
    config, one_layer_llama, corpus_file, tmp_path, kind, format
):
    scores = {}

    def export(run):
        jaxlm.export(run.model, tmp_path / "live", tokenizer=run.tokenizer, format=format)
        scores.update(jaxlm.evaluate(run.model, tokenizer=run.tokenizer, data=[corpus_file], limit=8))

    settings = {
        "init_from": one_layer_llama,
        "adapter.kind": kind,
        "train.steps": 3,
        "parallel": {"device_count": 2, "fsdp": 2},
    }
    run = jaxlm.train(config, settings, callbacks=[jaxlm.every(3, export)])
    if format == "hf":
        exported, _ = jaxlm.load(tmp_path / "live")
    else:
        exported, _ = jaxlm.load(one_layer_llama, adapter=tmp_path / "live")
    helpers.assert_close(exported(IDS), jaxlm.load(run)[0](IDS), 0)
    expected = jaxlm.evaluate(run, data=[corpus_file], limit=8)
    assert scores["data"]["corpus"] == pytest.approx(expected["data"]["corpus"], rel=1e-5)


def test_wrong_callbacks_are_refused(config):
    with pytest.raises(UserError, match="every"):
        jaxlm.every(0, print)
    with pytest.raises(UserError, match="callbacks"):
        jaxlm.train(config, callbacks=[print])
