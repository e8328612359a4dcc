"""Reads from flags, Slurm or Open MPI how many processes a run has, and which this is. It probes nothing."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from jaxlm.config import ParallelConfig
from jaxlm.errors import UserError

# Above Linux's own range. The job's number chooses one, so that jobs can share a node.
_FIRST_PORT, _PORTS = 61440, 4096

ONE_TPU_HOST = (
    "This TPU slice has several hosts, and jaxlm runs on one TPU host only: a slice's hosts share no disk for "
    "checkpoints. Use a slice with one host, such as a v5e-8 or a v6e-8."
)


class Cluster(NamedTuple):
    coordinator: str
    size: int
    rank: int
    local_device: int | None
    """This process's GPU, if it shares its machine's GPUs with others. None: all that it sees."""


def find_cluster(config: ParallelConfig, variables: Mapping[str, str]) -> Cluster | None:
    """None for a single process. Flags win over the launcher's variables."""
    # Started on one host of a slice, JAX would wait for the others without a word.
    if "," in variables.get("TPU_WORKER_HOSTNAMES", "") and variables.get("TPU_PROCESS_BOUNDS") != "1,1,1":
        raise UserError(ONE_TPU_HOST)
    found = _slurm(variables) or _open_mpi(variables) or Cluster("", 1, -1, None)
    count = config.host_count or found.size
    if count == 1:
        if config.host_count is None and (config.coordinator or config.host_rank):
            raise UserError("--parallel.coordinator and --parallel.host-rank need --parallel.host-count too.")
        return None
    coordinator = config.coordinator or found.coordinator
    rank = found.rank if config.host_rank is None else config.host_rank
    if not re.fullmatch(r".+:\d+", coordinator):
        raise UserError(f"{count} hosts need --parallel.coordinator HOST:PORT, with host 0's address and a free port.")
    if not 0 <= rank < count:
        raise UserError(f"Each of the {count} hosts needs its own --parallel.host-rank, from 0 to {count - 1}.")
    bound = "," not in variables.get("CUDA_VISIBLE_DEVICES", ",")  # the launcher has given it one GPU already
    return Cluster(coordinator, count, rank, None if bound else found.local_device)


def _slurm(variables: Mapping[str, str]) -> Cluster | None:
    """Only `srun` sets these, so a command that a batch script runs by itself stays a single process."""
    count = int(variables.get("SLURM_STEP_NUM_TASKS", 1))
    if count == 1:
        return None
    first = re.sub(r"\[(\d+)[^]]*]", r"\1", variables.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
    alone = count == int(variables.get("SLURM_STEP_NUM_NODES", count))
    address = f"{first}:{_FIRST_PORT + int(variables.get('SLURM_JOB_ID', 0)) % _PORTS}"
    return Cluster(address, count, int(variables["SLURM_PROCID"]), None if alone else int(variables["SLURM_LOCALID"]))


def _open_mpi(variables: Mapping[str, str]) -> Cluster | None:
    """Version 4 names the machine of mpirun, which is taken for rank 0's. Version 5 names none."""
    count = int(variables.get("OMPI_COMM_WORLD_SIZE", 1))
    if count == 1:
        return None
    here, address = int(variables.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1)), ""
    if found := re.match(r"(\d+)\.\d+;tcp://([\d.]+)", variables.get("OMPI_MCA_orte_hnp_uri", "")):
        address = f"{found[2]}:{_FIRST_PORT + (int(found[1]) >> 16) % _PORTS}"
    local = int(variables["OMPI_COMM_WORLD_LOCAL_RANK"]) if here > 1 else None
    return Cluster(address, count, int(variables["OMPI_COMM_WORLD_RANK"]), local)
