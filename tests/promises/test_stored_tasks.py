"""The first release's runs on other tasks than plain text. They and their data have moved since."""

import json
import shutil
from pathlib import Path

import pytest

import jaxlm
from jaxlm.runs import progress
from tests import helpers
from tests.promises.stored_tasks import AFTER_IMPORT, DATA, FOLDER, IDS


@pytest.mark.slow
@pytest.mark.parametrize("name", DATA)
def test_a_stored_run_loads_and_resumes_as_it_did_then(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())[name]
    helpers.assert_close(jaxlm.load(name)[0](IDS)[0, -1, :16], expected["logits"])
    if name == "imported":  # it has read no data, so it would get today's holdout, and with that other rows
        monkeypatch.setattr(progress, "migrate_progress", lambda values: {"data_rules": 2} | values)
    settings = AFTER_IMPORT if name == "imported" else {}
    run = jaxlm.train(None, settings | {"run_dir": name, "data.train": DATA[name]})
    assert list(helpers.logged(run, "train/loss").values()) == pytest.approx(expected["losses"], rel=1e-5)
