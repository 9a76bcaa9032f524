"""Renders a frame or an animation with the passes that Relume needs, and runs `relume render`."""

import bpy

from .interface import Panel, Render, add_to_menu
from .settings import Preferences, Settings

_register, _unregister = bpy.utils.register_classes_factory((Preferences, Settings, Render, Panel))


def register() -> None:
    _register()
    bpy.types.Scene.relume = bpy.props.PointerProperty(type=Settings)
    bpy.types.TOPBAR_MT_render.append(add_to_menu)


def unregister() -> None:
    bpy.types.TOPBAR_MT_render.remove(add_to_menu)
    del bpy.types.Scene.relume
    _unregister()
