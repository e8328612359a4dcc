"""Generation on a CPU, against transformers and llama.cpp."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import psutil

from benchmarks import limits
from benchmarks.processes import Contender, Lap, Work, in_fresh_process, race, require_torch, without_warmup
from benchmarks.table import Row
from jaxlm.config.sections import Sampling

_PROMPT = 16
_LONG_PROMPT = 1024


class _Model(NamedTuple):
    folder: Path
    """It holds the copies that the contenders load."""
    vocab_size: int
    context: int
    weight_bytes: int
    """What one step of decoding has to read."""
    flops_per_token: int


def compare(
    model: str = "HuggingFaceTB/SmolLM2-135M",
    new_tokens: int = 64,
    turns: int = 2,
    compiled_peer: bool = True,
    prefill_only: bool = False,
    precision: Literal["fp32", "bf16"] = "fp32",
) -> list[Row]:
    """Times whole calls, with their prompts and sampling: one sequence, 16, and a long prompt with one new token.

    Args:
        model: Any MODEL with a tokenizer.
        new_tokens: The tokens to generate for one sequence. Each of the 16 gets half as many.
        turns: The turns that each contender gets. A turn is one call that is not timed and two that are.
        compiled_peer: Also run transformers with a static cache and `torch.compile`, which takes minutes to start.
        prefill_only: Time only the long prompt.
        precision: The precision of jaxlm and transformers. llama.cpp runs in fp32.
    """
    require_torch()
    os.environ["JAX_PLATFORMS"] = "cpu"
    has_llama_cpp = shutil.which("llama-bench") is not None
    if not has_llama_cpp:
        print("llama.cpp is left out, as llama-bench is not on the PATH.", file=sys.stderr)
    dtype = "float32" if precision == "fp32" else "bfloat16"
    modes = ["eager", "compile"] if compiled_peer else ["eager"]

    with tempfile.TemporaryDirectory() as folder:
        exported = in_fresh_process(_export, model, Path(folder), has_llama_cpp)

        def measure(work: str, sequences: int, prompt_length: int, new: int, targets: dict[str, float]) -> Row:
            prompts = np.random.default_rng(0).integers(exported.vocab_size, size=(sequences, prompt_length)).tolist()
            shared = (exported.folder, prompts, Sampling(new, temperature=0.8, top_k=40, top_p=0.95))
            contenders = {"jaxlm": Contender(functools.partial(_jaxlm, *shared, precision))}
            for mode in modes:
                contenders[f"transformers, {mode}"] = Contender(functools.partial(_transformers, *shared, dtype, mode))
            if has_llama_cpp and "llama.cpp" in targets:
                contenders["llama.cpp"] = Contender(functools.partial(_llama_cpp, *shared))
            timings = race(contenders | {"matmul": limits.matmul(dtype), "memory": limits.BANDWIDTH}, turns)
            tokens = sequences * (new if new > 1 else prompt_length)  # a prefill's speed counts the prompt's tokens
            return Row(work, "tokens/s", _speeds(timings, exported, tokens, passes=new), targets)

        long = min(_LONG_PROMPT, exported.context - 1)
        prefill = measure(f"Prefill of {long:,} tokens, {dtype}", 1, long, 1, {"transformers": 1.1})
        if prefill_only:
            return [prefill]
        return [
            measure("Decoding one sequence", 1, _PROMPT, new_tokens, {"transformers": 2, "llama.cpp": 1.1}),
            measure("Decoding 16 sequences", 16, _PROMPT, new_tokens // 2, {"transformers": 1.3}),
            prefill,
        ]


def _speeds(timings: dict[str, list[Lap]], model: _Model, tokens: int, passes: int) -> dict[str, list[float]]:
    """Returns each contender's tokens/s, and the lower of the machine's two limits."""
    bounds = {
        "matmul limit": [lap.result / model.flops_per_token for lap in timings.pop("matmul")],
        "bandwidth limit": [lap.result / model.weight_bytes * tokens / passes for lap in timings.pop("memory")],
    }
    speeds = {}
    for name, laps in timings.items():
        if name == "llama.cpp":  # its result is the seconds by its own clock
            speeds[name] = [tokens / lap.result for lap in without_warmup(laps)]
        else:
            speeds[name] = [tokens / lap.seconds for lap in without_warmup(laps)]
    lower = min(bounds, key=lambda name: max(bounds[name]))
    return speeds | {lower: bounds[lower]}


def _export(ref: str, folder: Path, gguf: bool) -> _Model:
    import jaxlm
    from jaxlm.launch.costs import count_parameters

    model, _ = jaxlm.load(jaxlm.export(ref, folder / "hf", dtype="float32"))
    if gguf:
        jaxlm.export(ref, folder / "model.gguf", format="gguf", dtype="float32")
    config = model.config
    counts = count_parameters(model)
    in_layers = counts.total - counts.idle - counts.embeddings
    in_head = config.vocab_size * config.hidden_size
    weight_bytes = 4 * (in_layers + in_head)
    return _Model(folder, config.vocab_size, model.context, weight_bytes, flops_per_token=2 * in_layers)


def _jaxlm(folder: Path, prompts: list[list[int]], sampling: Sampling, precision: str) -> Work:
    import jaxlm
    from jaxlm.inference.decoding import decode

    model, _ = jaxlm.load(folder / "hf", precision=precision)
    return Work(lambda: len(list(decode(model, prompts, sampling, stop_ids=()))))


def _transformers(folder: Path, prompts: list[list[int]], sampling: Sampling, dtype: str, mode: str) -> Work:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf", dtype=dtype).eval()
    ids = torch.tensor(prompts)
    new = sampling.max_new_tokens
    settings = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
    settings |= {"do_sample": True, "min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
    if mode == "compile":
        eager = model.forward
        compiled = torch.compile(eager, dynamic=False)

        @functools.wraps(eager)
        def forward(**inputs: torch.Tensor) -> object:
            if new == 1 or inputs["input_ids"].shape[1] == 1:
                return compiled(**inputs)
            return eager(**inputs)  # a short prompt is not worth a compilation of its own

        model.forward = forward
    cache = "static" if mode == "compile" and new > 1 else None

    @torch.inference_mode()
    def step() -> float:
        return len(model.generate(ids, attention_mask=torch.ones_like(ids), cache_implementation=cache, **settings))

    return Work(step)


def _llama_cpp(folder: Path, prompts: list[list[int]], sampling: Sampling) -> Work:
    """A step returns the seconds by llama-bench's own clock, which leaves out loading. llama-bench does not sample."""
    sizes = f"{len(prompts[0])},{sampling.max_new_tokens}"
    threads = min(psutil.cpu_count(logical=False) or 1, os.cpu_count() or 1)
    command = ["llama-bench", "-m", str(folder / "model.gguf"), "-p", "0", "-n", "0", "-pg", sizes, "-ngl", "0"]
    command += ["-t", str(threads), "-r", "1", "-o", "json"]

    def step() -> float:
        output = subprocess.run(command, capture_output=True, check=True).stdout
        return json.loads(output)[0]["avg_ns"] / 1e9

    return Work(step)
