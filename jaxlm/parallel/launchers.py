"""Finds out how many processes a run has, which one this is, and where they meet: from flags, Slurm or Open MPI.

It reads only the settings and environment variables. `jax.distributed.initialize` can detect a cluster too, but:

- it gives each process one GPU, even if the process is alone on a node with eight;
- it does not know Open MPI 5, and it misreads a Slurm node list such as `r[2-3]n[01,05]`;
- it does not tell the coordinator's address beforehand, so the coordinator would listen on every interface.
"""

import ipaddress
import re
import socket
from collections.abc import Mapping
from typing import NamedTuple

from jaxlm.config import ParallelConfig
from jaxlm.errors import UserError

# The coordinator's port lies above Linux's ephemeral ports. It depends on the job's id, so that jobs can share a node.
_FIRST_PORT = 61440
_PORT_COUNT = 4096

ONE_TPU_HOST = (
    "This TPU slice has several hosts, and jaxlm runs on one TPU host only, because a slice's hosts share no disk for "
    "checkpoints. Use a slice with one host, such as a v5e-8 or a v6e-8."
)


class Cluster(NamedTuple):
    """The processes of a run. jaxlm calls each process a host, even if several of them share a machine."""

    coordinator: str
    """HOST:PORT of rank 0, like PyTorch's MASTER_ADDR and MASTER_PORT."""
    size: int
    rank: int
    local_device: int | None
    """The index of this process's GPU if there is one process per GPU. None means all the GPUs that it sees."""


def find_cluster(config: ParallelConfig, variables: Mapping[str, str]) -> Cluster | None:
    """Returns None for a single process. Settings take precedence over the launcher's environment variables."""
    # On one host of a larger TPU slice, JAX would wait for the other hosts for ever, without a message.
    if "," in variables.get("TPU_WORKER_HOSTNAMES", "") and variables.get("TPU_PROCESS_BOUNDS") != "1,1,1":
        raise UserError(ONE_TPU_HOST)

    no_launcher = Cluster(coordinator="", size=1, rank=-1, local_device=None)
    launched = _from_slurm(variables) or _from_open_mpi(variables) or no_launcher
    size = config.host_count or launched.size
    if size == 1:
        if config.host_count is None and (config.coordinator or config.host_rank):
            raise UserError("--parallel.coordinator and --parallel.host-rank need --parallel.host-count too.")
        return None

    coordinator = config.coordinator or launched.coordinator
    if not re.fullmatch(r".+:\d+", coordinator):
        raise UserError(f"{size} hosts need --parallel.coordinator HOST:PORT, with host 0's address and a free port.")
    rank = launched.rank if config.host_rank is None else config.host_rank
    if not 0 <= rank < size:
        raise UserError(f"Each of the {size} hosts needs its own --parallel.host-rank, from 0 to {size - 1}.")

    local_device = launched.local_device
    visible_gpus = variables.get("CUDA_VISIBLE_DEVICES")
    if visible_gpus is not None and "," not in visible_gpus:  # the launcher has already given this process one GPU
        local_device = None
    return Cluster(coordinator, size, rank, local_device)


def choose_bind_address(coordinator: str) -> str:
    """Returns the IP address and port on which host 0 listens.

    JAX's coordinator asks for no password, so it listens only on the address that the other hosts were given.
    """
    host, _, port = coordinator.rpartition(":")
    host = host.strip("[]")
    try:
        addresses = [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except OSError as error:
        raise UserError(f"The coordinator's name, {host}, is unknown here ({error}). Give its IP address.") from error

    external = [address for address in addresses if not ipaddress.ip_address(address).is_loopback]
    # Debian resolves a machine's own name to 127.0.1.1.
    if not external and "127.0.1.1" in addresses and host != "127.0.1.1":
        raise UserError(
            f"On the coordinator, {host} means 127.0.1.1, which other hosts cannot reach. "
            f"Give its address on their network, with --parallel.coordinator IP:{port}."
        )
    candidates = external or addresses
    ipv4 = [address for address in candidates if ":" not in address]
    if ipv4:
        return f"{ipv4[0]}:{port}"
    return f"[{candidates[0]}]:{port}"


def _from_slurm(variables: Mapping[str, str]) -> Cluster | None:
    """Reads the variables of `srun`. A command that a batch script runs without `srun` stays a single process."""
    size = int(variables.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1:
        return None
    # Each [range] is replaced by its first number: "gpu[007-009,012],other" becomes "gpu007,other".
    nodes = re.sub(r"\[(\d+)[^]]*]", r"\1", variables.get("SLURM_STEP_NODELIST", ""))
    first_node = nodes.partition(",")[0]
    port = _port_for_job(int(variables.get("SLURM_JOB_ID", 0)))
    one_per_node = size == int(variables.get("SLURM_STEP_NUM_NODES", size))
    local_device = None if one_per_node else int(variables["SLURM_LOCALID"])
    return Cluster(f"{first_node}:{port}", size, int(variables["SLURM_PROCID"]), local_device)


def _from_open_mpi(variables: Mapping[str, str]) -> Cluster | None:
    """Reads the variables of `mpirun`."""
    size = int(variables.get("OMPI_COMM_WORLD_SIZE", 1))
    if size == 1:
        return None
    # Open MPI 4 gives the address of mpirun, which is assumed to run on the machine of rank 0. Version 5 gives none.
    coordinator = ""
    mpirun = re.match(r"(?P<job>\d+)\.\d+;tcp://(?P<address>[\d.]+)", variables.get("OMPI_MCA_orte_hnp_uri", ""))
    if mpirun:
        job_id = int(mpirun["job"]) >> 16  # the low 16 bits are the same in every job
        coordinator = f"{mpirun['address']}:{_port_for_job(job_id)}"
    one_per_node = int(variables.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1)) == 1
    local_device = None if one_per_node else int(variables["OMPI_COMM_WORLD_LOCAL_RANK"])
    return Cluster(coordinator, size, int(variables["OMPI_COMM_WORLD_RANK"]), local_device)


def _port_for_job(job_id: int) -> int:
    return _FIRST_PORT + job_id % _PORT_COUNT
