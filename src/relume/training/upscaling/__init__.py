"""Making clips for the upscaler, training it and scoring it."""
