"""The containers in which NVIDIA and other projects keep the renderer's weights."""
