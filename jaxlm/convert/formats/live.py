"""Takes a model in memory for a stored one."""

import functools
import json
from collections.abc import Hashable, Mapping

import jax
import numpy as np
from flax import nnx

import bridge
from jaxlm.convert.adapters import apply_adapter, is_whole_weight
from jaxlm.convert.stored import Adapter, StoredModel, override_config
from jaxlm.errors import UserError
from jaxlm.models.adapters import LoraLinear, TokenRows
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import FROZEN_MODELS, build_model
from jaxlm.models.layers import Embedding, Linear
from jaxlm.models.weights import Adapting, weights_of


def open_live(model: LanguageModel, overrides: Mapping[str, object]) -> StoredModel:
    others = ("ensemble.", FROZEN_MODELS)
    arrays = {name: array for name, array in weights_of(model).items() if not name.startswith(others)}
    if any(isinstance(array, jax.ShapeDtypeStruct) for array in arrays.values()):
        raise UserError("This model has shapes and no values yet. Take one from jaxlm.load, or a callback's run.model.")
    adapting = {name: np.asarray(arrays[name]) for name in weights_of(model, Adapting)}
    arrays = {name: x for name, x in arrays.items() if name not in adapting or is_whole_weight(name)}
    tensors = bridge.LazyTensors({name: functools.partial(np.asarray, array) for name, array in arrays.items()})
    is_built_in = _describe_modules(model) == _describe_modules(build_model(model.config))
    stored = StoredModel(
        override_config(model.config, overrides),
        tokenizer=None,
        read=lambda: tensors,
        generation_config=json.loads(model.provenance.generation_config),
        data=model.provenance.data,
        own_model=None if is_built_in else "changed modules",
    )
    if not adapting:
        return stored
    scales = (module.scale for _, module in nnx.iter_modules(model) if isinstance(module, LoraLinear))
    return apply_adapter(stored, Adapter(adapting, next(scales, 1.0)), "in memory")


def _describe_modules(model: LanguageModel) -> dict[tuple[Hashable, ...], object]:
    """The class and the plain settings of each module, an adapter aside."""

    def describe(module: nnx.Module) -> object:
        if type(module) in (Linear, LoraLinear, Embedding, TokenRows):
            return "matrix"
        return type(module), {name: x for name, x in vars(module).items() if isinstance(x, int | float | str)}

    return {
        path: describe(module)
        for path, module in nnx.iter_modules(model)
        if path[:1] not in [("prompt",), ("ensemble",), ("frozen_models",)]
    }
