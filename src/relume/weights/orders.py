"""The order of a window's tokens."""

import numpy as np

SLOTS = np.arange(64).reshape(2, 2, 4, 4).transpose(0, 2, 1, 3).ravel()
"""The slot of each token, listed row by row. Slots go by 4x4 quadrant, and then by row."""
