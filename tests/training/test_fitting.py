"""The step fits the memory, or steps down by itself."""

import dataclasses
import json
import types

import jax
import pytest

import jaxlm
from jaxlm import UserError
from jaxlm.config import load_config, updated
from jaxlm.launch import devices as device_plan
from jaxlm.launch.devices import plan_devices
from jaxlm.losses.language_model import language_model_loss
from jaxlm.models.building import with_execution
from jaxlm.parallel.devices import compiled_bytes
from jaxlm.runs.progress import Progress
from jaxlm.training.out_of_memory import compile_to_fit, explain_out_of_memory, require_enough_memory
from jaxlm.training.step import TrainStep
from tests.helpers import logged


@pytest.mark.parametrize(
    ("gigabytes", "rows", "remat"), [(100, 4, False), (5, 2, False), (3.95, 4, True), (0.1, 1, True)]
)
def test_the_micro_batch_shrinks_to_fit_before_remat_is_used(monkeypatch, gigabytes, rows, remat):
    monkeypatch.setattr(device_plan, "free_memory", lambda devices: gigabytes * 1e9)
    settings = {"data.seq_len": 512, "parallel.device_count": 1, "train.precision": "fp32"}
    chosen = plan_devices(updated(load_config("smollm2_135m"), settings), Progress())
    assert (chosen.micro_batch_size, chosen.model.execution.remat) == (rows, remat)


def measure(config, rows):
    plan = plan_devices(updated(config, {"train.micro_batch_size": rows}), Progress())
    return compiled_bytes(TrainStep(config, plan).lower().compile())


def recorded_rows(run, step):
    return json.loads((run / f"checkpoints/{step}/progress/progress.json").read_text())["micro_batch_size"]


@pytest.fixture(scope="module")
def bytes_for_three_rows(base_config):
    return (measure(base_config, 2) + measure(base_config, 4)) / 2


@pytest.fixture
def room_for_two_rows(bytes_for_three_rows, monkeypatch):
    """Returns a function that shrinks the free memory.

    It also makes the planner's estimate far too low, so that only the compiled size shows what does not fit.
    """

    def shrink():
        monkeypatch.setattr(device_plan, "step_bytes", lambda *x, real=device_plan.step_bytes: real(*x) // 10)
        monkeypatch.setattr(device_plan, "free_memory", lambda devices: bytes_for_three_rows)

    return shrink


@pytest.mark.slow
def test_a_step_that_compiles_too_large_steps_down_before_step_1(config, trained_run, room_for_two_rows):
    room_for_two_rows()
    run = jaxlm.train(config)
    log = (run / "train.log").read_text()
    assert log.index("micro-batch of 2") < log.index("step 1/12")
    assert recorded_rows(run, 12) == 2
    assert logged(run, "train/loss") == pytest.approx(logged(trained_run, "train/loss"), rel=1e-4)


@pytest.mark.slow
def test_a_resume_with_less_memory_steps_down_and_then_keeps_that(config, room_for_two_rows, monkeypatch):
    assert recorded_rows(jaxlm.train(config, {"train.stop_at": 2}), 2) == 8
    room_for_two_rows()
    assert recorded_rows(jaxlm.train(config, {"train.stop_at": 4}), 4) == 2
    monkeypatch.setattr(device_plan, "free_memory", lambda devices: 10**12)
    assert recorded_rows(jaxlm.train(config, {"train.stop_at": 6}), 6) == 2


def test_a_resume_on_a_smaller_card_plans_anew_without_compiling():
    config = updated(load_config("smollm2_135m"), {"data.seq_len": 512, "parallel.device_count": 1})
    config = updated(config, {"train.precision": "fp32"})
    had = Progress(step=2, micro_batch_size=32, remat=False)
    assert [plan_devices(config, had, memory=room).micro_batch_size for room in (80e9, 5e9)] == [32, 2]


@pytest.mark.slow
def test_a_rollouts_step_steps_down_too(config, room_for_two_rows):
    class Echo:
        def rollout(self, run, batch):
            return batch

        def __call__(self, model, batch):
            return language_model_loss(model, batch)

    room_for_two_rows()
    assert recorded_rows(jaxlm.train(config, {"train.steps": 2}, objective=Echo()), 2) == 2


@pytest.mark.slow
def test_a_compiler_that_refuses_a_large_program_is_given_a_smaller(config):
    def compile_as_a_tpu(step):
        if step.plan.micro_batch_size > 2:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm")
        return step.lower().compile()

    step, _ = compile_to_fit(TrainStep(config, plan_devices(config, Progress())), compile_as_a_tpu)
    assert step.plan.micro_batch_size == 2


@pytest.mark.slow
def test_a_micro_batch_that_the_user_set_is_kept_and_an_accelerator_refuses_what_cannot_fit(config):
    config = updated(config, {"train.micro_batch_size": 4})
    first = TrainStep(config, plan_devices(config, Progress(), memory=1000))
    step, program = compile_to_fit(first, lambda step: step.lower().compile())
    assert (step.plan.micro_batch_size, step.plan.model.execution.remat) == (4, True)

    on_a_card = with_execution(step.plan.model, dataclasses.replace(step.plan.model.execution, on_cpu=False))
    stage = types.SimpleNamespace(config=config, plan=dataclasses.replace(step.plan, model=on_a_card))
    with (
        pytest.raises(UserError, match=r"(?s)GB.*--train\.micro-batch-size\D+4"),
        explain_out_of_memory(lambda: stage),
    ):
        require_enough_memory(stage.plan, program)


def test_the_last_resort_shrinks_the_loss_chunk_unless_it_was_given(monkeypatch, base_config):
    monkeypatch.setattr("jaxlm.models.execution._choose_loss_chunk", lambda *_: 4096)  # as on an accelerator

    def loss_chunk(memory, settings=None, **progress):
        config = updated(base_config, {"parallel.device_count": 1} | (settings or {}))
        return plan_devices(config, Progress(**progress), memory=memory).model.execution.loss_chunk

    assert loss_chunk(1e12) == 4096
    assert loss_chunk(1e3) == 512
    assert loss_chunk(1e3, {"kernels.loss_chunk": 1024}) == 1024
    assert loss_chunk(1e12, step=2, micro_batch_size=1, remat=True) == 512  # a resume rounds as the run did
