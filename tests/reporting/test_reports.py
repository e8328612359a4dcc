import io
import json
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import jax
import matplotlib.image
import pandas as pd
import psutil
import pytest

import jaxlm
from jaxlm.cli import main
from jaxlm.config import load_config
from jaxlm.reporting.comparison import as_table, read_results
from jaxlm.reporting.plot import draw, draw_metrics
from jaxlm.reporting.step_bar import StepBar
from jaxlm.reporting.summary import write_summary
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.progress import Progress
from jaxlm.training.monitor import Monitor
from tests import helpers
from tests.helpers import logged


def test_the_log_opens_with_the_config_and_the_parameters(trained_run, tmp_path):
    settings, _, rest = (trained_run / "train.log").read_text().partition("# Parameters\n")
    (tmp_path / "run.yaml").write_text(settings)
    assert load_config(tmp_path / "run.yaml") == RunFolder(trained_run).config()
    rows = {line.split()[0]: line.split()[1:] for line in rest.partition("\n\n")[0].splitlines()}
    assert rows["layers.*.self_attn.k_proj"][:5] == ["16", "x", "32", "2", "1,024"]
    assert rows["total"][0] == f"{sum(x.size for x in helpers.stored_weights(trained_run).values()):,}"


def test_time_and_memory_are_logged_and_a_callbacks_time_is_left_out(config, monkeypatch):
    """The clock moves only when a step finishes or the callback runs."""
    now = [0.0]
    monkeypatch.setattr("jaxlm.training.monitor.time", types.SimpleNamespace(perf_counter=lambda: now[-1]))

    def finish_step(monitor, real=Monitor._finish_oldest_step):
        now.append(now[-1] + 0.25)
        real(monitor)

    monkeypatch.setattr(Monitor, "_finish_oldest_step", finish_step)
    run = jaxlm.train(config, {"log.every": 4}, callbacks=[jaxlm.every(3, lambda run: now.append(now[-1] + 100))])
    assert logged(run, "perf/step_seconds") == {1: 0.25, 4: 0.25, 8: 0.25, 12: 0.25}
    assert logged(run, "perf/tokens_per_second")[8] == 8 * 32 / 0.25
    assert logged(run, "train/samples")[8] == 64
    assert logged(run, "perf/memory_gb")[12] == pytest.approx(psutil.Process().memory_info().rss / 1e9, rel=0.2)


@pytest.mark.slow
def test_each_launch_is_recorded(config_file, monkeypatch):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", config_file], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *command], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    monkeypatch.setattr(sys, "orig_argv", ["jaxlm", "train", "--name", "a b"])
    jaxlm.train(config_file, {"train.stop_at": 1})
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    Path(config_file).write_text(Path(config_file).read_text() + "\n")
    first, second = helpers.read_jsonl(jaxlm.train(config_file, {"train.stop_at": 2}) / "launches.jsonl")
    assert (first["step"], first["commit"], first["command"]) == (0, commit, "jaxlm train --name 'a b'")
    assert (second["step"], second["commit"], second["slurm"]["job_id"]) == (1, f"{commit}-dirty", "77")
    assert first["versions"]["jax"] == jax.__version__


def test_a_run_ends_with_a_picture_and_a_summary_even_if_killed_before_them(trained_run, tmp_path):
    assert matplotlib.image.imread(trained_run / "plot.png").std() > 0.05
    summary = (trained_run / "summary.txt").read_text()
    assert re.search(f"{logged(trained_run, 'val/holdout/loss')[12]:.4f}.*holdout.*12", summary)
    run = shutil.copytree(trained_run, tmp_path / "run", ignore=shutil.ignore_patterns("summary.txt", "plot.png"))
    jaxlm.train(None, {"run_dir": str(run)})
    assert (run / "summary.txt").read_text() == summary.replace(str(trained_run), str(run))


