"""Reading and writing images and video. Knows nothing of the networks."""
