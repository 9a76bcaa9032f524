"""Scoring an upscaler on held-out clips, beside Lanczos and plain accumulation."""
