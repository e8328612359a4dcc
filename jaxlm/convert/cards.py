"""Writes the model card of an export, which says what the model was made from and what it was trained on."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from huggingface_hub import ModelCard, ModelCardData

from jaxlm.config import Config, ObjectiveConfig
from jaxlm.config.values import differences
from jaxlm.console import abridge
from jaxlm.convert.stored import Lineage, StoredModel
from jaxlm.data.readers.items import OWN_DATA
from jaxlm.runs.folder import RunFolder

_DATA_OF_TASK = {
    "text": "text",
    "tokenized": "tokenized examples",
    "chat": "chats",
    "classification": "labelled texts",
    "preference": "preference pairs",
}
_TEMPLATE = """\
---
{{ card_data }}
---

# {{ architecture }}, {{ layers }} layers of width {{ width }}

{{ history }}

The weights are {{ dtype }}, and the context is {{ context }} tokens.

```python
from transformers import pipeline

print(pipeline("{{ pipeline_tag }}", model="path/to/this/folder")({{ example }}))
```

"""


def write_card(model: StoredModel, architecture: str, dtype: str, folder: Path) -> None:
    config = model.config
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation" if config.causal else "fill-mask",
        tags=["jaxlm"],
        base_model=list(model.lineage.base_models) or None,
        datasets=list(model.lineage.data_sets) or None,
    )
    card = ModelCard.from_template(
        metadata,
        template_str=_TEMPLATE,
        architecture=architecture,
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        history=" ".join(model.lineage.sentences) or "Exported with jaxlm, from a model in memory.",
        dtype=dtype,
        context=f"{config.max_position_embeddings:,}",
        example=_example_input(model),
    )
    # `card.save` would fail on a source whose file name is not valid UTF-8.
    (folder / "README.md").write_bytes(card.content.encode(errors="replace"))


def describe_conversion(ref: str, is_on_hub: bool = False) -> Lineage:
    """Returns the lineage of a model that jaxlm has not trained."""
    if not is_on_hub:
        return Lineage((f"Converted with jaxlm from {quote_source(ref)}.",))
    hub_id = ref.partition("@")[0]
    return Lineage((f"Converted with jaxlm from `{hub_id}`.",), base_models=(hub_id,))


def describe_training(run: RunFolder, step: int) -> Lineage:
    config = run.config(step)
    progress = run.progress(step)
    hub_id = run.description().hub_base
    origin = config.init_from[0] if config.init_from else ""
    if progress.before_first_step:
        return describe_conversion(origin, is_on_hub=bool(hub_id))

    sentences = [
        _describe_start(config, origin, hub_id),
        f"It ran for {step:,} steps, in which jaxlm showed it {progress.tokens:,} tokens.",
    ]
    if config.objective != ObjectiveConfig():
        sentences.append(_describe_objective(config.objective))

    first_step = 0
    if config.branch_from:
        if isinstance(config.from_step, int):
            first_step = config.from_step
        parent = quote_source(config.branch_from)
        sentences.append(f"Up to step {first_step:,} it is the run {parent}, with that run's data.")
    stages = [config.in_stage(n) for n in range(progress.stage + 1) if sum(config.lengths[: n + 1]) > first_step]
    if stages:
        subject = "From there it" if first_step else "It"
        data = dict.fromkeys(map(_describe_data, stages))
        sentences.append(f"{subject} was trained on {', and then on '.join(data)}.")

    base_models: tuple[str, ...] = ()
    if hub_id and origin and not config.from_scratch:
        base_models = (hub_id,)
    return Lineage(tuple(sentences), base_models, _list_data_sets(stages))


def quote_source(ref: str) -> str:
    """Names a source as Markdown code. Only the last part of a path or URL is shown, as the rest may be private."""
    if ref == OWN_DATA:
        return "data passed in Python"
    if "://" in ref:
        name = PurePosixPath(urlsplit(ref).path).name
    elif ref.startswith("hf:"):  # the id of a data set on the Hub
        name = ref
    else:
        name = PurePosixPath(ref).name
    name = " ".join(name.split()) or "unnamed"
    if "`" not in name:
        return f"`{name}`"
    longest_run = max(map(len, re.findall("`+", name)))
    fence = "`" * (longest_run + 1)
    return f"{fence} {name} {fence}"


def _example_input(model: StoredModel) -> str:
    was_trained_on_chats = model.data is not None and model.data.has_turns
    if was_trained_on_chats and model.tokenizer and model.tokenizer.chat_template:
        return '[{"role": "user", "content": "Hello!"}]'
    return '"The"' if model.config.causal else '"The [MASK] is blue."'


def _describe_start(config: Config, origin: str, hub_id: str | None) -> str:
    if not origin:
        return "Trained from scratch with jaxlm."
    base = f"`{hub_id}`" if hub_id else quote_source(origin)
    if config.from_scratch:
        return f"Trained from scratch with jaxlm, in the architecture of {base}."
    if config.adapter.kind == "lora":
        return f"Fine-tuned from {base} with jaxlm, by LoRA of rank {config.adapter.rank}, which is merged in."
    return f"Fine-tuned from {base} with jaxlm."


def _describe_objective(objective: ObjectiveConfig) -> str:
    """Lists the settings that are not at their defaults, as in "kind `dpo`, beta 0.2"."""
    settings = []
    for name, (_, value) in differences(ObjectiveConfig(), objective).items():
        if isinstance(value, str):  # any text may be a private path, such as a teacher's
            value = quote_source(value.partition("@")[0])
        settings.append(f"{name} {value}")
    return f"Its objective had these settings: {', '.join(settings)}."


def _describe_data(stage: Config) -> str:
    sources = abridge([quote_source(source) for source in stage.data.train], most=10)
    return f"{_DATA_OF_TASK[stage.data.task]} from {sources}"


def _list_data_sets(stages: Sequence[Config]) -> tuple[str, ...]:
    hub_ids = []
    for stage in stages:
        for source in stage.data.train:
            match = re.match(r"hf:([\w.-]+(/[\w.-]+)?)", source)
            if match:
                hub_ids.append(match[1])
    return tuple(dict.fromkeys(hub_ids))
