"""Runs that keep their layers stacked, against unrolled runs, which the other tests compare with PyTorch."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlm
from jaxlm.config import updated
from jaxlm.launch.costs import restacking_bytes
from jaxlm.launch.devices import plan_devices
from jaxlm.losses.language_model import language_model_loss
from jaxlm.models.building import with_execution
from jaxlm.models.execution import Execution
from jaxlm.models.weights import fresh_weights, weights_of
from jaxlm.runs.folder import RunFolder
from jaxlm.runs.progress import Progress
from jaxlm.training import out_of_memory
from jaxlm.training.step import TrainStep
from tests import helpers
from tests.helpers import logged

SHORT = {"train.steps": 4, "checkpoint.every": 2, "validation.every": 2, "optimizer.lr": 1e-3}
UP = "layers.{}.mlp.up_proj.weight"


def scanned_step(config, layers, optimizer=None):
    config = updated(config, {"model.num_hidden_layers": layers, "train.layers": "scan"})
    return TrainStep(config, plan_devices(config, Progress()), optimizer=optimizer)


@pytest.mark.parametrize("settings", [{}, {"adapter.kind": "lora"}, {"optimizer.kind": "muon"}], ids=str)
def test_a_deeper_model_has_no_more_operations_to_compile(base_config, settings):
    def count_operations(layers):
        return scanned_step(updated(base_config, settings), layers).lower().as_text().count(" = ")

    assert count_operations(9) == count_operations(3)


def test_stacking_loses_nothing_and_leaves_no_second_copy(base_config):
    step = scanned_step(base_config, 3)
    weights = fresh_weights(step.plan.model, 0.1, 0, step.shapes.weights)
    expected = {name: np.array(weight) for name, weight in weights.items()}
    state = step.make_state(weights)
    stack = state.params[UP.format(0)]
    np.testing.assert_array_equal(stack, [expected[UP.format(index)] for index in range(3)])
    assert weights[UP.format(1)].is_deleted()

    unstacked = state.unstacked()
    helpers.assert_same_bits(unstacked.weights, expected)
    assert unstacked.optimizer.mu.keys() == expected.keys()
    assert stack.is_deleted()


def test_an_accelerator_leaves_room_for_exactly_the_stacks(base_config):
    step = scanned_step(updated(base_config, {"adapter.kind": "lora"}), 3)
    first_names = {names[0] for names in step.stacks.groups}
    state = step.stacked_shapes
    trees = (state.arrays, state.optimizer.mu, state.optimizer.nu)
    stack_bytes = sum(4 * like.size for tree in trees for name, like in tree.items() if name in first_names)

    def reserve(fsdp=1, **execution):
        return restacking_bytes(with_execution(step.plan.model, Execution(**execution)), fsdp)

    assert reserve(on_cpu=False, scan_layers=True) == stack_bytes > 0
    assert reserve(on_cpu=False, scan_layers=True, fsdp=2) == reserve(on_cpu=False) == reserve(scan_layers=True) == 0


def test_a_users_optimizer_gets_every_weight_under_its_own_name(base_config):
    def optimizer(lr):
        return optax.masked(optax.sgd(lr), lambda params: seen.append(set(params)) or True)

    seen = []
    step = scanned_step(base_config, 3, optimizer)
    step.lower()
    assert seen
    assert all(names == step.shapes.params.keys() for names in seen)


def assert_scan_changes_nothing(config, **code):
    """Compares what a scanned and an unrolled run store and log. A resume of the scanned one has to be exact."""
    runs = {}
    for layers in ("scan", "unroll"):
        settings = {"train.layers": layers, "run_dir": f"{config.run_dir}-{layers}"}
        runs[layers] = jaxlm.train(config, settings, **code)

    def stored(run):
        return [helpers.saved(RunFolder(run), 4, item) for item in ("params", "buffers", "optimizer")]

    jax.tree.map(helpers.assert_close, stored(runs["scan"]), stored(runs["unroll"]))
    names = {name for record in helpers.read_jsonl(runs["unroll"] / "metrics.jsonl") for name in record}
    for name in names:
        if name.endswith("/loss") or "_norm" in name:
            assert logged(runs["scan"], name) == pytest.approx(logged(runs["unroll"], name), rel=1e-4)

    helpers.copy_at_step(runs["scan"], 2, config.run_dir)
    resumed = jaxlm.train(None, {"run_dir": config.run_dir}, **code)
    jax.tree.map(np.testing.assert_array_equal, stored(resumed), stored(runs["scan"]))
    return runs


@pytest.mark.slow
def test_decay_freezing_and_stages_treat_each_layer_as_they_are_told(config):
    stages = [{"steps": 2}, {"steps": 2, "settings": {"train.freeze": ["layers.0.*"]}}]
    optimizer = {"weight_decay": 10, "no_decay": [UP.format(1)]}
    settings = {"model.num_hidden_layers": 3, "optimizer": optimizer, "stages": stages, "log.layer_norms": True}
    assert_scan_changes_nothing(updated(config, SHORT | settings | {"parallel.device_count": 2}))


@pytest.mark.slow
def test_experts_under_muon(config):
    config = updated(helpers.small_deepseek(config), {"model.num_hidden_layers": 3, "optimizer.kind": "muon"})
    assert_scan_changes_nothing(updated(config, SHORT))


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_dpo_does_not_compile_its_reference_again_after_a_save(config, hf_folder, tmp_path, adapter, compiled):
    pairs = [{"prompt": text[:7], "chosen": " fox", "rejected": " stone"} for text in helpers.sentences(100)]
    data = {"task": "preference", "train": [helpers.write_records(tmp_path / "pairs.jsonl", pairs)]}
    settings = {"init_from": hf_folder, "objective.kind": "dpo", "adapter.kind": adapter, "data": data}
    config = updated(config, SHORT | settings)
    counts = {}
    for layers in ("scan", "unroll"):
        compiled.clear()
        jaxlm.train(config, {"train.layers": layers, "run_dir": tmp_path / layers})
        counts[layers] = compiled.count("jit(sum_over_rows)")
    assert 0 < counts["scan"] == counts["unroll"]
    assert_scan_changes_nothing(config)


@pytest.mark.slow
def test_an_objective_and_a_callback_can_read_single_weights(config):
    def penalize_one_layer(model, batch):
        sums = language_model_loss(model, batch)
        return sums._replace(loss=sums.loss + 100 * jnp.square(model.layers[1].mlp.up_proj.weight[...]).sum())

    def keep_weights(run):
        seen[str(run.folder.path), run.step] = weights_of(run.model)

    seen = {}
    code = {"objective": penalize_one_layer, "callbacks": [jaxlm.every(1, keep_weights)]}
    scanned = assert_scan_changes_nothing(updated(config, SHORT), **code)["scan"]
    helpers.assert_same_bits(seen[str(scanned), 2], helpers.stored_weights(scanned, 2))


@pytest.mark.slow
def test_a_step_that_gives_up_its_scan_for_memory_unstacks_the_state(config, trained_run, monkeypatch):
    monkeypatch.setattr("jaxlm.launch.devices._MIN_LAYERS_TO_SCAN", 2)
    sizes = iter([2**60])
    monkeypatch.setattr(out_of_memory, "compiled_bytes", lambda program: next(sizes, 0))
    run = jaxlm.train(config)
    assert "Stepping down to a micro-batch of 8" in (run / "train.log").read_text()
    helpers.assert_same_run(run, trained_run)


@pytest.mark.slow
def test_the_search_for_a_nan_works_on_stacks(config):
    def root_of_weights(model, batch):
        sums = language_model_loss(model, batch)
        return sums._replace(loss=sums.loss + jnp.sqrt(model.layers[1].mlp.up_proj.weight[...]).sum())

    with pytest.raises(jaxlm.UserError, match=r"(?s)Step 1 .*`sqrt`.*root_of_weights"):
        jaxlm.train(config, {"train.layers": "scan", "debug.nans": True}, objective=root_of_weights)


@pytest.mark.slow
def test_a_finished_run_leaves_no_compiled_validation_behind(config):
    """The programs live as long as their plan. Each holds memory maps, and a process that runs out of those crashes."""
    plans = []
    keep_plan = jaxlm.every(1, lambda run: plans.append(weakref.ref(run.stage.plan)))
    jaxlm.train(config, {"train.steps": 1}, callbacks=[keep_plan])
    gc.collect()
    assert [plan() for plan in plans] == [None]
