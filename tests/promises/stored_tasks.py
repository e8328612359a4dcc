"""The script that made `v1-tasks`, when it was run under the first release. The tests import its constants.

That folder holds runs on chats, on labelled texts and on a mixture, and an import of a PyTorch file.
"""

import contextlib
import json
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import jaxlm
from jaxlm.cli import main
from jaxlm.config import updated
from tests import helpers

FOLDER = Path(__file__).with_name("v1-tasks").resolve()
IDS = [[5, 25, 17, 9, 3, 27, 14, 8]]
DATA = {
    "chat": ["chats.jsonl"],
    "classification": ["reviews.tsv"],
    "mixture": ["first.txt@3", "second.txt@1"],
    "imported": ["first.txt"],
}
AFTER_IMPORT = {"data.seq_len": 16, "train.steps": 6, "log.every": 1, "sample.every": 0, "parallel.device_count": 1}


def write_data():
    texts = helpers.sentences(60)
    Path("first.txt").write_text("\n\n".join(texts))
    Path("second.txt").write_text("\n\n".join(helpers.sentences(60, seed=1)))
    Path("reviews.tsv").write_text("".join(f"{text[:30]}\t{len(text) % 2}\n" for text in texts))
    helpers.write_records(Path("chats.jsonl"), [{"prompt": text[:5], "completion": text[5:11]} for text in texts])
    turns = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    Path("chat.jinja").write_text(turns + "{{ 'a:' * add_generation_prompt }}")


def write_pytorch_file():
    sizes = {"vocab_size": 280, "hidden_size": 8, "intermediate_size": 12}
    model = helpers.torch_llama(**sizes, num_attention_heads=2, num_key_value_heads=1)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(2):
        model(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    content = {"model_state_dict": model.state_dict(), "optimizer_state_dict": optimizer.state_dict()}
    torch.save(content | {"config": model.config.to_dict()}, "last.pt")


def make():
    write_data()
    write_pytorch_file()
    helpers.bert_folder(Path("bert"), hidden_size=6, intermediate_size=8, num_hidden_layers=1)
    model = {"vocab_size": 280, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    model |= {"num_key_value_heads": 1, "initializer_range": 0.2}
    base = updated(helpers.small_config("first.txt"), {"model": model, "train.steps": 6})
    labelled = {"data.task": "classification", "data.labels": ["0=bad", "1=good"], "data.seq_len": 16}
    later = {"data.seq_len": 16, "train.batch_size": 4}
    settings = {
        "mixture": {"stages": [{"steps": 2}, {"steps": 2, "settings": later}, {"steps": 2}]},
        "chat": {"data.task": "chat", "data.chat_template": "chat.jinja", "init_from": "mixture"},
        "classification": labelled | {"init_from": "bert", "adapter": {"kind": "prompt", "length": 3}},
    }
    for name, own in settings.items():
        config = updated(base, own | {"data.train": DATA[name]})
        jaxlm.train(config, {"run_dir": name, "train.stop_at": 3})
        jaxlm.train(config, {"run_dir": f"{name}-unbroken"})
    assert main(["import", "last.pt", "imported", "--tokenizer", "mixture"]) == 0
    shutil.copytree("imported", "imported-unbroken")
    jaxlm.train(None, AFTER_IMPORT | {"run_dir": "imported-unbroken", "data.train": DATA["imported"]})

    expected = {}
    for name in DATA:
        expected[name] = {
            "logits": np.asarray(jaxlm.load(name)[0](IDS))[0, -1, :16].tolist(),
            "losses": list(helpers.logged(Path(f"{name}-unbroken"), "train/loss").values()),
        }
        shutil.copytree(name, FOLDER / name, ignore=shutil.ignore_patterns(".lock", "plot.png", "tensorboard"))
    for file in ("first.txt", "second.txt", "reviews.tsv", "chats.jsonl"):
        shutil.copy(file, FOLDER)
    (FOLDER / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    hide_this_machine()


def hide_this_machine():
    private = {str(Path.cwd()): "/elsewhere", sys.executable: "python", f'"{platform.node()}"': '"elsewhere"'}
    for file in FOLDER.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".log", ".txt") and not {"checkpoints", "base"} & set(file.parts):
            for old, new in private.items():
                file.write_text(file.read_text().replace(old, new))


if __name__ == "__main__":
    FOLDER.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        make()
