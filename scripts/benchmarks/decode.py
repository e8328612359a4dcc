"""Generation on a CPU, against transformers and llama.cpp."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal

import numpy as np
import psutil

from benchmarks import limits
from benchmarks.processes import Contender, Work, in_fresh_process, race, require_torch, steady
from benchmarks.table import Row
from jaxlm.config.sections import Sampling

_PROMPT, _LONG_PROMPT = 16, 1024


def compare(
    model: str = "HuggingFaceTB/SmolLM2-135M",
    new_tokens: int = 64,
    turns: int = 2,
    compiled_peer: bool = True,
    prefill_only: bool = False,
    precision: Literal["fp32", "bf16"] = "fp32",
) -> list[Row]:
    """Times whole calls, prompt and sampling included: one sequence, 16, and a long prompt with one new token.

    Args:
        model: Any MODEL with a tokenizer.
        new_tokens: For one sequence. Each of the 16 gets half as many.
        turns: Of each contender. A turn is one call that is not timed and two that are.
        compiled_peer: Also run transformers with a static cache and `torch.compile`, which takes minutes to start.
        prefill_only: Leave out the two rows of decoding.
        precision: Of jaxlm and transformers. llama.cpp runs in fp32.
    """
    require_torch()
    os.environ["JAX_PLATFORMS"] = "cpu"
    if not (llama := shutil.which("llama-bench")):
        print("llama.cpp is left out, as llama-bench is not on the PATH.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        vocab, context, weight_bytes, flops = in_fresh_process(_prepare, model, folder, bool(llama))
        long = min(_LONG_PROMPT, context - 1)
        dtype = "float32" if precision == "fp32" else "bfloat16"

        def row(work: str, rows: int, length: int, new: int, targets: dict[str, float]) -> Row:
            prompts = np.random.default_rng(0).integers(vocab, size=(rows, length)).tolist()
            given, tokens = (folder, prompts, Sampling(new, 0.8, 40, 0.95)), rows * (new if new > 1 else length)
            contenders = {"jaxlm": Contender(functools.partial(_jaxlm, *given, precision))}
            for peer in ["eager", "compile"] if compiled_peer else ["eager"]:
                build = functools.partial(_transformers, *given, dtype, peer)
                contenders[f"transformers, {peer}"] = Contender(build)
            if llama and "llama.cpp" in targets:
                contenders["llama.cpp"] = Contender(functools.partial(_llama_cpp, *given))
            laps = race(contenders | {"matmul": limits.matmul(dtype), "memory": limits.BANDWIDTH}, turns)
            bounds = {
                "matmul limit": [lap.result / flops for lap in laps.pop("matmul")],
                "bandwidth limit": [lap.result / weight_bytes * tokens / new for lap in laps.pop("memory")],
            }
            speeds = {
                name: [tokens / (lap.result if name == "llama.cpp" else lap.seconds) for lap in steady(own)]
                for name, own in laps.items()
            }
            lower = min(bounds, key=lambda name: max(bounds[name]))
            return Row(work, "tokens/s", speeds | {lower: bounds[lower]}, targets)

        prefill = row(f"Prefill of {long:,} tokens, {dtype}", 1, long, 1, {"transformers": 1.1})
        if prefill_only:
            return [prefill]
        return [
            row("Decoding one sequence", 1, _PROMPT, new_tokens, {"transformers": 2, "llama.cpp": 1.1}),
            row("Decoding 16 sequences", 16, _PROMPT, new_tokens // 2, {"transformers": 1.3}),
            prefill,
        ]


def _prepare(ref: str, folder: Path, gguf: bool) -> tuple[int, int, int, int]:
    """Writes the copies that the contenders load. Returns the vocabulary, the context, and a token's least cost."""
    import jaxlm
    from jaxlm.launch.costs import count_parameters

    model, _ = jaxlm.load(jaxlm.export(ref, folder / "hf", dtype="float32"))
    if gguf:
        jaxlm.export(ref, folder / "model.gguf", format="gguf", dtype="float32")
    config, counts = model.config, count_parameters(model)
    in_layers = counts.total - counts.idle - counts.embeddings
    return config.vocab_size, model.context, 4 * (in_layers + config.vocab_size * config.hidden_size), 2 * in_layers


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
    ids, new = torch.tensor(prompts), sampling.max_new_tokens
    settings = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
    settings |= {"do_sample": True, "min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
    if mode == "compile":
        eager, fast = model.forward, torch.compile(model.forward, dynamic=False)

        @functools.wraps(eager)
        def forward(**inputs: torch.Tensor) -> object:  # a short prompt is not worth a compilation of its own
            return (fast if new == 1 or inputs["input_ids"].shape[1] == 1 else eager)(**inputs)

        model.forward = forward
    cache = "static" if mode == "compile" and new > 1 else None

    @torch.inference_mode()
    def step() -> float:
        return len(model.generate(ids, attention_mask=torch.ones_like(ids), cache_implementation=cache, **settings))

    return Work(step)


def _llama_cpp(folder: Path, prompts: list[list[int]], sampling: Sampling) -> Work:
    """Its own clock, which leaves out loading. It does not sample."""
    sizes = f"{len(prompts[0])},{sampling.max_new_tokens}"
    threads = min(psutil.cpu_count(logical=False) or 1, os.cpu_count() or 1)
    command = ["llama-bench", "-m", str(folder / "model.gguf"), "-p", "0", "-n", "0", "-pg", sizes, "-ngl", "0"]
    command += ["-t", str(threads), "-r", "1", "-o", "json"]
    return Work(lambda: json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ns"] / 1e9)
