"""Relume: an open neural renderer. Only the names in `__all__` are public."""

from relume.engines import create_engine
from relume.engines.base import Engine
from relume.engines.module import to_module
from relume.errors import RelumeError
from relume.frame.blocks import block_outputs
from relume.frame.controls import Controls
from relume.frame.presets import load_preset, save_preset
from relume.frame.renderer import Renderer
from relume.jobs.dispatch import Result
from relume.jobs.render import render_file
from relume.jobs.upscale import upscale_file
from relume.upscaler.upscaler import Upscaler
from relume.weights.load import load_model
from relume.weights.model import Model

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
