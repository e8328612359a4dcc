"""The benchmarks, and their PyTorch peers."""
