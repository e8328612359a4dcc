import os
import re
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from jaxlm import UserError
from jaxlm.cli import main
from jaxlm.config import ParallelConfig
from jaxlm.parallel import devices, environment
from jaxlm.parallel.devices import compute_dtype, free_memory, has_bf16, peak_memory, select_devices
from jaxlm.parallel.environment import configure_for_training
from jaxlm.parallel.launchers import find_cluster
from tests.helpers import accelerator


def test_bf16_is_known_from_ampere_on():
    assert [has_bf16(accelerator(x)) for x in ("7.5", "8.0", "12.0", "gfx942", None)] == [False, True, True, True, True]
    with pytest.raises(UserError, match=r"bf16.*card"):
        compute_dtype("bf16", accelerator("7.5"))


@pytest.mark.parametrize(("capability", "warns"), [("6.0", True), ("7.0", True), ("7.5", False), ("gfx942", False)])
def test_a_card_before_turing_gets_a_warning(capability, warns, monkeypatch, said):
    monkeypatch.setattr(jax, "devices", lambda *_: [accelerator(capability)])
    select_devices(ParallelConfig())
    assert ("Turing" in said()) == warns


def test_a_tpu_slice_of_several_hosts_is_refused(monkeypatch):
    with pytest.raises(UserError, match="slice"):
        find_cluster(ParallelConfig(), {"TPU_WORKER_HOSTNAMES": "first,second"})
    assert find_cluster(ParallelConfig(), {"TPU_WORKER_HOSTNAMES": "localhost"}) is None

    chips = [accelerator(), accelerator()]
    chips[1].process_index = 1
    monkeypatch.setattr(jax, "devices", lambda *_: chips)
    with pytest.raises(UserError, match="slice"):
        select_devices(ParallelConfig())


def test_a_tpus_peak_includes_what_programs_reserve():
    stats = {"peak_bytes_in_use": 3, "peak_bytes_reserved": 4}
    assert peak_memory(types.SimpleNamespace(memory_stats=lambda: stats)) == 7


@pytest.mark.parametrize(
    ("kind", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA L4", 121),
        ("TPU v5 lite", 197),
        ("NVIDIA RTX A1000", 7),
        ("NVIDIA L40S", 7),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 7),
    ],
)
def test_a_card_is_known_by_whole_words_or_else_timed(kind, tflops, monkeypatch):
    monkeypatch.setattr(devices, "_matmul_flops_once", lambda *_: 7e12)
    card = types.SimpleNamespace(platform="gpu", device_kind=kind, process_index=0)
    assert devices.peak_flops([card], np.dtype(jnp.bfloat16)) == tflops * 1e12


@pytest.mark.parametrize(("preallocate", "pool", "free"), [("", 72, 70), ("", 50, 48), ("false", 3, 70)])
def test_free_memory_is_the_pool_that_jax_got_or_may_grow(preallocate, pool, free, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", preallocate)
    stats = {"bytes_limit": 72, "pool_bytes": pool, "bytes_in_use": 2}
    assert free_memory([types.SimpleNamespace(platform="cpu", memory_stats=lambda: stats)]) == free


@pytest.mark.parametrize("own", [{}, {"XLA_CLIENT_MEM_FRACTION": "0.5"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}])
def test_training_takes_most_of_a_card_unless_told_otherwise(own):
    with mock.patch.dict(os.environ, own, clear=True):
        configure_for_training()
        assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == (0.5 if own else 0.9)


@pytest.mark.parametrize(
    ("version", "has_cuda", "own", "expected"),
    [
        ("0.10.2", True, "--own", "--own --xla_backend_extra_options=-nvptx-allow-ftz-atomics"),
        ("0.10.2", True, "--xla_backend_extra_options=-own", "--xla_backend_extra_options=-own"),
        ("0.10.2", False, "--own", "--own"),
        ("0.11.2", True, "--own", "--own"),
    ],
)
def test_a_jax_with_a_slow_scatter_gets_its_atomic_add_back(version, has_cuda, own, expected):
    with (
        mock.patch.dict(os.environ, {"XLA_FLAGS": own}),
        mock.patch.object(environment.importlib.util, "find_spec", return_value=has_cuda),
        mock.patch.object(environment.importlib.metadata, "version", return_value=version),
    ):
        configure_for_training()
        assert os.environ["XLA_FLAGS"] == expected


def test_a_missing_tpu_names_what_to_install():
    with pytest.raises(UserError, match=r"-m pip install 'jax\[tpu\]'"):
        select_devices(ParallelConfig(device="tpu"))


def test_an_unused_gpu_gets_a_warning(tmp_path, monkeypatch, said):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA L4\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert len(select_devices(ParallelConfig())) == 8
    assert re.search("WARNING: .*NVIDIA L4", said())


@pytest.mark.parametrize(
    "command", [["generate", "--prompt", "the"], ["evaluate", "--data", "builtin", "--limit", "1"]]
)
def test_a_command_beside_a_run_takes_the_device_named_and_preallocates_nothing(command, trained_run, capsys):
    with mock.patch.dict(os.environ):
        os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
        assert main([command[0], str(trained_run), *command[1:], "--device", "gpu"]) == 2
        assert re.search("Error: .*gpu", capsys.readouterr().err)
        assert generate_pjrt_gpu_plugin_options()["preallocate"] is False


def test_a_model_runs_on_the_cpu_when_asked(trained_run, capsys):
    assert main(["generate", str(trained_run), "--prompt", "the", "--max-new-tokens", "2", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.startswith("the")
