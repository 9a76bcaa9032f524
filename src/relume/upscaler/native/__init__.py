"""The upscaler on the CPU kernels of native/upscaler. Python owns their memory."""
