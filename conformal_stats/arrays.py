"""Names for the kinds of array that pass between the layers."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Floats: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[Any]
Mask: TypeAlias = NDArray[Any]
# Whatever picks rows out of an array.
Picks: TypeAlias = NDArray[Any] | slice
