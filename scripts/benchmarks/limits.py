"""What the machine can do at best. Each limit runs as one more contender, so that it meets the same drift in speed."""

import functools
import time

import numpy as np

from benchmarks.processes import Contender, Work


def matmul(dtype: str) -> Contender:
    """Its result is FLOP/s."""
    return Contender(functools.partial(_matmul, dtype), huge_pages=True)


def _matmul(dtype: str) -> Work:
    import jax

    from jaxlm.parallel.devices import matmul_flops

    return Work(lambda: matmul_flops(jax.devices()[0], jax.numpy.dtype(dtype)))


def _bandwidth() -> Work:
    matrix = np.ones((2**17, 1024), np.float32)  # half a gigabyte, which no cache holds

    def once() -> float:
        start = time.perf_counter()
        matrix @ matrix[0]
        return matrix.nbytes / (time.perf_counter() - start)

    return Work(lambda: max(once() for _ in range(5)))


BANDWIDTH = Contender(_bandwidth, huge_pages=True)
"""Its result is bytes read in a second."""
