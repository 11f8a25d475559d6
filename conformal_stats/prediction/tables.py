"""DataFrames that know how to draw themselves."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from conformal_stats.errors import ConformalError
from conformal_stats.storage import FORMAT, KINDS, restore
from conformal_stats.storage.packing import pack_frame, unpack_frame

# How to draw a table, by a column that only such tables have. Each takes it, its level and `ax`.
# The module that makes a kind of table adds its drawing.
DRAWINGS: dict[str, Callable[[pd.DataFrame, float, Any], Any]] = {}


class PlottedTable(pd.DataFrame):
    """A DataFrame with a plot of its own. Whatever is derived from it is a plain one.

    Examples
    --------
    >>> data = cs.designs.linear.draw(200, seed=1)
    >>> len(cs.compare({"z": cs.conformal("y ~ z", data)}).plot())
    3
    """

    def plot(self, ax: Any = None) -> Any:
        """Draw the table.

        Parameters
        ----------
        ax : array of Axes, optional
            Three for a comparison, and two for any other table.

        Returns
        -------
        array of Axes

        Examples
        --------
        >>> data = cs.designs.linear.draw(500, seed=1)
        >>> shifted = cs.conformal("y ~ z", data, method="split", seed=1).under_shift()
        >>> shifted.sensitivity(data).plot()[0].get_ylabel()
        'median width'
        """
        for column, draw in DRAWINGS.items():
            if column in self.columns:
                return draw(self, self.attrs["level"], ax)
        raise ConformalError("The table has lost a column that its plot needs. Make it again.")

    @classmethod
    def at_level(cls, frame: pd.DataFrame, level: float) -> "PlottedTable":
        table = cls(frame)
        table.attrs["level"] = float(level)
        return table

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (FORMAT, "table", {"frame": pack_frame(self), "level": self.attrs["level"]})


def _table_from_state(state: dict[str, Any]) -> PlottedTable:
    return PlottedTable.at_level(unpack_frame(state["frame"]), state["level"])


KINDS["table"] = _table_from_state
