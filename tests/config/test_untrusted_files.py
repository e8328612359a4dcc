"""Loading a config runs only a file that ends in .py, and never one that a run's config.json names."""

import json

import pytest

from jaxlm import UserError
from jaxlm.config import load_config


def write_code(file):
    """Writes a valid Python config that leaves a file named `ran` beside itself if it is run."""
    file.write_text(f"open({str(file.with_name('ran'))!r}, 'w').close()\nfrom jaxlm.config import Config as config\n")
    return file


@pytest.mark.parametrize("name", ["notes.txt", "config", "config.toml"])
def test_a_file_with_an_unknown_suffix_is_not_run(tmp_path, name):
    (tmp_path / "mine.yaml").write_text(f"base: {name}")
    for file in (write_code(tmp_path / name), tmp_path / "mine.yaml"):
        with pytest.raises(UserError, match=f"{name}.*suffix"):
            load_config(file)
    assert not (tmp_path / "ran").exists()


def test_a_file_does_not_take_the_place_of_a_preset(tmp_path, monkeypatch):
    expected = load_config("tiny").model
    monkeypatch.chdir(write_code(tmp_path / "tiny").parent)
    (tmp_path / "mine.yaml").write_text("base: tiny")
    assert load_config("tiny").model == load_config("mine.yaml").model == expected
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("marks", [{"format_version": 2}, {}], ids=str)
def test_a_runs_config_has_no_base(tmp_path, marks):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.json").write_text(json.dumps(marks | {"base": write_code(tmp_path / "notes.py").name}))
    with pytest.raises(UserError, match=r"base notes\.py"):
        load_config(tmp_path / "config.json")
    assert not (tmp_path / "ran").exists()


def test_the_config_of_a_run_with_custom_code_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 2, "code": {"objective": "mine.loss"}}))
    with pytest.raises(UserError, match=r"mine\.loss"):
        load_config(tmp_path / "config.json")
