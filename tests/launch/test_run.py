import gzip
import json
import math
import re
from pathlib import Path

import jax
import pytest

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.config import DebugConfig
from jaxlm.launch.dry_run import dry_run
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import logged, tensorboard_values


def test_a_run_learns_and_records_it(trained_run):
    losses, validation = logged(trained_run, "train/loss"), logged(trained_run, "val/holdout/loss")
    assert losses[1] == pytest.approx(math.log(320), rel=0.02)
    assert list(validation) == [6, 12]
    assert validation[12] < validation[6] < losses[1]
    assert logged(trained_run, "train/tokens")[3] == 3 * 8 * 32
    assert all(logged(trained_run, f"perf/{key}")[12] > 0 for key in ("tokens_per_second", "mfu", "peak_memory_gb"))
    board = {step: value.simple_value for step, value in tensorboard_values(trained_run) if value.tag == "train/loss"}
    assert board == pytest.approx(losses)


def test_the_log_opens_with_a_summary(trained_run):
    log = (trained_run / "train.log").read_text()
    layer = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32
    assert re.search(rf"{2 * layer + 32 + 320 * 32:,}\D+{2 * layer + 32:,}", log)  # with and without the embedding
    assert all(part in log for part in ("cpu", "float32", "blockwise", "8 x 32"))
    assert log.index("8 x 32") < log.index("step 1/12")


def test_the_step_compiles_once_and_samples_stay_text(config, compiled, capsys):
    prompt = "[bold]<b>the\x1b[2J\u2028"
    run = jaxlm.train(config, {"sample.every": 5, "sample.prompts": [prompt], "checkpoint.every": 3})
    assert compiled.count("jit(train_step)") == 1
    assert all(compiled.count(f"jit({name})") <= 1 for name in ("_sum_on_mesh", "_prefill", "_step"))
    samples = helpers.read_jsonl(run / "samples.jsonl")
    assert [(sample["step"], sample["prompt"]) for sample in samples] == [(5, prompt), (10, prompt), (12, prompt)]
    settings = {"max_new_tokens": 8, "temperature": 0.8, "top_k": 40, "seed": 12}
    assert samples[-1]["text"] == jaxlm.generate(*jaxlm.load(run), prompt, **settings)
    assert "| [bold]<b>the\\x1b[2J" in capsys.readouterr().err
    shown = [value.tensor.string_val[0] for _, value in tensorboard_values(run) if value.tag.startswith("samples")]
    assert shown[0].startswith(b"    [bold]<b>")
    assert RunFolder(run).steps() == [9, 12]


@pytest.mark.slow
def test_from_scratch_takes_all_but_the_weights(config, hf_folder, tokenizer):
    run = jaxlm.train(
        config, {"init_from": str(hf_folder), "from_scratch": True, "train.steps": 1, "model": {"mlp_bias": True}}
    )
    model, own = jaxlm.load(run)
    assert (model.config.hidden_size, model.config.rope_theta, own.fingerprint) == (48, 500, tokenizer.fingerprint)
    assert model.config.mlp_bias  # an override wins over the source
    assert model.embed_tokens.weight[...].std() < 0.05


@pytest.mark.slow
def test_a_run_folder_may_have_any_name_and_lie_behind_a_link(config, trained_run, tmp_path):
    (tmp_path / "deep" / "er").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep" / "er")
    odd = {"run_dir": f"{tmp_path}/link/../50%20 [é] #1?*"}
    jaxlm.train(config, odd | {"train.stop_at": 2})
    helpers.assert_same_run(run := jaxlm.train(config, odd), trained_run)
    assert main(["import", str(run), str(tmp_path / "[copy]")]) == 0
    helpers.assert_same_bits(helpers.stored_weights(tmp_path / "[copy]"), helpers.stored_weights(trained_run))
    with pytest.raises(UserError, match=r"\[mirror\]"):
        jaxlm.train(config, {"checkpoint.mirror": f"file://{tmp_path}/[mirror]"})


@pytest.mark.slow
def test_the_run_keeps_its_builtin_text(config, monkeypatch):
    run = jaxlm.train(config, {"data.train": ["builtin"], "train.stop_at": 1, "validation.batches": 1})
    text = " ".join(record["text"] for record in helpers.read_jsonl(run / "data" / "builtin.jsonl"))
    assert text.count(" the ") > 5000
    monkeypatch.setattr("jaxlm.data.sources.builtin_jsonl", lambda: b'{"text": "another Python"}')
    assert RunFolder(jaxlm.train(None, {"run_dir": str(run), "train.stop_at": 2})).steps() == [1, 2]


