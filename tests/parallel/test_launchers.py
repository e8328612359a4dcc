import os
import socket
import subprocess
from pathlib import Path

import pytest

from jaxlm import UserError
from jaxlm.config import ParallelConfig
from jaxlm.parallel import hosts
from jaxlm.parallel.launchers import choose_bind_address, find_cluster

SLURM = {"SLURM_JOB_ID": "4099", "SLURM_STEP_NODELIST": "gpu[007-009,012],other", "SLURM_STEP_NUM_NODES": "5"}
SLURM |= {"SLURM_STEP_NUM_TASKS": "5", "SLURM_PROCID": "3", "SLURM_LOCALID": "0"}
BY_GPU = SLURM | {"SLURM_STEP_NUM_TASKS": "40", "SLURM_LOCALID": "3", "SLURM_STEP_NODELIST": "r[2-3]n[01,05]"}
MPI = {
    f"OMPI_COMM_WORLD_{name}": x for name, x in {"SIZE": "4", "RANK": "3", "LOCAL_SIZE": "2", "LOCAL_RANK": "1"}.items()
}


@pytest.mark.parametrize(
    ("variables", "flags", "expected"),
    [
        ({}, {}, None),
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, {}, None),  # a batch script, with no srun
        (SLURM, {}, ("gpu007:61443", 5, 3, None)),
        (SLURM, {"host_count": 1}, None),
        (BY_GPU, {}, ("r2n01:61443", 40, 3, 3)),
        (BY_GPU | {"CUDA_VISIBLE_DEVICES": "3"}, {}, ("r2n01:61443", 40, 3, None)),
        (MPI | {"OMPI_MCA_orte_hnp_uri": "327680.0;tcp://10.0.0.1,10.1.0.1:34911"}, {}, ("10.0.0.1:61445", 4, 3, 1)),
        (MPI, {"coordinator": "head:9"}, ("head:9", 4, 3, 1)),
        ({}, {"coordinator": "head:9", "host_count": 2, "host_rank": 0}, ("head:9", 2, 0, None)),
    ],
)
def test_the_cluster_comes_from_flags_or_the_launcher(variables, flags, expected):
    assert find_cluster(ParallelConfig(**flags), variables) == expected


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        (MPI, {}, "--parallel.coordinator HOST:PORT"),
        ({}, {"coordinator": "head:9"}, "--parallel.host-count"),
        ({}, {"coordinator": "head:9", "host_count": 2}, "--parallel.host-rank.* 0 to 1"),
    ],
)
def test_half_a_cluster_is_refused(variables, flags, message):
    with pytest.raises(UserError, match=message):
        find_cluster(ParallelConfig(**flags), variables)


@pytest.mark.parametrize(
    ("srun", "restarts", "requeued"),
    [
        ("exit 0", 0, False),
        ("exit 1", 0, False),
        ("exit 2", 0, False),
        ("exit 143", 0, True),
        ("exit 75", 19, True),
        ("exit 75", 20, False),
        ("kill $PPID; exit 143", 0, False),
    ],
)
def test_the_slurm_script_requeues_what_is_worth_resuming(tmp_path, srun, restarts, requeued):
    for name, body in {"srun": srun, "scontrol": ""}.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\n{body}\n')
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
    script = Path(__file__).parents[2] / "scripts" / "train.sbatch"
    done = subprocess.run(["bash", script, "--config", "tiny"], env=variables, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["srun jaxlm train --config tiny", *["scontrol requeue 7"] * requeued]
    assert done.returncode == int(srun.split()[-1])
    assert {"#SBATCH --exclusive", "#SBATCH --mem=0"} <= set(script.read_text().splitlines())  # the whole node


@pytest.mark.parametrize(
    ("message", "lost"),
    [
        ("Gloo all-reduce failed: Connection closed by peer", True),
        ("NCCL operation failed: remote process exited or there was a network error", True),
        ("DEADLINE_EXCEEDED: Barrier timed out", True),
        ("NCCL operation failed: unhandled cuda error. Cuda failure 'out of memory'", False),
        ("UNAVAILABLE: CUDA-capable device(s) is/are busy or unavailable", False),
    ],
)
def test_only_a_broken_connection_counts_as_a_lost_host(message, lost):
    assert hosts._is_lost_connection(RuntimeError(message)) == lost


@pytest.mark.parametrize(
    ("addresses", "expected"),
    [
        (["127.0.0.1"], "127.0.0.1:7"),
        (["127.0.1.1", "fd00::5", "10.0.0.5"], "10.0.0.5:7"),
        (["fd00::5"], "[fd00::5]:7"),
    ],
)
def test_the_coordinator_listens_on_its_own_address_alone(monkeypatch, addresses, expected):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", (x, 0)) for x in addresses])
    assert choose_bind_address("node0:7") == expected
    addresses[:] = ["127.0.1.1"]
    with pytest.raises(UserError, match=r"127\.0\.1\.1"):
        choose_bind_address("node0:7")
