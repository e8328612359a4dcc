import os
import types

import pytest

from jaxlm import UserError
from jaxlm.config import ParallelConfig
from jaxlm.console import show_logs
from jaxlm.parallel.devices import compute_dtype, select_devices


def gpu(capability):
    return types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="card")


def test_bf16_is_used_from_ampere_on():
    assert [compute_dtype("auto", gpu(x)).name for x in ("7.5", "8.0", "12.0")] == ["float32", "bfloat16", "bfloat16"]
    assert compute_dtype("fp32", gpu("9.0")).name == "float32"
    assert compute_dtype("auto", select_devices(ParallelConfig())[0]).name == "float32"
    with pytest.raises(UserError, match="which the card lacks"):
        compute_dtype("bf16", gpu("7.5"))


def test_an_unused_gpu_gets_a_warning(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA L4\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    show_logs()
    assert len(select_devices(ParallelConfig())) == 8
    assert "Warning: Running on the CPU, although this machine has an NVIDIA L4" in capsys.readouterr().err
