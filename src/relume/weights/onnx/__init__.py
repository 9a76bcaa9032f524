"""Writing a model as an ONNX graph. Needs the `onnx` extra, and no PyTorch."""
