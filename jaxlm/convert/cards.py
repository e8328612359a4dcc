"""A model card: what a model came from, and what it was trained on."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import yaml

from jaxlm.config import Config
from jaxlm.convert.stored import Lineage, StoredModel
from jaxlm.data.readers.items import OWN_DATA
from jaxlm.runs.folder import RunFolder

_TASKS = {"text": "text", "chat": "chats", "classification": "labelled texts", "preference": "preference pairs"}
_CARD = """\
---
{metadata}---

# {architecture}, {layers} layers of width {width}

{lineage}

The weights are {dtype}, and the context is {context:,} tokens.

```python
from transformers import pipeline

print(pipeline("{task}", model="path/to/this/folder")({example}))
```
"""


def write_card(model: StoredModel, architecture: str, dtype: str, folder: Path) -> None:
    config, lineage = model.config, model.lineage
    task = "text-generation" if config.causal else "fill-mask"
    example = '"The"' if config.causal else '"The [MASK] is blue."'
    if model.data and model.data.has_turns and model.tokenizer and model.tokenizer.chat_template:
        example = '[{"role": "user", "content": "Hello!"}]'
    metadata = {"library_name": "transformers", "pipeline_tag": task, "tags": ["jaxlm"]}
    on_the_hub = {"base_model": lineage.base_models, "datasets": lineage.data_sets}
    metadata |= {key: list(ids) for key, ids in on_the_hub.items() if ids}
    card = _CARD.format(
        metadata=yaml.safe_dump(metadata, sort_keys=False),
        architecture=architecture,
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        lineage=" ".join(lineage.sentences) or "Exported with jaxlm, from a model in memory.",
        dtype=dtype,
        context=config.max_position_embeddings,
        task=task,
        example=example,
    )
    (folder / "README.md").write_bytes(card.encode(errors="replace"))


def describe_conversion(ref: str, is_on_hub: bool = False) -> Lineage:
    name = ref.partition("@")[0]
    source = f"`{name}`" if is_on_hub else quote_source(ref)
    return Lineage((f"Converted with jaxlm from {source}.",), (name,) if is_on_hub else ())


def describe_training(run: RunFolder, step: int) -> Lineage:
    config, progress, hub_id = run.config(step), run.progress(step), run.description().hub_base
    origin = config.init_from[0] if config.init_from else ""
    if progress.untouched:
        return describe_conversion(origin, bool(hub_id))
    base = f"`{hub_id}`" if hub_id else quote_source(origin)
    if not origin or config.from_scratch:
        start, hub_id = "Trained from scratch with jaxlm" + (f", in the architecture of {base}" if origin else ""), None
    elif config.adapter.kind == "lora":
        start = f"Fine-tuned from {base} with jaxlm, by LoRA of rank {config.adapter.rank}, which is merged in"
    else:
        start = f"Fine-tuned from {base} with jaxlm"
    sentences = [f"{start}.", f"It ran for {step:,} steps, in which jaxlm showed it {progress.tokens:,} tokens."]
    if config.objective.kind == "dpo":
        sentences.append(f"Its objective was DPO, with the {config.objective.loss} loss.")
    if config.objective.kind == "distill":
        teacher = str(config.objective.teacher).partition("@")[0]
        sentences.append(f"It was distilled from {quote_source(teacher)}.")

    first = config.from_step if config.branch_from and isinstance(config.from_step, int) else 0
    if config.branch_from:
        sentences.append(
            f"Up to step {first:,} it is the run {quote_source(config.branch_from)}, with that run's data."
        )
    stages = [config.in_stage(n) for n in range(progress.stage + 1) if sum(config.lengths[: n + 1]) > first]
    data = dict.fromkeys(f"{_TASKS[stage.data.task]} from {_list_sources(stage.data.train)}" for stage in stages)
    sentences += [f"{'From there it' if first else 'It'} was trained on {', and then on '.join(data)}."] if data else []
    return Lineage(tuple(sentences), (hub_id,) if hub_id else (), _list_data_sets(stages))


def quote_source(ref: str) -> str:
    """As code, so that it stays text. Of a path or a URL only the last part is told, as the rest may be private."""
    if ref == OWN_DATA:
        return "data passed in Python"
    if not (ref.startswith("hf:") and not ref.startswith("hf://")):
        ref = PurePosixPath(urlsplit(ref).path if "://" in ref else ref).name or "unnamed"
    ref = " ".join(ref.split())
    fence = "`" * (max(map(len, re.findall("`+", ref)), default=0) + 1)
    return f"{fence} {ref} {fence}" if "`" in ref else f"`{ref}`"


def _list_sources(specs: Sequence[str]) -> str:
    more = f" and {len(specs) - 10} more" if specs[10:] else ""
    return ", ".join(map(quote_source, specs[:10])) + more


def _list_data_sets(stages: Sequence[Config]) -> tuple[str, ...]:
    found = (re.match(r"hf:([\w.-]+(/[\w.-]+)?)", spec) for stage in stages for spec in stage.data.train)
    return tuple(dict.fromkeys(match[1] for match in found if match))
