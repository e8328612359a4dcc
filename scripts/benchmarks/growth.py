"""How the time to prepare chats, and to resume a run, grows from a usual size to ten times that size."""

import json
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jaxlm
from jaxlm.config import Config, load_config, updated
from jaxlm.launch.prepare import prepare

_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ 'assistant: ' * add_generation_prompt }}"
)


def measure() -> None:
    """Times preparing chats and resuming a run, at a usual size and at ten times that size."""
    logging.getLogger("jaxlm").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = updated(load_config("tiny"), {"run_dir": folder / "run", "sample.every": 0, "train.steps": 9})
        jaxlm.train(config, {"train.stop_at": 1}, configure_process=False)
        cases: dict[str, tuple[int, Callable[[int], float]]] = {
            "Conversations of 4 turns": (20_000, lambda size: _time_chats(config, folder, size, 4, 2048)),
            "Turns in each of 20 conversations": (200, lambda size: _time_chats(config, folder, 20, size, 2**17)),
            "Lines of metrics before a resume": (10_000, lambda size: _time_resume(config, folder / "run", size)),
        }
        for case, (usual, seconds) in cases.items():
            seconds(2)  # a warm-up, which does the imports
            small = seconds(usual)
            large = seconds(10 * usual)
            print(f"{case}: {usual:,} take {small:.1f} s, and {10 * usual:,} take {large:.1f} s")


def _time_chats(config: Config, folder: Path, count: int, turns: int, seq_len: int) -> float:
    (folder / "chat.jinja").write_text(_TEMPLATE)
    with (folder / "chats.jsonl").open("w") as file:
        for index in range(count):
            messages = []
            for turn in range(turns):
                role = "assistant" if turn % 2 else "user"
                repeats = 1 + (index + turn) % 7
                messages.append({"role": role, "content": "the function returns " * repeats})
            print(json.dumps({"messages": messages}), file=file)
    data = {"task": "chat", "train": file.name, "chat_template": folder / "chat.jinja", "tokenizer": folder / "run"}
    settings = {"data": data, "data.seq_len": seq_len, "model.max_position_embeddings": seq_len}
    start = time.perf_counter()
    prepare(config, settings, shard=0, shards=1)
    return time.perf_counter() - start


def _time_resume(config: Config, run: Path, lines: int) -> float:
    """Times a resume for one more step, with its validation, its checkpoint and the closing plot."""
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    (run / "metrics.jsonl").write_text(f"{json.dumps(records[0])}\n" * lines)
    start = time.perf_counter()
    jaxlm.train(config, {"train.stop_at": records[-1]["step"] + 1}, configure_process=False)
    return time.perf_counter() - start
