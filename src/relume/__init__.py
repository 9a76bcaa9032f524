"""Relume: an open neural renderer. Only the names in `__all__` are public."""

from relume.engines import create_engine
from relume.engines.base import Engine
from relume.errors import RelumeError
from relume.frame.controls import Controls
from relume.frame.presets import load_preset, save_preset
from relume.frame.renderer import Renderer
from relume.jobs.render import Result, render_file
from relume.weights.load import load_model
from relume.weights.model import Model

__all__ = [
    "Controls",
    "Engine",
    "Model",
    "RelumeError",
    "Renderer",
    "Result",
    "create_engine",
    "load_model",
    "load_preset",
    "render_file",
    "save_preset",
]
