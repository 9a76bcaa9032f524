"""Fused kernels for NVIDIA and AMD GPUs. Needs the `gpu` extra."""
