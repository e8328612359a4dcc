"""Runs and token caches that earlier releases stored must still open and resume.

The folders were made on another machine, so these tests also cover a run whose folder and text file have moved.
"""

import json
import shutil
from pathlib import Path

import pytest

import jaxlm
from jaxlm.cli import main
from jaxlm.runs.migration import FORMAT_VERSION
from tests import helpers
from tests.promises.stored import IDS, cached_tokens

VERSIONS = range(1, FORMAT_VERSION + 1)


@pytest.fixture
def stored_folders(version, tmp_path, monkeypatch):
    """Changes into a copy of what this format version stored."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(f"v{version}"), tmp_path / "copy"))


@pytest.mark.parametrize("version", VERSIONS, ids="v{}".format)
@pytest.mark.parametrize(
    "name", ["llama", pytest.param("deepseek", marks=pytest.mark.slow), pytest.param("lora", marks=pytest.mark.slow)]
)
def test_a_stored_run_exports_and_resumes_as_it_did_then(stored_folders, name):
    expected = json.loads(Path("expected.json").read_text())[name]
    exported = helpers.load_in_transformers(jaxlm.export(name, "out"), experts_implementation="eager")
    helpers.assert_close(helpers.torch_logits(exported, IDS)[0, -1, :16], expected["logits"])
    assert main(["train", "--run-dir", name, "--data.train", "text.txt"]) == 0
    assert list(helpers.logged(Path(name), "train/loss").values()) == pytest.approx(expected["losses"], rel=1e-5)


@pytest.mark.parametrize("version", VERSIONS, ids="v{}".format)
def test_a_stored_token_cache_is_found_and_read(stored_folders, version):
    tokenizer = jaxlm.load("llama")[1]
    expected = helpers.expected_tokens([Path("text.txt").read_text()], tokenizer)
    # The chunks of version 1 have no checksum, so they are tokenized again.
    content = Path("text.txt").read_bytes() if version == 1 else b"not read"
    assert cached_tokens("tokens", tokenizer, content, version) == expected


@pytest.mark.parametrize("version", [FORMAT_VERSION], ids="v{}".format)
@pytest.mark.parametrize(
    "command",
    [
        "train --run-dir llama",
        "train --config tiny --run-dir llama",
        "train --branch-from llama --run-dir other",
        "train --init-from llama --data.train text.txt",
        "export llama out",
        "import llama other",
        "generate llama --prompt a",
        "evaluate llama --data text.txt",
        "plot llama",
    ],
)
def test_a_run_of_a_later_release_is_refused_and_left_alone(stored_folders, command, capsys):
    file = Path("llama/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": FORMAT_VERSION + 1, "new": 1}))
    Path("llama/checkpoints").rename("llama/elsewhere")
    before = helpers.snapshot(Path())
    assert main(command.split()) == 2
    assert f"version {FORMAT_VERSION + 1}" in capsys.readouterr().err
    assert helpers.snapshot(Path()) == before
