"""A model's generation_config.json gives the sampling defaults in Python, on the command line and in the harness."""

import json
import shutil

import pytest
import torch
from lm_eval.api.instance import Instance

import jaxlm
from jaxlm.cli import main
from jaxlm.inference.harness import HarnessModel
from tests import helpers


@pytest.mark.parametrize("settings", [{"do_sample": False}, {"do_sample": True, "top_k": 1}], ids=str)
def test_the_generation_config_gives_the_defaults_as_in_transformers(hf_folder, tmp_path, capsys, settings):
    folder = shutil.copytree(hf_folder, tmp_path / "in")
    (folder / "generation_config.json").write_text(json.dumps(settings | {"repetition_penalty": 5.0}))
    model, tokenizer = jaxlm.load(folder)
    theirs = helpers.load_in_transformers(folder)
    ids = torch.tensor([tokenizer.encode("the fox")])

    def their_text(**options):
        return tokenizer.decode(theirs.generate(ids, max_new_tokens=30, **options)[0, ids.shape[1] :])

    def commands_text(*flags):
        assert main(["generate", str(folder), "--prompt", "the fox", "--max-new-tokens", "30", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["text"]

    expected = their_text()
    assert jaxlm.generate(model, tokenizer, "the fox", max_new_tokens=30) == expected
    request = Instance("generate_until", {}, ("the fox", {"max_gen_toks": 30}), 0)
    assert HarnessModel(model, tokenizer).generate_until([request]) == [expected]
    assert commands_text() == expected

    without_penalty = their_text(repetition_penalty=1.0)
    assert without_penalty != expected
    assert commands_text("--repetition-penalty", "1") == without_penalty
