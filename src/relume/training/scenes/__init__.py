"""Procedural scenes, each drawn twice: cheaply, as a game would, and with local light."""
