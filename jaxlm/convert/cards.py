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
    "prompt": "its own answers to prompts",
    "raw_prompt": "its own answers to prompts",
}
_MODEL_TEMPLATE = """\
---
{{ card_data }}
---

# {{ title }}

{{ history }}

It is a `{{ architecture }}` with {{ layers }} of width {{ width }}, and a context of {{ context }} tokens.
The weights are {{ dtype }}{% if has_lora %}, and LoRA is merged into them{% endif %}.

```python
from transformers import pipeline

print(pipeline("{{ pipeline_tag }}", model="path/to/this/folder")({{ example }}))
```

"""
_ADAPTER_TEMPLATE = """\
---
{{ card_data }}
---

# {{ title }}

{{ history }}

This folder holds only {{ kind }}, in the format of PEFT. It needs the weights of {{ base }}.

```python
{% if loads_its_base -%}
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained("path/to/this/folder")
{% else -%}
from peft import PeftModel
from transformers import {{ auto_class }}

base = {{ auto_class }}.from_pretrained("{{ base_id }}")
model = PeftModel.from_pretrained(base, "path/to/this/folder")
{% endif -%}
```

"""


def write_card(model: StoredModel, title: str, architecture: str, dtype: str, folder: Path) -> None:
    config = model.config
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag=_pipeline_tag(model),
        tags=["jaxlm"],
        base_model=list(model.lineage.base_models) or None,
        datasets=list(model.lineage.data_sets) or None,
    )
    card = ModelCard.from_template(
        metadata,
        template_str=_MODEL_TEMPLATE,
        title=_quote_title(title),
        history=_describe_history(model),
        architecture=architecture,
        layers="1 layer" if config.num_hidden_layers == 1 else f"{config.num_hidden_layers} layers",
        width=config.hidden_size,
        context=f"{config.max_position_embeddings:,}",
        dtype=dtype,
        has_lora=model.adapter is not None,
        example=_example_input(model),
    )
    _save(card, folder)


def write_adapter_card(model: StoredModel, title: str, base: str | None, folder: Path) -> None:
    """`base` is the Hub id or the absolute path that the adapter's config names, if it names one."""
    is_lora = model.prompt is None
    hub_id = None
    base_name = "the model that it was trained on"
    if base and Path(base).is_absolute():
        base_name = quote_source(base)
    elif base:
        hub_id = base
        base_name = f"`{hub_id}`"
    metadata = ModelCardData(
        library_name="peft",
        pipeline_tag=_pipeline_tag(model),
        tags=["jaxlm", "lora" if is_lora else "prompt-tuning"],
        base_model=hub_id,
        datasets=list(model.lineage.data_sets) or None,
    )
    card = ModelCard.from_template(
        metadata,
        template_str=_ADAPTER_TEMPLATE,
        title=_quote_title(title),
        history=_describe_history(model),
        kind="a LoRA adapter" if is_lora else "a soft prompt",
        base=base_name,
        base_id=hub_id or "path/to/the/base",
        loads_its_base=base is not None and model.config.causal,
        auto_class="AutoModelForCausalLM" if model.config.causal else "AutoModelForMaskedLM",
    )
    _save(card, folder)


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


def _quote_title(title: str) -> str:
    """Returns a name such as `smol-1.7b_chat` as it is, and as code if Markdown could read something into it."""
    is_plain = re.fullmatch(r"[^\W_]+([ ._-][^\W_]+)*", title)
    return title if is_plain else quote_source(title)


def _save(card: ModelCard, folder: Path) -> None:
    # `card.save` would fail on a source whose file name is not valid UTF-8.
    (folder / "README.md").write_bytes(card.content.encode(errors="replace"))


def _pipeline_tag(model: StoredModel) -> str:
    return "text-generation" if model.config.causal else "fill-mask"


def _describe_history(model: StoredModel) -> str:
    return " ".join(model.lineage.sentences) or "Exported with jaxlm, from a model in memory."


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
        return f"Fine-tuned from {base} with jaxlm, by LoRA of rank {config.adapter.rank}."
    if config.adapter.kind == "prompt":
        return f"A soft prompt of {config.adapter.length} vectors, trained for {base} with jaxlm."
    return f"Fine-tuned from {base} with jaxlm."


def _describe_objective(objective: ObjectiveConfig) -> str:
    """Lists the settings that are not at their defaults, as in "kind `dpo`, beta 0.2"."""
    settings = []
    for name, (_, value) in differences(ObjectiveConfig(), objective).items():
        if name == "reward":
            value = ", ".join(map(quote_source, objective.reward_names))
        elif isinstance(value, str):  # any text may be a private path, such as a teacher's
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
