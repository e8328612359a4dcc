"""Writes a Hugging Face folder."""

import dataclasses
from pathlib import Path

import bridge
from jaxlm.checkpoints.stored import StoredModel
from jaxlm.files import json_bytes

_MODEL_CARD = """\
---
library_name: transformers
pipeline_tag: {task}
tags:
- jaxlm
---

# {architecture}, {layers} layers of width {width}

{origin} The weights are {dtype}, and the context is {context:,} tokens.

```python
from transformers import pipeline

print(pipeline("{task}", model="path/to/this/folder")("{example}"))
```
"""


def write_hf(model: StoredModel, folder: Path) -> None:
    config = dataclasses.asdict(model.config)
    tensors = bridge.tensors_to_hf(weights := model.read(), config)
    folder.mkdir()
    bridge.write_safetensors(tensors, folder)
    hf_config = bridge.config_to_hf(config, weights["norm.weight"].dtype.name)
    (folder / "config.json").write_bytes(json_bytes(hf_config))

    generation = {key: value for key, value in hf_config.items() if key.endswith("_token_id") and value is not None}
    kept = {key: value for key, value in model.generation_config.items() if key != "_from_model_config"}
    (folder / "generation_config.json").write_bytes(json_bytes(kept | generation))
    if model.tokenizer is not None:
        model.tokenizer.save(folder)
    card = _MODEL_CARD.format(
        architecture=hf_config["architectures"][0],
        layers=model.config.num_hidden_layers,
        width=model.config.hidden_size,
        task="text-generation" if model.config.causal else "fill-mask",
        example="The" if model.config.causal else "The [MASK] is blue.",
        origin=model.origin,
        dtype=hf_config["dtype"],
        context=model.config.max_position_embeddings,
    )
    (folder / "README.md").write_bytes(card.encode())
