"""Reading and writing pictures and video. Knows nothing of the network."""
