"""Training on chats, from the file of conversations to a model that answers in transformers."""

import io
import json
import re

import pytest
import torch
import transformers

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from tests import helpers
from tests.chats import turns

CHATS = [["the fox", "jumps over"], ["a dog", "sleeps", "and then", "12 日本語"], ["stone", "river"]]


@pytest.mark.slow
def test_a_tuned_model_answers_and_stops_by_itself(config, tokenizer, tmp_path, capsys, monkeypatch):
    helpers.randomised(helpers.torch_llama(max_position_embeddings=96), 0.05).save_pretrained(tmp_path / "base")
    tokenizer.save(tmp_path / "base")
    file = helpers.write_records(tmp_path / "chats.jsonl", [{"messages": turns(*chat)} for chat in CHATS])
    settings = {"init_from": str(tmp_path / "base"), "data": {"train": [str(file)], "task": "chat", "seq_len": 96}}
    with pytest.raises(UserError, match=r"--data\.chat-template"):
        jaxlm.train(config, settings)
    helpers.chat_tokenizer(tokenizer, tmp_path / "chatty")
    settings |= {"data.tokenizer": str(tmp_path / "chatty"), "train.steps": 150, "train.batch_size": 2}
    settings |= {"sample": {"every": 150, "prompts": ["stone"], "temperature": 0}, "validation.every": 0}
    run = jaxlm.train(config, settings | {"validation.at_start": True})
    assert "<|im_start|>, <|im_end|>" in capsys.readouterr().err
    assert helpers.read_jsonl(run / "samples.jsonl")[0]["text"] == "river"

    out = jaxlm.export(run, tmp_path / "out")
    model = helpers.load_in_transformers(out)
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    losses = []  # each conversation is scored alone, so attention between packed conversations would show
    for chat in CHATS:
        for turn in range(1, len(chat), 2):
            prompt = theirs.apply_chat_template(
                turns(*chat[:turn]), add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
            start = prompt["input_ids"].shape[1]
            ids = model.generate(**prompt, max_new_tokens=30)
            assert theirs.decode(ids[0, start:]) == f"{chat[turn]}<|im_end|>"
            logits = model(ids).logits[0, start - 1 : -1]
            losses += torch.nn.functional.cross_entropy(logits, ids[0, start:], reduction="none").tolist()
    assert helpers.logged(run, "val/train/loss")[150] == pytest.approx(sum(losses) / len(losses), rel=1e-3)

    monkeypatch.setattr("sys.stdin", io.StringIO("a dog\n\nand then\n"))
    assert main(["generate", str(run), "--chat", "--one-conversation", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "sleeps\n12 日本語\n"
    assert main(["generate", str(out), "--chat", "--prompt", "stone", "--temperature", "0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"text": "river", "finish_reason": "stop"}.items()


@pytest.mark.slow
def test_a_template_from_a_file_goes_into_the_run(config, trained_run, tmp_path):
    template = helpers.PLAIN_TEMPLATE
    (tmp_path / "mine.jinja").write_text(template, "utf-8-sig")
    file = helpers.write_records(tmp_path / "chats.jsonl", [{"prompt": "the", "completion": "fox"}])
    data = {"train": [str(file)], "task": "chat", "chat_template": str(tmp_path / "mine.jinja")}
    run = jaxlm.train(config, {"branch_from": str(trained_run), "data": data, "train.steps": 13})
    assert jaxlm.load(run)[1].chat_template == template
    (tmp_path / "mine.jinja").write_text(f"-{template}")
    with pytest.raises(UserError, match=r"mine\.jinja"):
        jaxlm.train(None, {"run_dir": str(run), "train.steps": 14, "data.chat_template": data["chat_template"]})


def test_prepare_shows_examples_with_what_is_supervised_and_the_totals(config_file, tmp_path, capsys):
    (tmp_path / "mine.jinja").write_text(helpers.PLAIN_TEMPLATE)
    file = helpers.write_records(tmp_path / "chats.jsonl", [{"messages": turns("a", "b", "\x1b", "d")}] * 3)
    flags = ["--data.task", "chat", "--data.train", str(file), "--data.chat-template", "mine.jinja", "--show", "2"]
    assert main(["prepare", "--config", config_file, *flags]) == 0
    out = capsys.readouterr().out
    assert out.count("u:a<|endoftext|>a:⟦b<|endoftext|>⟧u:\\x1b<|endoftext|>a:⟦d<|endoftext|>⟧") == 2
    assert re.findall(r"\d+", out.splitlines()[-1]) == ["3", "45", "12"]  # documents, tokens and supervised tokens
