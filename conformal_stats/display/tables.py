"""DataFrames that know how to draw themselves."""

from typing import Any

import pandas as pd

from conformal_stats.display.canvas import TABLE_PLOTS
from conformal_stats.errors import ConformalError
from conformal_stats.storage import FORMAT, KINDS, restore
from conformal_stats.storage.packing import pack_frame, unpack_frame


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
        ax : Axes or array of Axes, optional
            As many as the plot has panels: one for means, contrasts and slopes.

        Returns
        -------
        Axes or array of Axes

        Examples
        --------
        >>> data = cs.designs.linear.draw(500, seed=1)
        >>> shifted = cs.conformal("y ~ z", data, method="split", seed=1).under_shift()
        >>> shifted.sensitivity(data).plot()[0].get_ylabel()
        'median width'
        """
        try:
            return TABLE_PLOTS[self.attrs["kind"]](self, self.attrs["level"], ax)
        except KeyError as error:
            raise ConformalError(
                f"The table has lost a column that its plot needs, {error}. Make it again."
            ) from error

    @classmethod
    def of(cls, kind: str, frame: pd.DataFrame, level: float, quantity: str = "") -> "PlottedTable":
        """`quantity` says what the table's estimates are, where its kind does not."""
        table = cls(frame)
        table.attrs = {"kind": kind, "level": float(level), "quantity": quantity}
        return table

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (FORMAT, "table", {**self.attrs, "frame": pack_frame(self)})


def _table_from_state(state: dict[str, Any]) -> PlottedTable:
    frame = unpack_frame(state["frame"])
    return PlottedTable.of(state["kind"], frame, state["level"], state.get("quantity", ""))


KINDS["table"] = _table_from_state
