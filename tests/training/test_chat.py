import io
import json
import os
import pty
import subprocess
import sys

import pytest
import torch
import transformers

import jaxlm
from jaxlm import UserError
from jaxlm.cli import main
from tests import helpers

CHATS = [["the fox", "jumps over"], ["a dog", "sleeps", "and then", "12 日本語"], ["stone", "river"]]


def messages(texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.slow
def test_a_tuned_model_answers_and_stops_by_itself(config, tokenizer, tmp_path, capsys, monkeypatch):
    helpers.randomised(helpers.torch_llama(max_position_embeddings=96), 0.05).save_pretrained(tmp_path / "base")
    tokenizer.save(tmp_path / "base")
    file = helpers.write_records(tmp_path / "chats.jsonl", [{"messages": messages(chat)} for chat in CHATS])
    settings = {"init_from": str(tmp_path / "base"), "data": {"train": [str(file)], "task": "chat", "seq_len": 96}}
    with pytest.raises(UserError, match="no chat template"):
        jaxlm.train(config, settings)
    helpers.chat_tokenizer(tokenizer, tmp_path / "chatty")
    settings |= {"data.tokenizer": str(tmp_path / "chatty"), "train.steps": 150, "train.batch_size": 2}
    settings |= {"sample": {"every": 150, "prompts": ["stone"], "temperature": 0}, "validation.every": 0}
    run = jaxlm.train(config, settings | {"validation.at_start": True})
    assert "start from their old pieces: <|im_start|>, <|im_end|>" in capsys.readouterr().err
    assert helpers.read_jsonl(run / "samples.jsonl")[0]["text"] == "river"

    out = jaxlm.export(run, tmp_path / "out")
    model, theirs = helpers.load_in_transformers(out), transformers.AutoTokenizer.from_pretrained(out)
    nats = count = 0  # each conversation alone, so attention across the packed ones would show
    for chat in CHATS:
        for turn in range(1, len(chat), 2):
            asked = theirs.apply_chat_template(
                messages(chat[:turn]), add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
            ids, start = model.generate(**asked, max_new_tokens=30), asked["input_ids"].shape[1]
            assert theirs.decode(ids[0, start:]) == f"{chat[turn]}<|im_end|>"
            nats += torch.nn.functional.cross_entropy(
                model(ids).logits[0, start - 1 : -1], ids[0, start:], reduction="sum"
            ).item()
            count += ids.shape[1] - start
    assert helpers.logged(run, "val/train/loss")[150] == pytest.approx(nats / count, rel=1e-3)

    monkeypatch.setattr("sys.stdin", io.StringIO("a dog\n\nand then\n"))
    assert main(["generate", str(run), "--chat", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "sleeps\n12 日本語\n"
    assert main(["generate", str(out), "--chat", "--prompt", "stone", "--temperature", "0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"text": "river", "finish_reason": "stop"}.items()


@pytest.mark.slow
def test_a_template_from_a_file_goes_into_the_run(config, tmp_path):
    template = helpers.PLAIN_TEMPLATE
    (tmp_path / "mine.jinja").write_text(template, "utf-8-sig")
    file = helpers.write_records(tmp_path / "chats.jsonl", [{"prompt": "the", "completion": "fox"}])
    jaxlm.train(config, {"train.steps": 1, "run_dir": str(tmp_path / "base")})
    data = {"train": [str(file)], "task": "chat", "chat_template": str(tmp_path / "mine.jinja")}
    run = jaxlm.train(config, {"branch_from": str(tmp_path / "base"), "data": data, "train.steps": 2})
    assert jaxlm.load(run)[1].chat_template == template
    (tmp_path / "mine.jinja").write_text(f"-{template}")
    with pytest.raises(UserError, match="not the chat template"):
        jaxlm.train(None, {"run_dir": str(run), "train.steps": 3, "data.chat_template": data["chat_template"]})


def test_prepare_shows_examples_with_what_is_supervised_and_the_totals(config_file, tmp_path, capsys):
    (tmp_path / "mine.jinja").write_text(helpers.PLAIN_TEMPLATE)
    file = helpers.write_records(tmp_path / "chats.jsonl", [{"messages": messages([*"ab\x1bd"])}] * 3)
    flags = ["--data.task", "chat", "--data.train", str(file), "--data.chat-template", "mine.jinja", "--show", "2"]
    assert main(["prepare", "--config", config_file, *flags]) == 0
    out = capsys.readouterr().out
    shown = "15 tokens, 4 supervised\nu:a<|endoftext|>a:⟦b<|endoftext|>⟧u:\\x1b<|endoftext|>a:⟦d<|endoftext|>⟧"
    assert (f"Example 2: {shown}" in out, out.count("Example")) == (True, 2)
    assert "train: 3 documents, 45 tokens, 12 supervised" in out


@pytest.mark.slow
def test_a_typed_line_can_be_edited(tokenizer, tmp_path):
    helpers.torch_llama(vocab_size=322).save_pretrained(tmp_path)
    helpers.chat_tokenizer(tokenizer, tmp_path)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "jaxlm", "generate", tmp_path, "--chat", "--json", "--max-new-tokens", "1"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        seen = b""
        for awaited, typed in ((b"> ", b"fox\x01the \r"), (b"finish_reason", b"")):  # Ctrl-A goes to the start
            while awaited not in seen:
                seen += os.read(ours, 1024)
            os.write(ours, typed)
        process.kill()
    os.close(ours)
    assert b'"prompt": "the fox"' in seen