def test_the_plot_shows_each_run_under_its_own_name(trained_run, tmp_path, capsys):
    odd = tmp_path / "_$x^$"
    odd.mkdir()
    lines = [json.dumps({"step": 1, "train/lr": 0.5, "train/loss": None}), '{"step": 2, "tra']
    (odd / "metrics.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    run = shutil.copytree(trained_run, tmp_path / "run")
    panels = {panel.get_title("left"): panel for panel in draw([run, odd]).axes}
    for title, key in [("Learning rate", "train/lr"), ("Gradient norm", "train/grad_norm")]:
        assert dict(panels[title].lines[0].get_xydata()) == logged(run, key)
    assert dict(panels["Tokens a second"].lines[0].get_xydata()) == logged(run, "perf/tokens_per_second")
    assert logged(run, "val/holdout/loss") in [dict(line.get_xydata()) for line in panels["Loss"].lines]
    assert dict(panels["Learning rate"].lines[1].get_xydata()) == {1: 0.5}
    assert main(["plot", str(run), str(odd), "--out", str(tmp_path / "both.svg")]) == 0
    assert capsys.readouterr().out == f"{tmp_path}/both.svg\n"
    assert "_$x^$: training" in (tmp_path / "both.svg").read_text()


def write_curve(folder, steps, seconds):
    """Writes the metrics of a run that logged every tenth step, and was paused for days between any two lines."""
    folder.mkdir()
    values = {"train/loss": 1, "train/smoothed_loss": 2, "perf/step_seconds": seconds}
    lines = [{"step": n, "time": 1e5 * n, "train/tokens": 1000 * n, **values} for n in range(10, steps + 1, 10)]
    helpers.write_records(folder / "metrics.jsonl", [*lines[:1], {"step": 15, "val/a/loss": 3}, *lines[1:]])
    return folder


@pytest.mark.parametrize(("axis", "label", "ends"), [("tokens", "Thousands", (15, 40)), ("time", "Minutes", (1.5, 4))])
def test_curves_run_over_tokens_or_the_time_in_steps(tmp_path, axis, label, ends):
    panels = draw([write_curve(tmp_path / "run", 40, seconds=6)], axis).axes
    training, validation = panels[0].lines
    assert (validation.get_xdata()[0], training.get_xdata()[-1]) == pytest.approx(ends)
    assert panels[-1].get_xlabel().startswith(label)


def test_the_loss_is_smoothed_only_if_every_run_is_long(tmp_path):
    long = write_curve(tmp_path / "long", 2000, 1)
    short = write_curve(tmp_path / "short", 100, 1)
    assert {line.get_ydata()[0] for line in draw([long]).axes[0].lines} == {1, 2, 3}
    assert {line.get_ydata()[0] for line in draw([long, short]).axes[0].lines} == {1, 3}


@pytest.mark.parametrize(("step", "is_shown"), [(12, False), (2000, True)])
def test_the_log_and_the_summary_show_a_smoothed_loss_only_in_a_long_run(
    trained_run, tmp_path, monkeypatch, said, step, is_shown
):
    progress = Progress(step=step, smoothed_loss=0.6612)
    StepBar(0, step).show_step(progress, 0.1, {"train/loss": 0.0412}, 1, 1, log_line=True)
    assert "0.0412" in said()
    assert ("0.6612" in said()) == is_shown

    run = shutil.copytree(trained_run, tmp_path / "run")
    monkeypatch.setattr(RunFolder, "progress", lambda *_: progress)
    write_summary(RunFolder(run), "Finished")
    summary = (run / "summary.txt").read_text()
    assert f"{logged(run, 'train/loss')[12]:.4f}" in summary
    assert ("0.6612" in summary) == is_shown


def test_the_plot_has_a_panel_for_each_metric_that_is_asked_for(trained_run, tmp_path, capsys, said):
    other = write_curve(tmp_path / "other", 40, seconds=1)
    panels = draw_metrics([trained_run, other], ["val/*/perplexity", "train/tokens"]).axes
    assert [panel.get_title("left") for panel in panels] == ["val/holdout/perplexity", "train/tokens"]
    for panel in panels:
        name = panel.get_title("left")
        assert [dict(line.get_xydata()) for line in panel.lines] == [logged(trained_run, name), logged(other, name)]
    assert re.search("WARNING: .*other.*val/holdout/perplexity", said())

    helpers.write_records(other / "metrics.jsonl", [{"step": 1, "my/$x^$ [a]": 1}])
    plot = ["plot", str(other), "--out", str(tmp_path / "mine.svg"), "--metric"]
    assert main([*plot, "my/x"]) == 2
    assert "my/$x^$ [a]" in capsys.readouterr().err
    assert main([*plot, "my/$x^$ [a]"]) == 0
    assert "my/$x^$ [a]" in (tmp_path / "mine.svg").read_text()


def test_pandas_takes_the_metrics_as_one_row_for_each_step(trained_run):
    records = pd.DataFrame(helpers.read_jsonl(trained_run / "metrics.jsonl"))
    assert records["step"].duplicated().any()
    expected = records.groupby("step", as_index=False).last()
    found = pd.DataFrame(jaxlm.metrics(str(trained_run)))
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, check_exact=True)


