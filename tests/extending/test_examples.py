import ast
import runpy
from pathlib import Path

import pytest

import jaxlm
from tests.helpers import logged

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_an_example_is_short_and_uses_the_public_interface_alone(file):
    source = file.read_text()
    assert len(source.splitlines()) < (150 if file.stem == "grpo" else 60)
    public = {"jaxlm": [*jaxlm.__all__, "nn"], "nn": jaxlm.nn.__all__}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in public:
            assert node.attr in public[node.value.id]
    assert "from jaxlm." not in source


@pytest.mark.slow
@pytest.mark.parametrize("file", [file for file in EXAMPLES if file.stem != "grpo"], ids=lambda file: file.stem)
def test_an_example_trains(file, config_file, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(file), config_file])
    runpy.run_path(str(file), run_name="__main__")
    run = Path("runs", file.stem)
    losses = logged(run, "val/holdout/loss")
    assert losses[max(losses)] < losses[min(losses)]
    if file.stem == "early_stopping":
        assert max(losses) == min(losses, key=losses.get) + 40 < 1000
        assert Path("exports/early_stopping/model.safetensors").exists()
