"""The fused CPU engine: Python walks the plan, and C++ kernels run each step."""
