"""Names for the array types that cross module borders."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
"""Any NumPy array; the docstring of the function gives its shape and type."""
