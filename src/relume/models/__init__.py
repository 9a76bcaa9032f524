"""Each network's layout and weights, and the files that hold them. Nothing here runs one."""
