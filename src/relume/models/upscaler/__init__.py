"""The upscaler: DLSS 4.5's architecture, with open weights."""
