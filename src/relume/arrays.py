"""What modules that pass pictures to each other must agree on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
"""Any NumPy array; the docstring of the function gives its shape and type."""

LUMA = np.array([0.2126, 0.7152, 0.0722], np.float32)  # BT.709
