import dataclasses
import functools
import math
import re

import jax
import numpy as np
import pytest

from jaxlm.config import Config, OptimizerConfig, RouterConfig, updated
from jaxlm.data.batch import Batch
from jaxlm.launch.costs import count_parameters, step_bytes
from jaxlm.launch.devices import plan_devices
from jaxlm.models.decoder import Decoder
from jaxlm.models.execution import Execution, Workload
from jaxlm.models.layers import dropout
from jaxlm.models.weights import fresh_weights, roles_of
from jaxlm.optimizers.builtin import is_decayed
from jaxlm.parallel.devices import compiled_bytes as measure_compiled
from jaxlm.parallel.mesh import make_mesh
from jaxlm.runs.progress import Progress
from jaxlm.training.stage import DevicePlan
from jaxlm.training.step import TrainStep
from tests.helpers import one_layer_deepseek, random_ids

# Rows with 0, 0, 1, ... 24 targets: the first micro-batches have nothing to learn from.
WEIGHTS = (np.arange(24) < np.array([0, 0, 1, 3, 24, 7, 24, 11] * 2)[:, None]).astype(np.float32)
BATCH = Batch(random_ids(16, 24), random_ids(16, 24, seed=1), WEIGHTS)
ROUTER = RouterConfig(bias_rate=0.05, balance_loss=0.1, z_loss=0.1)
# With an eps of 1e-8, a gradient that is zero but for its rounding becomes an update of a good part of the rate.
ADAMW = OptimizerConfig(eps=1e-5)


def run(config, micro_batch, devices=1, fsdp=1, batch=BATCH, **execution):
    """Takes ten steps on one batch. Returns each one's loss and gradient norm, the compiled step and the state."""
    model = Decoder(config, Execution(**execution))
    mesh = make_mesh(jax.devices()[:devices], fsdp)
    described = TrainStep(Config(optimizer=ADAMW, router=ROUTER), DevicePlan(model, mesh, micro_batch))
    state = described.make_state(fresh_weights(model, 0.1, 0, described.shapes.weights))
    step = described.jitted.lower(state, batch, np.float32(0)).compile()
    history = []
    for _ in range(10):
        donated = state.params["embed_tokens.weight"]
        state, metrics = step(state, batch, np.float32(1e-2))
        assert donated.is_deleted()
        history.append((metrics["train/loss"], metrics["train/grad_norm"]))
    return np.array(history), step, state


@pytest.fixture(scope="module")
def models(base_config):
    llama = dataclasses.replace(base_config.model, num_hidden_layers=1)
    return {"llama": llama, "deepseek": one_layer_deepseek(base_config).model}


@pytest.fixture(scope="module")
def reference(models):
    """Returns a function that gives a family's history in fp32, on one device and in one micro-batch."""
    return functools.cache(lambda family: run(models[family], 16)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"micro_batch": 1, "loss_chunk": 10, "remat": True}),
        ("deepseek", {"micro_batch": 1, "experts": "batched"}),
        ("deepseek", {"micro_batch": 4, "remat": True, "experts": "dense"}),
    ],
)
def test_speed_settings_leave_loss_and_gradient_norm_alone(models, reference, family, settings):
    history, _, _ = run(models[family], **settings)
    np.testing.assert_allclose(history[:3], reference(family)[:3], rtol=1e-5)


def shapes_in(program, operations):
    """Returns the shapes of the results of these operations, in a compiled program's text."""
    shapes = []
    for results in re.findall(rf"= (.*?) (?:{operations})(?:-start)?\(", program):
        for sizes in re.findall(r"\[([\d,]*)\]", results):
            shapes.append(tuple(map(int, re.findall(r"\d+", sizes))))
    return shapes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fsdp", "rows", "by_layer"),
    [("deepseek", 1, 1, False), ("llama", 8, 2, False), ("deepseek", 4, 1, False), ("llama", 4, 1, True)],
)
def test_eight_devices_match_one_and_move_only_weights_and_gradients(models, reference, family, fsdp, rows, by_layer):
    history, step, state = run(models[family], rows, devices=8, fsdp=fsdp, gather_by_layer=by_layer)
    plain = reference(family)
    np.testing.assert_allclose(history[:3], plain[:3], rtol=1e-5)
    np.testing.assert_allclose(history, plain, rtol=1e-4)

    program = step.as_text()
    sizes = [weight.size for weight in state.params.values()]
    gathered = set(shapes_in(program, "all-gather|all-to-all|collective-permute"))
    assert gathered <= {weight.shape for weight in state.params.values()}
    assert bool(gathered) == bool(shapes_in(program, "reduce-scatter")) == (fsdp > 1)
    assert not re.search(r"s32\[16,24|\[16,24,|\[384[,\]]", program)  # not the whole batch, its states or its logits

    vectors = sum(x.size for x in state.weights.values() if x.ndim == 1)  # these are never split
    held = step.memory_analysis().argument_size_in_bytes
    assert 12 * sum(sizes) / fsdp <= held <= 12 * (sum(sizes) / fsdp + vectors) + 1000

    if fsdp == 1:  # two micro-batches, and each gradient is reduced once, after their loop
        assert sum(sizes) <= sum(map(math.prod, shapes_in(program, "all-reduce"))) < sum(sizes) + 50
        assert not shapes_in(program.partition("\nENTRY")[0], "all-reduce")


