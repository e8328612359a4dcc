"""What the machine can do at best. Each limit runs as one more contender, so that it meets the same drift in speed."""

import time

import numpy as np

from benchmarks.processes import Contender, Work


def _matmul() -> Work:
    import jax

    from jaxlm.parallel.flops import matmul_flops

    return Work(lambda: matmul_flops(jax.devices()[0], np.dtype(np.float32)))


def _bandwidth() -> Work:
    matrix = np.ones((2**17, 1024), np.float32)  # half a gigabyte, which no cache holds

    def once() -> float:
        start = time.perf_counter()
        matrix @ matrix[0]
        return matrix.nbytes / (time.perf_counter() - start)

    return Work(lambda: max(once() for _ in range(5)))


MATMUL = Contender(_matmul, huge_pages=True)
"""Its result is FLOP/s."""
BANDWIDTH = Contender(_bandwidth, huge_pages=True)
"""Its result is bytes read in a second."""
