"""Reads and writes safetensors files, and reads PyTorch files, without torch."""
