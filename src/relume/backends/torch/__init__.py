"""The readable reference, in plain PyTorch. Needs the `torch` extra."""
