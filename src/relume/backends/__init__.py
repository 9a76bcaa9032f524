"""Back ends run the networks and their per-pixel passes. `select` chooses one."""