SHARDED = {"devices": 2, "fsdp": 2, "gather_by_layer": True, "remat": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "rounding", "settings"),
    [
        ("llama", "bfloat16", 2**-7, {}),
        ("deepseek", "bfloat16", 2**-7, SHARDED),
        ("llama", "float16", 2**-10, SHARDED),
        ("deepseek", "float16", 2**-10, {}),
    ],
)
def test_16_bits_follow_fp32_and_keep_fp32_state(models, reference, family, dtype, rounding, settings):
    history, _, state = run(models[family], 4, dtype=dtype, **settings)
    plain = reference(family)
    np.testing.assert_allclose(history[0], plain[0], rtol=rounding)  # the first step starts from equal weights
    np.testing.assert_allclose(history[:3, 0], plain[:3, 0], rtol=rounding)
    assert {x.dtype.name for x in jax.tree.leaves((state.params, state.optimizer.mu))} == {"float32"}


def test_norms_and_biases_are_not_decayed_unless_asked(base_config):
    roles = roles_of(Decoder(dataclasses.replace(base_config.model, attention_bias=True)))
    spared = {name for name, role in roles.items() if not is_decayed(OptimizerConfig(), name, role)}
    assert spared == {name for name in roles if "norm" in name or "bias" in name}
    assert all(is_decayed(OptimizerConfig(decay_norms_and_biases=True), *entry) for entry in roles.items())


def compiled_bytes(model, rows, length, devices=1):
    mesh = make_mesh(jax.devices()[:devices])
    ids = np.zeros((4, length), np.int32)
    step = TrainStep(Config(router=ROUTER), DevicePlan(model, mesh, rows))
    lowered = step.jitted.lower(step.shapes, Batch(ids, ids, ids.astype(np.float32)), np.float32(0))
    return lowered.compile().memory_analysis().temp_size_in_bytes + 12 * count_parameters(model).total


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layers"), [("llama", 4), ("deepseek", 4)])
def test_the_memory_estimate_bounds_the_compiled_step_and_remat_lowers_both(models, family, layers):
    sizes = {"hidden_size": 128, "intermediate_size": 352, "moe_intermediate_size": 160, "num_hidden_layers": layers}
    config = dataclasses.replace(models[family], **sizes)
    found = {}
    for remat in (False, True):
        model = Decoder(config, Execution(remat=remat))
        found[remat] = compiled_bytes(model, rows=2, length=512)
        assert (
            found[remat]
            <= step_bytes(model, 2, Workload(512, masked=False), fsdp=1, sums_gradients=True)
            < 2 * found[remat]
        )
    assert found[True] < 0.8 * found[False]


@pytest.mark.slow
def test_the_plan_allows_for_gradients_that_are_summed_over_devices_alone(base_config):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6}
    config = updated(base_config, {"model": sizes, "train.batch_size": 4, "parallel.device_count": 4})
    needed = compiled_bytes(Decoder(config.model, Execution()), rows=1, length=32, devices=4)
    assert plan_devices(config, Progress(), memory=needed / 0.88).model.execution.remat
    assert not plan_devices(config, Progress(), memory=1.5 * needed).model.execution.remat


@pytest.mark.slow
def test_gathering_by_layer_is_chosen_for_heavy_weights_and_holds_no_whole_gradients(base_config):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
    config = updated(base_config, {"model": sizes, "train.batch_size": 16, "train.micro_batch_size": 1})
    config = updated(config, {"parallel": {"device_count": 8, "fsdp": 8}})

    def peak(gather):
        plan = plan_devices(updated(config, {"parallel.fsdp_gather": gather}), Progress())
        return measure_compiled(TrainStep(config, plan).lower().compile())

    whole_gradients = 4 * count_parameters(Decoder(config.model, Execution())).total
    assert peak("auto") < peak("step") - 7 / 8 * whole_gradients
    assert not plan_devices(updated(config, {"data.seq_len": 2048}), Progress()).model.execution.gather_by_layer


@pytest.mark.slow
def test_a_layer_keeps_only_what_its_matmuls_give(base_config):
    def held(layers):
        config = dataclasses.replace(base_config.model, hidden_size=64, intermediate_size=256, num_hidden_layers=layers)
        model = Decoder(config, Execution())
        state_and_gradients = 16 * count_parameters(model).total
        return compiled_bytes(model, rows=4, length=256) - state_and_gradients

    numbers = (held(4) - held(2)) / 2 / (4 * 256) / 4  # for each layer and token
    assert numbers < 1.2 * (64 + (64 + 32 + 32) + 64 + 64 + 2 * 256)  # its input, q, k, v, attended, o, gate and up


@pytest.mark.slow
def test_dropout_follows_seed_step_and_row_however_the_batch_is_split(base_config):
    gpt = {"model_type": "gpt_rope", "num_key_value_heads": None, "tie_word_embeddings": False, "dropout": 0.3}
    config = dataclasses.replace(base_config.model, **gpt, num_hidden_layers=1)
    whole = run(config, 8, batch=BATCH.with_seeds(0, 5))[0][0]  # the first step, from equal weights
    np.testing.assert_allclose(run(config, 1, 4, batch=BATCH.with_seeds(0, 5), remat=True)[0][0], whole, rtol=1e-5)
    assert not np.allclose(run(config, 8, batch=BATCH.with_seeds(0, 6))[0][0], whole, rtol=1e-3)
    keys = jax.random.wrap_key_data(BATCH.with_seeds(0, 5).seeds)
    dropped = np.asarray(dropout(np.ones((16, 5000), np.float32), 0.3, keys))
    assert ((dropped == 0).mean(), dropped.mean()) == pytest.approx((0.3, 1), abs=0.01)
    assert len({row.tobytes() for row in dropped}) == 16
