import ast
import math
import runpy
from pathlib import Path

import pytest

import jaxlm
from jaxlm.config import updated
from tests import helpers
from tests.helpers import logged

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_an_example_uses_the_public_interface_alone(file):
    source = file.read_text()
    public = {"jaxlm": [*jaxlm.__all__, "nn"], "nn": jaxlm.nn.__all__}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in public:
            assert node.attr in public[node.value.id]
    assert "from jaxlm." not in source


@pytest.mark.slow
@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_an_example_trains(file, config, tmp_path, monkeypatch):
    compiles_own_step = file.stem in ("own_attention", "own_loss", "own_optimizer", "own_recurrence", "own_rollout")
    if compiles_own_step:
        config = updated(config, {"model.num_hidden_layers": 1})
    monkeypatch.chdir(tmp_path)
    config_file = helpers.write_config(Path("small.py"), config)
    monkeypatch.setattr("sys.argv", [str(file), str(config_file)])
    runpy.run_path(str(file), run_name="__main__")
    run = Path("runs", file.stem)
    losses = logged(run, "val/holdout/loss")
    if file.stem == "own_rollout":  # it trains only on its own samples, and so learns nothing of the data
        assert min(logged(run, "train/grad_norm").values()) > 0
        assert min(losses.values()) > 0.95 * math.log(config.model.vocab_size)
    else:
        assert losses[max(losses)] < losses[min(losses)]
    if file.stem == "early_stopping":
        assert max(losses) == min(losses, key=losses.get) + 40 < 1000
        assert Path("exports/early_stopping/model.safetensors").exists()
