"""Relume: an open neural renderer. Only the names in `__all__` are public."""

from relume.backends.base import Engine
from relume.backends.select import create_engine, to_module
from relume.errors import RelumeError
from relume.jobs.api import Result, render_file, upscale_file
from relume.models.base import Model
from relume.models.registry import load_model
from relume.pipeline.blocks import block_outputs
from relume.pipeline.controls import Controls, load_preset, save_preset
from relume.pipeline.renderer import Renderer
from relume.pipeline.upscaler import Upscaler

__all__ = [
    "Controls",
    "Engine",
    "Model",
    "RelumeError",
    "Renderer",
    "Result",
    "Upscaler",
    "block_outputs",
    "create_engine",
    "load_model",
    "load_preset",
    "render_file",
    "save_preset",
    "to_module",
    "upscale_file",
]
