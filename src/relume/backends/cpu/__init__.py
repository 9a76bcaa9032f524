"""The `native` back end: fused C++ kernels for any CPU, without PyTorch."""