def test_a_comparison_as_data_counts_the_steps_after_the_last_logged_one(trained_run, tmp_path, capsys):
    """The second run logged only its first step, and was stopped at step 6. The third has not taken a step."""
    stopped = tmp_path / "stopped"
    helpers.copy_at_step(trained_run, 6, stopped)
    helpers.write_records(stopped / "metrics.jsonl", helpers.read_jsonl(trained_run / "metrics.jsonl")[:1])
    started = tmp_path / "started"
    started.mkdir()
    settings = json.loads((trained_run / "config.json").read_text())
    settings["optimizer"]["lr"] = 0.5
    (started / "config.json").write_text(json.dumps(settings))
    runs = [trained_run, stopped, started]

    assert main(["compare", *map(str, runs), "--json"]) == 0
    printed = capsys.readouterr().out
    assert json.loads(printed) == jaxlm.compare(runs) == jaxlm.compare(*runs)
    table = pd.read_json(io.StringIO(printed), precise_float=True)
    assert list(table["optimizer.lr"]) == [0.01, 0.01, 0.5]
    assert "train.seed" not in table
    assert list(table["status"]) == ["finished", "unfinished", "unfinished"]
    assert list(table["steps"]) == [12, 6, 0]
    tokens = logged(trained_run, "train/tokens")
    assert list(table["tokens"]) == [tokens[12], tokens[6], 0]
    assert (table["train/loss"][1], table["train/loss/last_step"][1]) == (logged(stopped, "train/loss")[1], 1)
    losses = pd.Series(logged(trained_run, "val/holdout/loss"))
    assert table["val/holdout/loss/best"][0] == losses.min()
    assert table["val/holdout/loss/best_step"][0] == losses.idxmin()
    assert table["tokens_per_second"][0] == pd.Series(logged(trained_run, "perf/tokens_per_second")).median()


def parse_table(text):
    """Returns each row's cells by the row's label."""
    rows = [re.split("  +", line) for line in text.splitlines()]
    return {label: cells for label, *cells in rows}


def test_compare_lists_what_differs_and_what_came_of_it(trained_run, config, tmp_path, capsys, said):
    first = shutil.copytree(trained_run, tmp_path / "first")
    other = jaxlm.train(config, {"optimizer.lr": 3.0, "train.stop_at": 4, "validation": {"every": 1, "tokens": 64}})
    capsys.readouterr()
    assert main(["compare", str(first), str(other)]) == 0
    settings, results = map(parse_table, capsys.readouterr().out.split("\n\n"))
    differing = {"optimizer.lr": ["0.01", "3.0"], "validation.every": ["6", "1"], "validation.tokens": ["65536", "64"]}
    assert settings == {"": ["first", "run"]} | differing
    tokens = [f"{max(logged(run, 'train/tokens').values()):,}" for run in (trained_run, other)]
    assert (results["steps"], results["tokens"]) == (["12 of 12", "4 of 12"], tokens)
    losses = logged(other, "val/holdout/loss")
    assert results["val/holdout/loss, last"][1] == f"{losses[4]:.4f}"
    assert results["val/holdout/loss, best"][1] == f"{min(losses.values()):.4f} at {min(losses, key=losses.get)}"
    assert re.search("WARNING: .*val/holdout", said())

    runs = read_results([first, other])
    width = max(map(len, as_table(runs).splitlines()))
    assert as_table(runs, width) == as_table(runs)
    narrow_tables = as_table(runs, width - 1).split("\n\n\n")
    assert [parse_table(table)["optimizer.lr"] for table in narrow_tables] == [["0.01"], ["3.0"]]
