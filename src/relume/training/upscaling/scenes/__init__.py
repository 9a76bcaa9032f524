"""Making clips: scenes in motion, flat layers in motion, and finished video and stills."""
