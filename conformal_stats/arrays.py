"""Names for the kinds of array that pass between the layers."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Floats: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[Any]
Mask: TypeAlias = NDArray[Any]
# Whatever picks rows out of an array.
Picks: TypeAlias = NDArray[Any] | slice

EVERY_ROW = slice(None)


def thinned(rows: int, most: int) -> slice:
    """Pick evenly spaced rows, and no more than `most` of them."""
    return slice(None, None, rows // most + 1)
