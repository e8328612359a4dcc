import dataclasses
import json
import re
import types

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config import load_config, updated
from jaxlm.launch import devices as device_plan
from jaxlm.launch.devices import plan_devices
from jaxlm.parallel import devices
from jaxlm.runs.progress import Progress
from jaxlm.training.step import TrainStep
from tests import helpers

CPU = types.SimpleNamespace(platform="cpu")
T4, H100, TPU = helpers.accelerator("7.5"), helpers.accelerator("9.0"), helpers.accelerator()
BEGUN = Progress(step=3, positions={"data": 24})


@pytest.fixture
def cpu_flags(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_CPU_INFO", tmp_path / "cpuinfo")
    return lambda flags: (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: fpu {flags} sse\n")


@pytest.mark.parametrize(
    ("device", "flags", "width", "progress", "expected"),
    [
        (CPU, "avx512_bf16", 576, Progress(), "bf16"),
        (CPU, "avx512_bf16", 96, Progress(), "fp32"),
        (CPU, "avx512f", 576, Progress(), "fp32"),
        (H100, "", 96, Progress(), "bf16"),
        (TPU, "", 96, Progress(), "bf16"),
        (T4, "avx512_bf16", 576, Progress(), "fp16"),
        (CPU, "avx512_bf16", 576, Progress(step=3), "bf16"),  # imported
        (CPU, "avx512_bf16", 576, BEGUN, "fp32"),  # by a release that kept no record
        (H100, "", 576, BEGUN, "bf16"),
        (H100, "", 576, dataclasses.replace(BEGUN, precision="fp32"), "fp32"),
        (CPU, "avx512f", 576, dataclasses.replace(BEGUN, precision="bf16"), "bf16"),
        (T4, "", 576, dataclasses.replace(BEGUN, precision="bf16"), "fp16"),
        (T4, "", 576, dataclasses.replace(BEGUN, precision="fp32"), "fp32"),
        (H100, "", 576, dataclasses.replace(BEGUN, precision="fp16"), "fp16"),
    ],
)
def test_auto_is_the_runs_own_precision_or_else_the_faster(
    base_config, cpu_flags, device, flags, width, progress, expected
):
    cpu_flags(flags)
    config = updated(base_config, {"model.hidden_size": width})
    assert device_plan.choose_precision(config, progress, device, [config.model]) == expected
    typed = updated(config, {"train.precision": "fp32"})
    assert device_plan.choose_precision(typed, progress, device, [config.model]) == "fp32"


def test_gemma_stays_in_fp32_without_bf16_even_as_a_teacher(base_config):
    gemma = load_config("gemma3_270m").model
    assert device_plan.choose_precision(base_config, Progress(), T4, [base_config.model, gemma]) == "fp32"
    assert device_plan.choose_precision(base_config, Progress(), H100, [gemma]) == "bf16"


def test_pythia_is_kept_out_of_bf16(base_config, cpu_flags):
    cpu_flags("avx512_bf16")
    config = updated(base_config, {"model": {"model_type": "gpt_neox", "hidden_size": 768}})

    chosen = [device_plan.choose_precision(config, Progress(), device, [config.model]) for device in (H100, TPU, CPU)]
    assert chosen == ["fp16", "fp32", "fp32"]


@pytest.mark.slow
def test_a_bf16_run_keeps_its_bits_on_another_cpu_and_in_a_later_stage(config, cpu_flags, monkeypatch, tmp_path):
    monkeypatch.setattr(device_plan, "CPU_BF16_WIDTH", 32)
    stages = [{"steps": 3}, {"steps": 2, "settings": {"train.batch_size": 4}}]
    config = updated(config, {"stages": stages, "train.steps": 5, "sample.every": 5})
    cpu_flags("avx512_bf16")
    unbroken = jaxlm.train(config, {"run_dir": str(tmp_path / "unbroken")})
    jaxlm.train(config, {"train.stop_at": 2})
    assert jaxlm.load(unbroken, precision="auto")[0].execution.dtype == "float32"
    cpu_flags("avx2")
    run = jaxlm.train(config)
    helpers.assert_same_bits(helpers.stored_weights(run), helpers.stored_weights(unbroken))
    assert json.loads((run / "checkpoints/5/progress/progress.json").read_text())["precision"] == "bf16"
    assert helpers.read_jsonl(run / "samples.jsonl")[-1]["step"] == 5


@pytest.mark.slow
@pytest.mark.parametrize("experts", [None, "loop"])
def test_every_matmul_of_a_bf16_step_has_the_form_that_a_cpu_runs_in_bf16(base_config, experts):
    config = helpers.small_deepseek(base_config) if experts else base_config
    config = updated(config, {"train.precision": "bf16", "model.num_hidden_layers": 2})
    plan = plan_devices(config, Progress())
    program = TrainStep(config, plan).lower().compile().as_text()
    dtype_of = dict(re.findall(r"(%\S+) = (\w+)\[", program))
    rope_table = f"{config.data.seq_len},{config.model.rotary_size // 2}"
    forms = [
        (dtype_of[left], dtype_of[right], result, int(axis) == shape.count(","))
        for result, shape, left, right, axis, rest in re.findall(
            r"= (\w+)\[([\d,]*)\]\S* dot\((%\S+), (%\S+)\).*lhs_contracting_dims=\{(\d)\}(.*)", program
        )
        if "te,ne->tn" not in rest and shape != rope_table  # the router is fp32
    ]
    assert len(forms) > 30
    assert set(forms) == {("bf16", "bf16", "f32", True)}


@pytest.mark.slow
def test_the_gradients_of_a_bf16_model_follow_those_in_fp32(hf_folder):
    def gradients(name):
        model = jaxlm.load(hf_folder, precision=name)[0]
        loss = lambda model: -jax.nn.log_softmax(model(helpers.random_ids(2, 40)))[..., 7].mean()  # noqa: E731
        return jax.tree.leaves(jax.grad(loss)(model))

    for narrow, wide in zip(gradients("bf16"), gradients("fp32"), strict=True):
        assert np.linalg.norm(narrow - wide) < 0.05 * np.linalg.norm(wide)
