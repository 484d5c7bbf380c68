"""The array type of all annotations."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