@pytest.mark.slow
def test_samples_rotate_through_the_prompts_or_start_from_validation_text(config, tmp_path):
    settings = {"sample.every": 3, "sample.count": 2, "sample.prompts": ["a", "the", "fox"]}
    jaxlm.train(config, settings | {"train.stop_at": 6})
    prompts = [record["prompt"] for record in helpers.read_jsonl(jaxlm.train(config, settings) / "samples.jsonl")]
    assert prompts == ["a", "the", "fox", "a", "the", "fox", "a", "the"]

    texts = ["stone " * 40, "river " * 40]
    validation = helpers.write_jsonl(tmp_path / "held.jsonl", texts)
    settings |= {"sample.prefix_tokens": 5, "data.validation": [str(validation)]}
    run = jaxlm.train(config, settings, fresh=True)
    prompts = [record["prompt"] for record in helpers.read_jsonl(run / "samples.jsonl")]
    assert {next(text for text in texts if prompt in text) for prompt in prompts} == set(texts)
    assert {len(RunFolder(run).tokenizer().encode(prompt)) for prompt in prompts} == {5}


def test_a_failed_sample_does_not_stop_training(config, trained_run, monkeypatch, capsys):
    monkeypatch.setattr("jaxlm.callbacks.builtin.complete", lambda *arguments: 1 / 0)
    helpers.assert_same_run(jaxlm.train(config, {"sample.every": 6}), trained_run)
    assert re.search("step 6 .*division by zero", capsys.readouterr().err)


@pytest.mark.slow
def test_the_switches_leave_the_weights_alone(config, trained_run):
    switches = {"validation.at_start": True, "debug.profile_steps": 2, "debug.nans": True, "train.deterministic": True}

    def mark(run):
        with jax.profiler.TraceAnnotation("mark"):
            pass

    run = jaxlm.train(config, switches, callbacks=[jaxlm.every(1, mark)])
    helpers.assert_same_run(run, trained_run)
    assert logged(run, "val/holdout/loss")[0] == pytest.approx(math.log(320), rel=0.02)
    (trace,) = (run / "profile").rglob("perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert sum(event.get("name") == "mark" for event in events) == 2
    assert RunFolder(run).config().debug == DebugConfig()


@pytest.mark.slow
def test_a_dry_run_prints_the_memory_and_touches_nothing(config_file, capsys):
    command = [
        "train",
        "--config",
        config_file,
        "--dry-run",
        "--data.train",
        "hf:nobody/corpus",
        "--model.hidden-size=4096",
    ]
    before = len(jax.live_arrays())
    assert main([*command, "--model.vocab-size=4000000", "--parallel.device-count=8", "--parallel.fsdp=8"]) == 0
    parameters = 4_000_000 * 4096 + 2 * (3 * 4096 * 4096 + 3 * 4096 * 48)  # more than this machine could hold
    shown = capsys.readouterr().out
    gigabytes = {name: float(size) for name, size in re.findall(r"(\w+) +([\d.]+) GB", shown)}
    assert gigabytes["weights"] == pytest.approx(4 * parameters / 8e9, abs=0.005)  # fp32, over 8 devices
    assert gigabytes["optimizer"] == pytest.approx(8 * parameters / 8e9, abs=0.005)  # AdamW's two moments
    assert len(jax.live_arrays()) <= before
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"data.train": "missing.txt"}, "missing.txt"),
        ({"data.task": "chat"}, "template"),
        ({"data.tokenizer": "no-such-tokenizer.json"}, "no-such-tokenizer.json"),
        ({"checkpoint.best_metric": "val/holdout/los"}, "best_metric"),
        ({"sample.every": 1, "sample.prompts": ["the fox " * 99]}, "prompt"),
        ({"parallel.fsdp": 3}, "fsdp"),
        ({"objective.kind": "dpo"}, "--init-from"),
        ({"objective.beta": 0.3}, "objective.beta"),
    ],
)
def test_a_dry_run_refuses_what_a_run_refuses_in_the_same_words(config, settings, name):
    with pytest.raises(UserError, match=name) as by_run:
        jaxlm.train(config, settings)
    with pytest.raises(UserError) as by_dry_run:
        dry_run(config, settings)
    assert str(by_dry_run.value) == str(by_run.value)
    assert not Path(config.run_dir).exists()


def test_a_dry_run_judges_a_resume_by_the_same_flags_as_a_run(config_file, trained_run):
    before = helpers.snapshot(trained_run)
    command = ["train", "--config", config_file, "--run-dir", str(trained_run), "--train.seed", "1", "--dry-run"]
    assert main(command) == 2
    assert main([*command, "--allow-changes"]) == 0
    assert main([*command, "--fresh"]) == 0
    assert helpers.snapshot(trained_run) == before


def test_a_smoke_run_tries_every_stage_and_leaves_nothing(config, tmp_path, capsys):
    stages = [{"steps": 500}, {"epochs": 3, "settings": {"sample.every": 100}}]
    jaxlm.train(config, {"stages": stages, "checkpoint.mirror": f"file://{tmp_path}/mirror"}, smoke=True)
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("step 1  validation", "step 2  sample", "step 2 of 2"))
    assert not any(tmp_path.iterdir())
