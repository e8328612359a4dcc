"""Measures the machine's peak FLOP/s and memory bandwidth.

Each runs as one more contender of a race, so that a drift in the machine's speed affects it as it does the others.
"""

import functools
import time

import numpy as np

from benchmarks.processes import Contender, Work


def matmul(dtype: str) -> Contender:
    """A contender whose result is FLOP/s."""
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
"""A contender whose result is the bytes read in a second."""
