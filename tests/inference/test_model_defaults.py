"""What a model's own files say about generation."""

import json
import shutil

import pytest
import torch
from lm_eval.api.instance import Instance

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.inference.generation import Conversation
from jaxlm.inference.harness import HarnessModel
from tests import helpers
from tests.chats import TIDE, turns


@pytest.mark.parametrize("settings", [{"do_sample": False}, {"do_sample": True, "top_k": 1}], ids=str)
def test_the_generation_config_gives_the_defaults_as_in_transformers(hf_folder, tmp_path, capsys, settings):
    folder = shutil.copytree(hf_folder, tmp_path / "in")
    (folder / "generation_config.json").write_text(json.dumps(settings | {"repetition_penalty": 5.0}))
    (model, tokenizer), theirs = jaxlm.load(folder), helpers.load_in_transformers(folder)
    ids = torch.tensor([tokenizer.encode("the fox")])
    expected, plain = (
        tokenizer.decode(theirs.generate(ids, max_new_tokens=30, **options)[0, ids.shape[1] :])
        for options in ({}, {"repetition_penalty": 1.0})
    )
    assert expected != plain
    assert jaxlm.generate(model, tokenizer, "the fox", max_new_tokens=30) == expected
    request = Instance("generate_until", {}, ("the fox", {"max_gen_toks": 30}), 0)
    assert HarnessModel(model, tokenizer).generate_until([request]) == [expected]
    for flags, text in (([], expected), (["--repetition-penalty", "1"], plain)):
        assert main(["generate", str(folder), "--prompt", "the fox", "--max-new-tokens", "30", "--json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["text"] == text


def test_what_the_template_would_not_tell_the_model_is_refused(hf_folder):
    model, tokenizer = jaxlm.load(hf_folder)
    tokenizer = tokenizer.with_chat_template(
        helpers.PLAIN_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    )
    with pytest.raises(UserError, match="leaves out the text of a system message"):
        jaxlm.generate(model, tokenizer, [{"role": "system", "content": "Be brief."}, *turns("a")])
    with pytest.raises(UserError, match="leaves out the text of a system message"):
        Conversation(model, tokenizer, "Be brief.")
    with pytest.raises(UserError, match="leaves out tools"):
        jaxlm.generate(model, tokenizer, turns("a"), tools=[TIDE])
