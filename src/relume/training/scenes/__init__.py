"""The scene generator: random game-like scenes, drawn as a game would and with traced light.

Assets (`furniture`, `freedoom`) go into a `pack`. With procedural `shapes` and `textures` that
makes the `library`. `interiors` and `exteriors` fill a `scene` with instances of its meshes,
`views` chooses cameras and light, the `tracer` shades them, and `post` turns its AOVs into pairs.
`path_tracer` lights the same views with Mitsuba, for evaluation. `animation` and `layers` make the
upscaler's clips.
"""
