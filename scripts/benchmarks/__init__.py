"""The benchmarks, and their PyTorch peers.

Every contender's process imports all of these modules. So they import JAX only inside functions, or its memory would
count against PyTorch.
"""
