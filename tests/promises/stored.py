"""Makes the stored runs of the current format version, for test_stored.py.

Run `python -m tests.promises.stored` once for each new version. The folders that it writes are never changed.
"""

import contextlib
import json
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxlm
from jaxlm.config import updated
from jaxlm.data.cache import TokenCache
from jaxlm.data.readers.documents import Reading
from jaxlm.data.readers.files import DataFile
from jaxlm.files import cache_root
from jaxlm.runs.folder import CHECKSUMS, write_checksums
from jaxlm.runs.migration import FORMAT_VERSION
from tests import helpers

IDS = [[5, 250, 17, 99, 3, 270, 41, 8]]
STOP = 3


def cached_tokens(folder, tokenizer, content, version=FORMAT_VERSION):
    """Reads a text through the token cache in `folder`, and returns its ids.

    The text is in memory because the cache key of a real file includes its change time, which git does not keep.
    """
    part = [Reading(DataFile("text.txt", "unchanged", content=content, rules=max(version, 2)))]
    chunks = TokenCache(str(folder), tokenizer).chunks(part)
    return np.concatenate([np.load(chunk.path) for chunk in chunks]).tolist()


def make(target):
    text = Path("text.txt")
    text.write_text("\n\n".join(helpers.sentences(60)))
    model = {"vocab_size": 280, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    llama = updated(
        helpers.small_config(text),
        {"model": model | {"num_key_value_heads": 1, "initializer_range": 0.2}, "train.steps": 6, "data.seq_len": 16},
    )
    stages = [{"steps": 2}, {"steps": 4, "settings": {"optimizer.lr": 5e-3}}]
    configs = {
        "llama": llama,
        "deepseek": updated(helpers.small_deepseek(llama), {"optimizer.kind": "muon", "stages": stages}),
        "lora": updated(llama, {"init_from": ["llama"], "adapter": {"kind": "lora", "rank": 2}}),
    }
    expected = {}
    for name, config in configs.items():
        run = jaxlm.train(config, {"run_dir": name, "train.stop_at": STOP})
        unbroken = jaxlm.train(config, {"run_dir": f"{name}-unbroken"})
        expected[name] = {
            "logits": np.asarray(jaxlm.load(run)[0](IDS))[0, -1, :16].tolist(),
            "losses": list(helpers.logged(unbroken, "train/loss").values()),
        }
        shutil.copytree(run, target / name, ignore=shutil.ignore_patterns(".lock", "plot.png", "tensorboard"))
    cached_tokens(target / "tokens", jaxlm.load("llama")[1], text.read_bytes())
    shutil.copy(text, target)
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    remove_traces_of_this_machine(target)


def remove_traces_of_this_machine(target):
    private = {str(Path.cwd()): "/elsewhere", sys.executable: "python", f'"{platform.node()}"': '"elsewhere"'}
    private[str(cache_root())] = "/elsewhere/cache"
    for file in target.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".log", ".txt"):
            for old, new in private.items():
                file.write_text(file.read_text().replace(old, new))
    for listing in list(target.rglob(CHECKSUMS)):
        listing.unlink()
        write_checksums(listing.parent)


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"v{FORMAT_VERSION}").resolve()
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        make(folder)
