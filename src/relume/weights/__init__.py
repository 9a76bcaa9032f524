"""Models, and the files that hold them."""
